"""Readers of Vowpal Wabbit's text and JSON logs."""
