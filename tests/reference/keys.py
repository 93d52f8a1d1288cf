"""The keys of an experiment's file, as Markdown."""

import ast
import inspect
import re
from datetime import timedelta
from functools import cache
from itertools import pairwise
from typing import Literal, get_args, get_origin

import yaml
from pydantic import BaseModel

from banditflow import Experiment
from banditflow.config.section import SWITCH, Section
from banditflow.times import show_duration
from tests.promises.surface import sections

HEAD = ["", "| Key | Default | Meaning |", "|---|---|---|"]


@cache
def meanings(section):
    """The text under each field, or its `:param` in the class's docstring."""
    texts = {}
    for owner in (base for base in reversed(section.__mro__) if issubclass(base, Section)):
        texts |= re.findall(r":param (\w+): (.*?)(?=:param |\Z)", owner.__doc__ or "", re.S)
        for field, text in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                texts[field.target.id] = text.value.value
    missing = section.model_fields.keys() - texts.keys()
    assert not missing, f"Write a docstring under {missing} of {section.__name__}, for the reference."
    return {name: " ".join(text.split()) for name, text in texts.items()}


def default(field):
    """As a file would spell it; None if there is nothing to spell."""
    value = field.default
    if field.is_required() or field.default_factory or list(sections(field.annotation)) or value == ():
        return None
    if isinstance(value, timedelta):
        return show_duration(value)
    return list(value) if isinstance(value, tuple) else value


def reference():
    nested = {name: kinds for name, field in Experiment.model_fields.items() if (kinds := _kinds(field))}
    yield from ("", "## Keys", *HEAD)
    yield from (_row(Experiment, name, name) for name in Experiment.model_fields if name not in nested)
    for name, kinds in nested.items():
        yield from ("", f"### `{name}`", "", meanings(Experiment)[name])
        by_name = get_origin(Experiment.model_fields[name].annotation) is dict
        for kind in kinds:
            yield from (*HEAD, *_rows(kind, f"{name}.NAME." if by_name else f"{name}."))


def _kinds(field):
    return [section for section in sections(field.annotation) if issubclass(section, BaseModel)]


def _rows(section, prefix):
    for name in sorted(section.model_fields, key=lambda name: name != "type"):
        yield _row(section, name, prefix + name)
        if name not in ("learner", "train"):  # a candidate's are the experiment's over again
            for kind in _kinds(section.model_fields[name]):
                yield from _rows(kind, f"{prefix}{name}.")


def _row(section, name, path):
    field, meaning = section.model_fields[name], meanings(section)[name]
    if get_origin(field.annotation) is Literal and len(choices := get_args(field.annotation)) > 1:
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if (value := default(field)) is None:
        shown = "required" if field.is_required() else "off" if SWITCH in field.metadata else ""
    else:
        spelled = value if isinstance(value, str) else yaml.safe_dump(value, default_flow_style=True)
        shown = f"`{spelled.splitlines()[0]}`"
    return f"| `{path}` | {shown} | {meaning} |"
