"""The lift: what an experiment has earned beyond its holdout, or else beyond uniform choices.

Each decision has a weight: how much likelier it would be under the comparison than it was. The lift is the
sum of (1 - weight) x reward. See docs/lift.md, and start at measure.py.
"""
