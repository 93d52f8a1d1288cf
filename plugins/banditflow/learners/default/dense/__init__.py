"""The default learner's model for numbers and categories: a Bayesian regression, with optional trees."""
