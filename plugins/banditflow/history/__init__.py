"""`History`: an experiment's joined rows, its lift and what other rules would have earned, for a notebook."""
