"""The `[floods]` table."""

from typing import Annotated

from inline.rules.section import Section, key
from inline.rules.values import Flag, seconds, whole

MAX_PACKETS = 1_000_000_000
MAX_MEGABITS = 10_000_000


class FloodRules(Section):
    report_only: Flag | None = key(None, "Overrides the top-level key for floods.")
    packets_per_second: Annotated[int, whole(0, MAX_PACKETS)] = key(
        10_000, "Unsolicited packets to one address from which Inline looks for a flood; 0 is no limit."
    )
    network_packets_per_second: Annotated[int, whole(0, MAX_PACKETS)] = key(
        20_000, "The same for one /24, one /64 or one entry of `gateway.servers`; 0 is no limit."
    )
    megabits_per_second: Annotated[int, whole(0, MAX_MEGABITS)] = key(
        100, "The same in size, for an address or a network; 0 is no limit."
    )
    capacity_megabits: Annotated[int, whole(0, MAX_MEGABITS)] = key(
        0, "What the links behind the gateway can carry; 0 takes the link's own speed, where it is known."
    )
    hold: Annotated[int, seconds(1, 3600)] = key(
        10, "How long a flood must stay under these levels before it is over."
    )
