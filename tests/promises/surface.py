"""The members of public classes, and the keys of an experiment file."""

import inspect
from typing import get_args

from pydantic import BaseModel

# Of these, the manual describes only some members.
DESCRIBED = {"Experiment": {"load"}, "Encoder": {"extended", "encode", "standardise"}}


def project_classes(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("banditflow")]


def is_task(thing):
    return hasattr(thing, "template_fields")


def members(name, kind):
    public = {member for base in project_classes(kind) for member in vars(base) if not member.startswith("_")}
    return sorted(DESCRIBED.get(name, () if is_task(kind) else public))


def parameters(function):
    return [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name.strip("_") == parameter.name != "self"
    ]


def sections(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind
    for inner in get_args(kind):
        yield from sections(inner)


def fields(section, prefix=""):
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in sections(field.annotation):
            yield from fields(inner, f"{prefix}{name}.")
