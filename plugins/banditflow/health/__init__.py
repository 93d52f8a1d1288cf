"""Health checks, which keep a bad window from being learned. They start in checks.py."""
