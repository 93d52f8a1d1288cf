"""The function is in replay.py."""

from banditflow.demo.replay import forget_earlier_demo as forget_earlier_demo
