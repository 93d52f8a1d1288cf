"""The default learner's model for text, ids and embeddings: a sparse ridge regression."""
