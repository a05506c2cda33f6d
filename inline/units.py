"""Units of time and size. Inline counts time in whole nanoseconds wherever a packet is judged."""

from typing import Final

SECOND: Final = 1_000_000_000
MILLISECOND: Final = 1_000_000
MEBIBYTE: Final = 1 << 20
