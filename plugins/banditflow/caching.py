"""A cached property that is safe across a fork."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def cached_property(compute: Callable[[Any], _Value]) -> "functools.cached_property[_Value]":
    """Python 3.11's holds one lock for all instances, which a forked process may inherit while it is held."""
    made = functools.cached_property(compute)
    vars(made)["lock"] = nullcontext()
    return made
