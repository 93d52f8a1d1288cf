"""Cut a stream of items into batches, as services with a limit on a request's size need them."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


def batched_by_size(
    items: Iterable[_Item], size_of: Callable[[_Item], int], max_size: int, max_items: int | None = None
) -> Iterator[list[_Item]]:
    """Yield lists of consecutive items within the limits. An item that is too large by itself goes alone."""
    batch: list[_Item] = []
    size = 0
    for item in items:
        item_size = size_of(item)
        if batch and (size + item_size > max_size or len(batch) == max_items):
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += item_size
    if batch:
        yield batch


def batched(items: Iterable[_Item], max_items: int) -> Iterator[list[_Item]]:
    """Yield lists of up to `max_items` consecutive items, like Python 3.12's `itertools.batched`."""
    return batched_by_size(items, lambda _: 1, max_items)
