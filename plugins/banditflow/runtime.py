"""A cached property that survives a fork, and rarer garbage collection."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

GC_THRESHOLD = 200_000  # new objects between two searches for cycles
_Value = TypeVar("_Value")


def cached_property(compute: Callable[[Any], _Value]) -> "functools.cached_property[_Value]":
    """Return functools.cached_property without Python 3.11's lock, which a fork may inherit locked."""
    descriptor = functools.cached_property(compute)
    vars(descriptor)["lock"] = nullcontext()
    return descriptor


@contextmanager
def infrequent_gc() -> Iterator[None]:
    """Collect garbage rarely. With very many small objects, collecting takes up to half the time."""
    usual = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
