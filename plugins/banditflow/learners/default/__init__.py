"""The default learner. Start with `learner.py`, which chooses between the `dense` and the `sparse` model."""
