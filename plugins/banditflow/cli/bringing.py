"""Commands that bring data in."""

from banditflow.cli.common import Commands

COMMANDS: Commands = []
