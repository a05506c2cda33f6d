"""The simulated kernel's enforcer: it holds the leases, and counts what each drops."""

from collections.abc import Sequence
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.floods.filter import port_of
from inline.engine.floods.matcher import Matcher
from inline.engine.floods.policy import lenient_hosts
from inline.engine.floods.sampling import ABSENT, FIRST, Sample
from inline.engine.floods.shares import PORT, PREFIX, Group, group_of
from inline.engine.gcra import Limiter
from inline.engine.hosts import Hosts
from inline.engine.leases import Action, Lease
from inline.kernel.enforcer import Dropped, Held
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import Address, address_of
from inline.wire.hashing import mix, mix_address

WRITING_A_FILTER: Final = SECOND // 10  # from asking for one until the kernel has it
FOR_EVER: Final = 1 << 61
UNSIMULATED: Final = (Action.ANSWER_QUERIES, Action.REFUSE_SYNS, Action.CHALLENGE_SYNS)


@final
class Limit:
    """iptables' `limit` match."""

    def __init__(self, per_second: i64, burst: i64) -> None:
        self._gap = SECOND // per_second if per_second > 0 else 0
        self._burst = burst
        self._limiter = Limiter()

    def after(self, earlier: "Limit") -> "Limit":
        return earlier if earlier._gap == self._gap else self

    def takes(self, now: i64) -> bool:
        return self._gap > 0 and self._limiter.allows(self._gap, self._burst, now)


@final
class Installed:
    def __init__(self, held: Held, now: i64) -> None:
        lease = held.lease
        self.held = held
        self.matcher = Matcher(lease.match)
        self.since: i64 = now + WRITING_A_FILTER if lease.action is Action.FILTER and held.is_automatic else 0
        self.until: i64 = FOR_EVER
        self.names_an_address = lease.match.to is not None or lease.match.source is not None
        self.spares_retries = lease.retry_limit > 0
        self.passing = Limit(lease.limit, held.filter.burst(lease.limit))
        self.retrying = Limit(lease.retry_limit, held.filter.burst(lease.retry_limit))
        self.heavy = (
            Limit(0, 0)
            if lease.shares is None
            else Limit(lease.shares.limit, held.filter.burst(lease.shares.limit))
        )
        self._groups: set[Group] = set()
        if lease.shares is not None:
            groups = list(lease.shares.flows) + [(each, int(ABSENT)) for each in lease.shares.networks]
            for network, port in groups:
                host, _, length = network.partition("/")
                self._groups.add(Group(address_of(host), int(length), port))
        self.packets: i64 = 0
        self.size: i64 = 0

    def fits(self, packet: Sample) -> bool:
        return self.since <= packet.at < self.until and self.matcher.fits(packet)

    def succeed(self, earlier: "Installed") -> None:
        """A filter is rewritten in one step, and a limit that stays the same keeps its count."""
        self.since = earlier.since
        self.passing, self.retrying = (
            self.passing.after(earlier.passing),
            self.retrying.after(earlier.retrying),
        )
        self.heavy = self.heavy.after(earlier.heavy)

    def passes(self, packet: Sample) -> bool:
        shares, is_back, now = self.held.lease.shares, packet.role != FIRST, packet.at
        if shares is None:
            return (self.retrying if self.spares_retries and is_back else self.passing).takes(now)
        widths = range(PORT + 1 if is_back and not shares.takes_retries else PREFIX + 1)
        if len(self._groups) > 0 and any(group_of(packet, width) in self._groups for width in widths):
            return self.heavy.takes(now) and self.retrying.takes(now)
        return (is_back or self.passing.takes(now)) and self.retrying.takes(now)

    def count(self, size: i64) -> None:
        self.packets += 1
        self.size += size


@final
class SimulatedLeases:
    def __init__(self, rules: Rules) -> None:
        self.operators: list[Installed] = []  # filters
        self.automatic: list[Installed] = []
        self.rations: list[Installed] = []
        self.queries: list[Installed] = []  # that are dropped for a prefix
        self.responses: list[Installed] = []
        self._services: dict[tuple[Action, int], Installed] = {}
        self._installed: dict[str, Installed] = {}
        self._senders: set[Address] = set()  # that are spared
        self._ports: set[tuple[Address, int, int]] = set()
        self._lenient = lenient_hosts(Hosts(rules))

    def fit(self, rules: Rules) -> None:
        self._lenient = lenient_hosts(Hosts(rules))

    def takes(self, lease: Lease) -> bool:
        return lease.action not in UNSIMULATED

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        before = self._installed
        dropped = [Dropped(name, each.packets, each.size) for name, each in before.items() if each.packets]
        self._installed, self._services, self._senders, self._ports = {}, {}, set(), set()
        self.operators, self.automatic, self.queries, self.responses = [], [], [], []
        self.rations = []
        for each in held:
            installed = before.get(each.id)
            if installed is None or installed.held.filter != each.filter._replace(
                spared=installed.held.filter.spared
            ):
                earlier, installed = installed, Installed(each, round(now * SECOND))
                if earlier is not None:
                    installed.succeed(earlier)
            installed.held, installed.packets, installed.size = each, 0, 0
            installed.until = FOR_EVER if each.expires is None else round(each.expires * SECOND)
            self._installed[each.id] = installed
            self._file(installed)
        return dropped

    def for_service(self, action: Action, address: Address, port: i64, now: i64) -> Installed | None:
        found = self._services.get((action, _service_key(address, port))) if self._services else None
        return found if found is not None and now < found.until else None

    def met_by(self, packet: Sample, filters: list[Installed]) -> Installed | None:
        """The first that the packet fits, and that does not spare it."""
        for each in filters:
            if each.fits(packet) and not self._spares(each, packet):
                return each
        return None

    def _spares(self, filter: Installed, packet: Sample) -> bool:
        """All filters share the kernel's sets, and each asks those in which it has put something."""
        spared, match = filter.held.lease.spared, filter.held.lease.match
        if packet.is_query and packet.port in spared.queries:
            return True
        if spared.hosts and self._lenient.of(packet.destination):
            return True
        port = packet.destination, match.protocol or 0, port_of(match, packet.protocol, packet.port)
        return (len(spared.senders) > 0 and packet.source in self._senders) or (
            len(spared.ports) > 0 and port in self._ports
        )

    def _file(self, installed: Installed) -> None:
        action, match = installed.held.lease.action, installed.held.lease.match
        if action is Action.FILTER:
            if installed.held.lease.shares is None:
                (self.automatic if installed.held.is_automatic else self.operators).append(installed)
            else:
                self.rations.insert(len(self.rations) if match.source is None else 0, installed)
            spared = installed.held.lease.spared
            self._senders.update([address_of(each) for each in spared.senders])
            self._ports.update([(address_of(host), match.protocol or 0, port) for host, port in spared.ports])
        elif action is Action.DROP_QUERIES or action is Action.DROP_RESPONSES:
            (self.queries if action is Action.DROP_QUERIES else self.responses).append(installed)
        elif match.to is not None:
            self._services[action, _service_key(address_of(match.to[0]), match.ports[0][0])] = installed


def _service_key(address: Address, port: i64) -> int:
    return int(mix(mix_address(0, address), u64(port)) >> 2)
