"""What the TCP guard tells Prometheus."""

from inline.engine.table import Table
from inline.engine.tcp.clients import KNOWN
from inline.engine.tcp.ipvs_states import STATE_COUNT, state_name
from inline.engine.tcp.policy import AUTO, TRIGGERED
from inline.engine.tcp.target import ATTACKED, CALM
from inline.engine.tcp.tracker import Tracker
from inline.metrics import MetricSample, counter, gauge, table_metrics

ENTRIES = gauge("inline_tcp_entries", "Tracked connections.", "state")
MODE = gauge(
    "inline_tcp_defence_mode",
    "0 off, 1 automatic and off now, 2 automatic and on now, 3 always.",
    "defence",
    merge="max",
)
DROP_RATE = gauge(
    "inline_tcp_drop_rate", "`drop_packet` drops one new connection in this many; 0 is none.", merge="max"
)
SERVICES = gauge(
    "inline_tcp_services",
    "Targets that are alert, attacked, proxied, under a stray flood, or replying around the gateway.",
    "condition",
    merge="max",
)
HANDSHAKES = counter("inline_tcp_handshakes_total", "Handshakes that were let begin, and proven.", "stage")
SWEPT = counter("inline_tcp_swept_entries_total", "Entries that `drop_entry` removed.")
KERNEL_DROPS = counter(
    "inline_tcp_kernel_drops_total",
    "Strays and SYNs that the chains dropped. Those that `syn_proxy` answered are estimated from a sample.",
    "defence",
)


def read_metrics(tracker: Tracker) -> list[MetricSample]:
    connections, targets, admission = tracker.connections, tracker.detector.targets, tracker.admission
    reviewed, clients = targets.reviewed(), admission.clients
    conditions = {
        "alert": sum(each.phase != CALM for each in reviewed),
        "attacked": sum(each.phase == ATTACKED for each in reviewed),
        "proxied": sum(each.is_proxied() for each in reviewed),
        "stray_flood": tracker.detector.strays.floods(),
        "asymmetric": sum(each.route.is_one_way for each in reviewed),
    }
    return [
        *(
            ENTRIES.sample(connections.table.count(state), state_name(state))
            for state in range(1, STATE_COUNT)
        ),
        *(MODE.sample(switch.mode, switch.name) for switch in tracker.ipvs.switches),
        MODE.sample(_mode_now(tracker.policy.syn_retry, conditions["alert"]), "syn_retry"),
        MODE.sample(_mode_now(tracker.policy.syn_challenge, conditions["alert"]), "syn_challenge"),
        MODE.sample(_mode_now(tracker.policy.syn_proxy, conditions["proxied"]), "syn_proxy"),
        DROP_RATE.sample(tracker.ipvs.rate),
        *(SERVICES.sample(count, condition) for condition, count in conditions.items()),
        HANDSHAKES.sample(tracker.opened, "begun"),
        HANDSHAKES.sample(tracker.proven, "proven"),
        SWEPT.sample(connections.swept),
        KERNEL_DROPS.sample(tracker.detector.strays.dropped, "drop_strays"),
        KERNEL_DROPS.sample(tracker.detector.offload.dropped_first_syns, "syn_retry"),
        KERNEL_DROPS.sample(tracker.detector.proxied_syns, "syn_proxy"),
        *_table("tcp_connections", connections.table, connections.evictions),
        *_table("tcp_services", targets.table, targets.evictions),
        *table_metrics(
            "tcp_known_good", clients.table.count(KNOWN), clients.table.capacity, clients.evictions
        ),
        *_table("tcp_open_clients", connections.held.table, connections.held.evictions),
        *_table("tcp_prefixes", admission.connection_rate.table, admission.connection_rate.evictions),
    ]


def _mode_now(mode: int, services: int) -> int:
    if mode in (AUTO, TRIGGERED):
        return TRIGGERED if services else AUTO
    return mode


def _table(name: str, table: Table, evictions: int) -> list[MetricSample]:
    return table_metrics(name, table.size, table.capacity, evictions)
