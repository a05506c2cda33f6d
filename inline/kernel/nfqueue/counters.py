"""The kernel's own account of each bound queue."""

import operator
from typing import NamedTuple

from inline.kernel.firewall.iptables import PROC_NET
from inline.kernel.firewall.steering import first_queue_of

QUEUES_FILE = PROC_NET / "netfilter/nfnetlink_queue"


class QueueCounters(NamedTuple):
    """Counts are 32 bits wide and restart at each bind. A packet passed by fail-open is in none of them."""

    owner: int  # the listener's netlink port, which is usually its process id
    waiting: int
    dropped_queue_full: int
    dropped_socket_full: int


def worker_counters() -> dict[int, QueueCounters]:
    """By the number of each worker's first queue, with the counts of its second added in."""
    merged: dict[int, QueueCounters] = {}
    for number, (owner, *counts) in queue_counters().items():
        _, *earlier = merged.get(first_queue_of(number), (owner, 0, 0, 0))
        merged[first_queue_of(number)] = QueueCounters(owner, *map(operator.add, earlier, counts))
    return merged


def queue_counters() -> dict[int, QueueCounters]:
    """By queue number. A queue that nobody has bound is absent."""
    try:
        rows = [[int(word) for word in line.split()] for line in QUEUES_FILE.read_text().splitlines()]
    except OSError:
        return {}
    return {row[0]: QueueCounters(row[1], row[2], row[5], row[6]) for row in rows}
