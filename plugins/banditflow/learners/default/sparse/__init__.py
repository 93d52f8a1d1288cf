"""The default learner's model for text, ids and embeddings. Start with `training.py` or `model.py`.

It is one ridge regression on every feature of the context times every feature of the action. A dense model of
the context's numbers and small categories is blended in where it helps.
"""
