"""The `[floods]` table as the guard reads it."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.floods.matcher import Prefix
from inline.engine.floods.rates import Load
from inline.engine.hosts import ByHost, Hosts
from inline.engine.outcome import Reason
from inline.engine.ports import ports_of
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.floods import FloodRules
from inline.units import SECOND

FLOOD_FILTER: Final = Reason(
    "flood_filter", "floods.packets_per_second", "The packet fits an automatic filter."
)
PACKETS_KEY: Final = "floods.packets_per_second"
NETWORK_KEY: Final = "floods.network_packets_per_second"
MEGABITS_KEY: Final = "floods.megabits_per_second"
CAPACITY_KEY: Final = "floods.capacity_megabits"
BYTES_PER_MEGABIT: Final = 125_000
NEAR_CAPACITY: Final = 0.9
TRICKLE: Final = 0.01  # of the threshold


def policies_of(hosts: Hosts, link_megabits: int) -> "ByHost[Policy]":
    return ByHost(hosts, ("floods",), lambda rules: Policy(rules, link_megabits))


def lenient_hosts(hosts: Hosts) -> ByHost[bool]:
    """Those with a higher threshold than the rest, or another `report_only`.

    They are left out of the networks around them, so a flood at one of them never brings a filter on the
    others, nor the reverse. Every other host stays a part of its networks, where a carpet shows.
    """
    usual = Policy(hosts.rules)
    return ByHost(hosts, ("floods",), lambda rules: Policy(rules).is_more_lenient(usual))


@final
class Policy:
    def __init__(self, rules: Rules, link_megabits: int = 0) -> None:
        floods = rules.floods or FloodRules()
        self.is_on = rules.floods is not None
        self.only_reports = rules.only_reports(floods)
        self.outcome = FLOOD_FILTER.reported if self.only_reports else FLOOD_FILTER.dropped
        self.hold: i64 = floods.hold * SECOND
        self.dns_ports = list((rules.dns or DnsRules()).ports)
        self.has_dns = rules.dns is not None
        self._tcp_ports = ports_of(rules.tcp.ports if rules.tcp else ())
        self._packets = floods.packets_per_second
        self._network_packets = floods.network_packets_per_second
        capacity = floods.capacity_megabits or link_megabits
        self.room = NEAR_CAPACITY * capacity * BYTES_PER_MEGABIT  # bytes a second; 0 if it is not known
        # A slow link would be full before the threshold was reached.
        is_slow = 0 < capacity < 2 * floods.megabits_per_second
        self._size = BYTES_PER_MEGABIT * (capacity / 2 if is_slow else float(floods.megabits_per_second))
        self._size_text = (
            f"half of {CAPACITY_KEY} = {capacity}"
            if is_slow
            else f"{MEGABITS_KEY} = {floods.megabits_per_second}"
        )

    def is_more_lenient(self, other: "Policy") -> bool:
        packet, byte = Load(), Load()
        packet.packets = byte.size = 1.0
        loads = [(packet, False), (packet, True), (byte, False)]
        is_higher = any(self.level_at(load, wide) < other.level_at(load, wide) for load, wide in loads)
        return is_higher or self.only_reports != other.only_reports

    def level(self, load: Load, target: Prefix) -> float:
        return self.level_at(load, target.is_network)

    def level_at(self, load: Load, is_network: bool) -> float:
        """The load as a share of the threshold that it is nearest to."""
        return max(self._by_packets(load, is_network), load.size / self._size if self._size else 0.0)

    def is_over(self, load: Load, is_network: bool) -> bool:
        """Beyond doubt, which a few heavy samples are not."""
        level = self.level_at(load, is_network)
        return level >= 1 and level * load.certainty() >= 1

    def is_too_heavy_only(self, load: Load, is_network: bool) -> bool:
        return self._by_packets(load, is_network) < min(1.0, self.level_at(load, is_network))

    def harmless_rate(self, is_network: bool) -> int:
        """Packets a second. The default stands in where the operator has set no limit."""
        return self._packet_limit(is_network) or FloodRules().packets_per_second

    def trickle(self, is_network: bool) -> int:
        return max(1, round(TRICKLE * self.harmless_rate(is_network)))

    def threshold_text(self, load: Load, is_network: bool) -> str:
        if self.is_too_heavy_only(load, is_network):
            return self._size_text
        return f"{NETWORK_KEY if is_network else PACKETS_KEY} = {self._packet_limit(is_network)}"

    def defends_port(self, port: i64) -> bool:
        return self._tcp_ports.holds(port)

    def _by_packets(self, load: Load, is_network: bool) -> float:
        limit = self._packet_limit(is_network)
        return load.packets / limit if limit else 0.0

    def _packet_limit(self, is_network: bool) -> int:
        return self._network_packets if is_network else self._packets
