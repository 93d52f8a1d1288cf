"""The parts of the one judgement in `steps/condition.py`."""
