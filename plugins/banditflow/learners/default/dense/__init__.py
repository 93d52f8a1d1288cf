"""The default learner's model for numbers and categories. Start with `training.py` or `model.py`.

It is a Bayesian linear regression on the context and on kernel features, with optional trees and a softmax.
A head is one row of weights. Every common action has a head, and the last head serves all other actions.
"""
