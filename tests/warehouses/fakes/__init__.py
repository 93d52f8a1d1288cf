"""Servers that speak the protocols of hosted warehouses, so that the real hooks and drivers run.

They test our reading of each service, not the service.
"""
