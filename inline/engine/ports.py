"""A set of port numbers."""

from functools import lru_cache
from typing import final

from mypy_extensions import i64


@final
class Ports:
    """A client's random port would miss the cache in a whole map, so the bounds settle what they can."""

    def __init__(self, ports: tuple[int, ...]) -> None:
        self._lowest: i64 = min(ports, default=1)
        self._highest: i64 = max(ports, default=0)
        listed = bytearray(int(self._highest) + 1)
        for port in ports:
            listed[port] = 1
        self._listed = bytes(listed)
        self._has_gaps = 0 in listed[int(self._lowest) :]

    def holds(self, port: i64) -> bool:
        return self._lowest <= port <= self._highest and (not self._has_gaps or self._listed[port] != 0)


@lru_cache(maxsize=16)  # so that hosts' policies share one
def ports_of(ports: tuple[int, ...]) -> Ports:
    return Ports(ports)
