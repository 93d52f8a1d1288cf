"""The operators. base.py has what they share."""
