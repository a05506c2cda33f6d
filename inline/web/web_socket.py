"""The socket between the supervisor and the web process.

Commands go down as pickles. Messages come up as lines of JSON, which the supervisor bounds and checks,
because the process that writes them handles hostile input.
"""

import asyncio
import pickle
from typing import Any

from inline.child import LENGTH

MAX_MESSAGE_BYTES = 4 << 20
MESSAGE_SECONDS = 0.025  # the least time between two messages
BEAT_SECONDS = 0.25  # and the most


async def read_command(reader: asyncio.StreamReader) -> Any:
    (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return pickle.loads(await reader.readexactly(size))
