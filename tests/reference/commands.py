"""The commands and their options, as Markdown."""

from itertools import groupby

import typer

from banditflow.cli.commands import app


def reference():
    commands = typer.main.get_command(app).commands
    for panel, named in groupby(commands.items(), lambda pair: pair[1].rich_help_panel):
        yield from ("", f"## {panel}")
        for name, command in named:
            arguments = [_name(param) for param in command.params if param.param_type_name == "argument"]
            yield from ("", f"### `{' '.join([name, *arguments])}`", "", " ".join(command.help.split()))
            if params := [param for param in command.params if _name(param) not in ("CONFIG", "--json")]:
                yield from ("", "| Takes | Default | Meaning |", "|---|---|---|", *map(_row, params))


def _name(param):
    if param.param_type_name == "argument":
        return param.metavar or param.name.upper()
    return param.opts[0] if param.is_flag else f"{param.opts[0]} {param.metavar or param.name.upper()}"


def _row(param):
    default = "" if param.default in (None, "") or param.default is False else f"`{param.default}`"
    notes = [param.help, param.multiple and "May be repeated.", param.envvar and f"Or set `{param.envvar}`."]
    meaning = " ".join(filter(None, notes)).replace("|", r"\|")
    return f"| `{_name(param)}` | {default} | {meaning} |"
