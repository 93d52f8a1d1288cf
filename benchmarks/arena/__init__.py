"""Regret on worlds like users' own, beside the best tuned peer: `python -m benchmarks.arena`."""
