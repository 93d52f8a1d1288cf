"""An experiment's condition: the checks behind it, its summary, and alerts. It starts in status.py."""
