"""The `[floods]` table as the guard reads it."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.floods.rates import Rate
from inline.engine.guard import port_map
from inline.engine.outcome import Reason
from inline.rules import Rules
from inline.rules.floods import FloodRules
from inline.units import SECOND

FLOOD_FILTER: Final = Reason(
    "flood_filter", "floods.packets_per_second", "The packet is unsolicited, and fits an automatic filter."
)
PACKETS_KEY: Final = "floods.packets_per_second"
NETWORK_KEY: Final = "floods.network_packets_per_second"
MEGABITS_KEY: Final = "floods.megabits_per_second"


@final
class Policy:
    def __init__(self, rules: Rules) -> None:
        floods = rules.floods or FloodRules()
        self.is_on = rules.floods is not None
        self.only_reports = rules.only_reports(floods)
        self.outcome = FLOOD_FILTER.reported if self.only_reports else FLOOD_FILTER.dropped
        self.hold: i64 = floods.hold * SECOND
        self.is_symmetric = rules.tcp is not None and rules.tcp.symmetric
        self._tcp_ports = port_map(rules.tcp.ports if rules.tcp else ())
        self._packets = floods.packets_per_second
        self._network_packets = floods.network_packets_per_second
        self._megabits = floods.megabits_per_second

    def is_over(self, rate: Rate, is_network: bool, certainty: float) -> bool:
        return (
            self.has_too_many(rate, is_network, certainty) or 0 < self._megabits <= rate.megabits * certainty
        )

    def has_too_many(self, rate: Rate, is_network: bool, certainty: float) -> bool:
        return 0 < self._packet_limit(is_network) <= rate.packets * certainty

    def is_too_heavy_only(self, rate: Rate, is_network: bool) -> bool:
        return self.is_over(rate, is_network, 1.0) and not self.has_too_many(rate, is_network, 1.0)

    def harmless_rate(self, is_network: bool) -> int:
        """Packets a second. The default stands in where the operator has set no limit."""
        return self._packet_limit(is_network) or FloodRules().packets_per_second

    def threshold_text(self, rate: Rate, is_network: bool) -> str:
        if self.is_too_heavy_only(rate, is_network):
            return f"{MEGABITS_KEY} = {self._megabits}"
        return f"{NETWORK_KEY if is_network else PACKETS_KEY} = {self._packet_limit(is_network)}"

    def defends_port(self, port: i64) -> bool:
        return self._tcp_ports[port] != 0

    def _packet_limit(self, is_network: bool) -> int:
        return self._network_packets if is_network else self._packets
