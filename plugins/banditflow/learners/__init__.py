"""Features, learners and policies: contexts in, probabilities out."""
