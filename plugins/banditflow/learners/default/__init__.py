"""The default learner. `learner.py` is its face, and the other modules are its parts."""
