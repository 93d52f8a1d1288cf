"""An experiment's condition (status.py), the checks behind it, its summary (summary.py), and alerts."""
