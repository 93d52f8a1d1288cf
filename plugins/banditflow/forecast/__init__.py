"""Forecast what the loop would earn: fit a world to the logs, and run a Simulation in it."""
