"""Marks the far ends of the flows that conntrack holds. `peers.h` says why."""

import errno
import socket
import time
from itertools import islice

from inline.kernel.conntrack_table import GET, ORIGINAL_TUPLE, STATUS
from inline.kernel.netlink import ATTRIBUTE, DUMP, NETLINK_NETFILTER, answers, netfilter_message, parts
from inline.kernel.public_address import REPLY_TUPLE
from inline.units import SECOND
from inline.wire.address import address_of
from inline.wire.hashing import mix_address, table_seed

UNIT_BITS = 30
# A mark lasts for three minutes, so a flow that one listing misses has another chance.
RENEWAL_SECONDS, TRUSTED_SECONDS = 60, 150
MAX_FLOWS = 1 << 19
SEEN_REPLY = 0x2
ADDRESS_SIZES = {socket.AF_INET.value: 4, socket.AF_INET6.value: 16}
SOURCE_AT = 2 * ATTRIBUTE.size  # in a tuple, of which it is the first field
FIRST_FIELDS = 4  # the tuples, any zone, and the status


def mark_peers(cells: memoryview, seed: int) -> int:
    """Returns until when no peer can lack a mark, on the monotonic clock. Raises OSError."""
    now, key = time.monotonic_ns(), table_seed(seed)
    for address in _peers():
        cells[mix_address(key, address_of(address)) % len(cells)] = now >> UNIT_BITS & 0xFFFF | 1
    return now + TRUSTED_SECONDS * SECOND


def _peers() -> set[bytes]:
    """Whoever was asked, and whoever has asked and been answered. A flood may have filled the table."""
    peers = set()
    flows = answers(netfilter_message(GET, DUMP, socket.AF_UNSPEC), NETLINK_NETFILTER)
    for count, body in enumerate(flows):
        if count >= MAX_FLOWS:
            raise OSError(errno.E2BIG, f"it holds more than {MAX_FLOWS:,} flows")
        flow = dict(islice(parts(body[4:], ATTRIBUTE), FIRST_FIELDS))
        end = SOURCE_AT + ADDRESS_SIZES[body[0]]
        peers.add(flow[REPLY_TUPLE][SOURCE_AT:end])
        if flow[STATUS][-1] & SEEN_REPLY:
            peers.add(flow[ORIGINAL_TUPLE][SOURCE_AT:end])
    return peers
