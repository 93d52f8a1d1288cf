"""Athena, SageMaker and CloudWatch."""
