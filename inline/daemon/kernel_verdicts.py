"""Counts what the kernel drops for Inline as verdicts, under the reasons that replay would give."""

from collections import Counter

from inline.daemon.attacks import WOULD_FILTER
from inline.daemon.kernel_tables import UNFINISHED
from inline.engine.floods.policy import FLOOD_FILTER
from inline.engine.outcome import BLOCKED
from inline.engine.tcp.metrics import KERNEL_DROPS
from inline.engine.tcp.reasons import SYN_PROXY
from inline.kernel.enforcer import Growth
from inline.kernel.firewall.install import BLOCKED_PACKETS
from inline.metrics import MetricSample, counter

KERNEL_VERDICTS = counter(
    "inline_kernel_verdicts_total",
    "Packets that the kernel dropped for Inline, or under report-only accepted, and that no worker judged.",
    "verdict",
    "reason",
)

# What is dropped under no lease: a counter, its labels, and the verdict and reason that it stands for.
UNLEASED: dict[tuple[str, tuple[str, ...]], tuple[str, str]] = {
    (BLOCKED_PACKETS.name, ("drop",)): ("drop", BLOCKED.name),
    (BLOCKED_PACKETS.name, ("report",)): ("accept", BLOCKED.name),
    (WOULD_FILTER.name, ()): ("accept", FLOOD_FILTER.name),
    (UNFINISHED.name, ()): ("drop", "unfinished_fragment"),
    (KERNEL_DROPS.name, ("syn_proxy",)): ("drop", SYN_PROXY.name),
}


class KernelVerdicts:
    def __init__(self, leased: Counter[tuple[str, str]]) -> None:
        """`leased` is the running count of what leases have dropped, by verdict and reason."""
        self._leased = leased
        self._growth = Growth[tuple[str, tuple[str, ...]]]()
        self._unleased = Counter(dict.fromkeys(UNLEASED.values(), 0))

    def read(self, samples: list[MetricSample], floods_enforce: bool = True) -> list[MetricSample]:
        readings = {
            (name, labels): (int(value), 0) for name, labels, value in samples if (name, labels) in UNLEASED
        }
        for key, packets, _ in self._growth.read(self._growth.last | readings):
            if floods_enforce or key[0] != UNFINISHED.name:  # or else they are only counted
                self._unleased[UNLEASED[key]] += packets
        return [KERNEL_VERDICTS.sample(count, *verdict) for verdict, count in self._totals().items()]

    def _totals(self) -> dict[tuple[str, str], int]:
        return {each: self._leased[each] + self._unleased[each] for each in (*self._unleased, *self._leased)}
