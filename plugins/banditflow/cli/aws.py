"""Commands for AWS."""

from banditflow.cli.common import Commands

COMMANDS: Commands = []
