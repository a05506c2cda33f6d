"""The `[tcp]` table as the packet path reads it: native numbers, and one worker's part of each cap."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64, u64

from inline.engine.address_set import AddressSet
from inline.engine.hosts import ByHost, Hosts
from inline.engine.outcome import Outcome, Reason
from inline.engine.ports import ports_of
from inline.engine.tcp.ipvs_states import STATES
from inline.rules import Rules
from inline.rules.tcp import TcpRules
from inline.units import SECOND
from inline.wire.hashing import mix_bytes

OFF: Final = 0
AUTO: Final = 1
TRIGGERED: Final = 2
ALWAYS: Final = 3

LEAST_UNSERVED: Final = 500  # SYNs a second; the Internet's scans alone send a /24 some tens
LEAST_RESETS: Final = 100  # a second

# How long a handshake has been unfinished.
LATE: Final = 6 * SECOND // 10  # longer than nearly every round trip
OVERDUE: Final = 2 * SECOND  # time enough to repeat a SYN and finish
LOST: Final = 4 * SECOND  # the same, for stacks that wait three seconds


@final
class Policy:
    def __init__(self, rules: Rules, workers: int, usual: "Policy | None" = None) -> None:
        """A host's policy is given the `usual` one."""
        tcp = rules.tcp or TcpRules(ports=())
        # Hosts whose rules differ are never one target. Every worker derives the same key.
        self.key: u64 = (
            u64(0) if usual is None else mix_bytes(0, tcp.model_dump_json(exclude={"ports"}).encode())
        )

        def part(cap: int) -> i64:
            return max(1, cap // workers) if cap else 0

        self.ports = ports_of(tcp.ports)
        self.only_reports = rules.only_reports(tcp)

        self.stated_max_half_open: i64 = tcp.max_half_open
        self.max_half_open = part(tcp.max_half_open)
        self.calm_half_open = part(tcp.calm_half_open or (tcp.max_half_open + 1) // 2)
        self.hold: i64 = tcp.hold * SECOND
        # An unfinished handshake counts for as long as its entry would last, within reason.
        self.memory: i64 = min(max(tcp.timeouts.synrecv, tcp.timeouts.synack, 6), 15) * SECOND
        self.syn_retry: i64 = tcp.syn_retry.value
        self.syn_retry_table_size = part(tcp.syn_retry_table_size)
        self.syn_proxy: i64 = tcp.syn_proxy.value
        self.syn_challenge: i64 = tcp.syn_challenge.value
        self.challenges_per_second = part(tcp.challenges_per_second)
        self.spares_per_second = part(tcp.spare_syns_per_second)
        self.modes = [self.syn_retry, self.syn_challenge, self.syn_proxy]
        self.defends = max(self.modes) != OFF
        self.always_asks = self.syn_retry == ALWAYS or self.syn_challenge == ALWAYS
        self.always_defends = ALWAYS in self.modes
        # What the log calls it. A defence that is always on is not switched on.
        name = "syn_challenge" if self.syn_retry == OFF and self.syn_challenge != OFF else "syn_retry"
        self.defence_name = name if self.defends and not self.always_asks else ""
        self.probe_burst: i64 = (self.max_half_open + 7) // 8
        self.probe_gap: i64 = self.memory // self.probe_burst
        self.resets_per_second: i64 = max(tcp.max_half_open, LEAST_RESETS)
        self.max_unserved = part(max(2 * tcp.max_half_open, LEAST_UNSERVED))
        self.networks: AddressSet = AddressSet(rules.gateway.servers) if usual is None else usual.networks

        # Each worker is handed all that any has saved, so each has room for it.
        self.known_good_size: i64 = tcp.known_good_size
        self.known_good_timeout: i64 = tcp.known_good_timeout * SECOND
        self.known_good_budget: i64 = tcp.known_good_budget

        self.symmetric = tcp.symmetric
        self.drop_strays = tcp.drop_strays
        self.strays_per_second = part(tcp.strays_per_second)
        self.max_open_per_client: i64 = tcp.max_open_per_client
        self.connections_per_second: i64 = tcp.connections_per_second
        self.connection_burst: i64 = max(tcp.connection_burst, tcp.connections_per_second)
        self.ipv4_prefix_length: i64 = tcp.ipv4_prefix_length
        self.ipv6_prefix_length: i64 = tcp.ipv6_prefix_length

        self.max_table_size = part(tcp.max_table_size)
        # Were they all to stay half-open, they would fill an eighth of the table.
        self.untried_ports_per_second: i64 = self.max_table_size * SECOND // (8 * self.memory) + 1
        self.amemthresh = part(tcp.max_table_size // 4 if tcp.amemthresh is None else tcp.amemthresh)
        self.am_droprate: i64 = tcp.am_droprate
        self.drop_entry: i64 = tcp.drop_entry.value
        self.drop_packet: i64 = tcp.drop_packet.value
        self.secure_tcp: i64 = tcp.secure_tcp.value
        self.timeouts = vec[i64]([getattr(tcp.timeouts, names[2], 0) * SECOND for names in STATES])

    def outcome(self, reason: Reason) -> Outcome:
        return reason.reported if self.only_reports else reason.dropped


def policies_of(hosts: Hosts, workers: int) -> ByHost[Policy]:
    usual = Policy(hosts.rules, workers)
    return ByHost(hosts, ("tcp",), lambda rules: Policy(rules, workers, usual), usual)


def challenges_anywhere(rules: Rules) -> bool:
    return any(each.tcp is not None and each.tcp.syn_challenge.value != OFF for each in rules.variants("tcp"))
