"""The training job. It starts in spec.py."""
