"""An experiment's condition (condition.py), the checks behind it, its summary (summary.py), and alerts."""
