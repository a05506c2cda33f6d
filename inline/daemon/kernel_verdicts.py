"""Counts what the kernel drops for Inline as verdicts, under the reasons that replay would give."""

from collections import Counter

from inline.metrics import MetricSample, counter

KERNEL_VERDICTS = counter(
    "inline_kernel_verdicts_total",
    "Packets that the kernel dropped for Inline, or under report-only accepted, and that no worker judged.",
    "verdict",
    "reason",
)

UNFINISHED_FRAGMENTS = ("inline_unfinished_fragments_total",)  # dropped only while `[floods]` enforces
# A counter of the kernel's drops, by its name and labels, and the verdict and reason that it stands for.
VERDICTS: dict[tuple[str, ...], tuple[str, str]] = {
    ("inline_blocked_packets_total", "drop"): ("drop", "blocked"),
    ("inline_blocked_packets_total", "report"): ("accept", "blocked"),
    ("inline_filtered_packets_total", "automatic", "drop"): ("drop", "flood_filter"),
    ("inline_would_filter_packets_total",): ("accept", "flood_filter"),
    ("inline_filtered_packets_total", "manual", "drop"): ("drop", "filter"),
    ("inline_filtered_packets_total", "manual", "report"): ("accept", "filter"),
    ("inline_filtered_packets_total", "static", "drop"): ("drop", "filter"),
    ("inline_filtered_packets_total", "static", "report"): ("accept", "filter"),
    UNFINISHED_FRAGMENTS: ("drop", "unfinished_fragment"),
    ("inline_tcp_kernel_drops_total", "drop_strays"): ("drop", "tcp_stray"),
    ("inline_tcp_kernel_drops_total", "syn_retry"): ("drop", "tcp_syn_retry"),
    ("inline_xdp_dropped_packets_total", "tcp_syn_retry"): ("drop", "tcp_syn_retry"),
    ("inline_xdp_dropped_packets_total", "tcp_syn_challenge"): ("drop", "tcp_syn_challenge"),
    ("inline_tcp_kernel_drops_total", "syn_proxy"): ("drop", "tcp_syn_proxy"),
    ("inline_dns_offloaded_packets_total",): ("drop", "dns_offloaded"),
    ("inline_xdp_dropped_packets_total", "dns_drop"): ("drop", "dns_offloaded"),
    ("inline_xdp_dropped_packets_total", "dns_slip"): ("slip", "dns_offloaded"),
}


class KernelVerdicts:
    def __init__(self) -> None:
        self._last: dict[tuple[str, ...], int] = {}
        self._totals = Counter(dict.fromkeys(VERDICTS.values(), 0))

    def read(self, samples: list[MetricSample], floods_enforce: bool = True) -> list[MetricSample]:
        for metric, labels, value in samples:
            if verdict := VERDICTS.get(key := (metric, *labels)):
                before, self._last[key] = self._last.get(key, 0), int(value)
                if key == UNFINISHED_FRAGMENTS and not floods_enforce:
                    continue
                # A rule's counter starts again when the chains are replaced.
                self._totals[verdict] += int(value) - (before if value >= before else 0)
        return [KERNEL_VERDICTS.sample(count, *verdict) for verdict, count in self._totals.items()]

    def dropped(self) -> int:
        return sum(count for (verdict, _), count in self._totals.items() if verdict == "drop")
