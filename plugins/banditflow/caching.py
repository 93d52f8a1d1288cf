"""A cached property that is safe across a fork."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def cached_property(compute: Callable[[Any], _Value]) -> "functools.cached_property[_Value]":
    """Return functools.cached_property without Python 3.11's lock, which a fork may inherit locked."""
    descriptor = functools.cached_property(compute)
    vars(descriptor)["lock"] = nullcontext()
    return descriptor
