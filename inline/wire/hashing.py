"""A fast keyed hash. Start from a secret seed, and whoever sends packets cannot aim at a table's buckets."""

from typing import Final

from librt.strings import read_u64_le
from mypy_extensions import i64, u64

from inline.wire.address import ALL, Address

# Any two odd numbers with well-spread bits will do: these are from the golden ratio and the root of 2.
GOLDEN_RATIO: Final[u64] = 0x9E37_79B9_7F4A_7C15
ROOT_OF_TWO: Final[u64] = 0x6A09_E667_F3BC_C909


def mix(state: u64, value: u64) -> u64:
    # Two rounds, because a flip of the top bit passes through one multiplication whatever the seed.
    # The masks cost nothing compiled, and keep the results the same uncompiled.
    state = ((state ^ value) * GOLDEN_RATIO) & ALL
    state = ((state ^ (state >> 32)) * ROOT_OF_TWO) & ALL
    return state ^ (state >> 29)


def table_seed(seed: int) -> u64:
    """The seed of an engine's keys, from any number."""
    return mix(u64(seed % (int(ALL) + 1)), 1)


def mix_address(state: u64, address: Address) -> u64:
    return mix(mix(state, address[0]), address[1])


def mix_span(state: u64, data: bytes, start: i64, end: i64) -> u64:
    tail = u64((end - start) & 0xFF)
    while start + 8 <= end:
        state = mix(state, read_u64_le(data, start))
        start += 8
    while start < end:
        tail = tail << 8 | u64(data[start])
        start += 1
    return mix(state, tail)


def mix_bytes(state: u64, data: bytes) -> u64:
    return mix_span(state, data, 0, len(data))
