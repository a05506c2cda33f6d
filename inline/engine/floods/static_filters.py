"""The `[[filter]]` tables in replay. On a gateway the kernel enforces them, and no worker is involved."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.floods.filter import filter_of
from inline.engine.floods.kernel_model import Filters
from inline.engine.floods.sampling import Sample
from inline.engine.guard import ANY_PROTOCOL, Context, Guard
from inline.engine.outcome import ACCEPTED, Outcome, Reason
from inline.rules import Rules
from inline.wire.packet import Packet

STATIC_FILTER: Final = Reason("filter", "filter", "The packet fits one of the operator's filters.")


@final
class StaticFilters(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self.protocol = ANY_PROTOCOL
        self._outcome = STATIC_FILTER.reported if rules.report_only else STATIC_FILTER.dropped
        self._inbound = Filters(context.seed)
        self._any_way = Filters(context.seed)  # those that name an address, and so can match outgoing packets
        for table in rules.filter:
            filter = filter_of(table, "static")
            self._inbound.add(filter, 0)
            if table.to or table.source:
                self._any_way.installed.append(self._inbound.installed[-1])

    def judge(self, packet: Packet, now: i64) -> Outcome:
        if packet.version == 0:
            return ACCEPTED
        filters = (
            self._inbound if self.context.protects(packet.destination, packet.version) else self._any_way
        )
        filter = filters.dropping(Sample(packet, 1, now))
        if filter is None:
            return ACCEPTED
        self.matched += 1
        if self.context.journal.explaining:
            self.context.journal.trace(f"it fits the static filter {filter.match.text()}")
        return self._outcome
