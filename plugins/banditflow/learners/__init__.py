"""Learners and policies: contexts in, probabilities out."""
