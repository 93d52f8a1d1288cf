"""Run from the project's folder: python -m pytest include/learners"""

from banditflow.testing import LearnerContract


class TestLinear(LearnerContract):
    learner = "include.learners.linear:Linear"
    uses_action_features = False
