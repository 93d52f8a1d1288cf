"""The evaluation job: compare the candidate and the canary with the live model. It starts in spec.py."""
