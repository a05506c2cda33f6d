"""Handling decisions by the hundred thousand."""

import gc
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
SLICE = 2000  # as many decisions as the event loop handles in about 10 ms
MANY_ALLOCATIONS = 100_000
ALLOCATIONS_BETWEEN_COLLECTIONS = 2_000_000


def slices(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[at : at + SLICE] for at in range(0, len(items), SLICE))


class _FewCollections:
    """Collecting garbage takes half the time of a long list and frees nothing. Uses may overlap."""

    def __init__(self) -> None:
        self._users = 0
        self._usual = gc.get_threshold()

    def __enter__(self) -> None:
        if not self._users:
            self._usual = gc.get_threshold()
            gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            if gc.get_count()[0] > MANY_ALLOCATIONS:
                # Together these move everything to the oldest generation, without a pass for each step.
                gc.freeze()
                gc.unfreeze()
            gc.set_threshold(*self._usual)


few_collections = _FewCollections()
