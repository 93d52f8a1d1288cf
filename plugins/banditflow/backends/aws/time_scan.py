"""Moved to backends.aws.join."""

from banditflow.backends.aws.join import ScanPlan, ScanWork

__all__ = ["ScanPlan", "ScanWork"]
