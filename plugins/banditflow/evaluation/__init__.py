"""Off-policy estimators and the deployment gate: arrays in, numbers out."""
