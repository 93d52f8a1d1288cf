"""This module has been merged into demo.world."""

from banditflow.demo.world import simulate as simulate
