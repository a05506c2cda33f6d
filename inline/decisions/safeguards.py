"""The addresses that a decision must not cut off."""

from collections.abc import Iterable, Mapping
from enum import StrEnum

from inline.decisions.model import Decision, DecisionType
from inline.decisions.prefix import Prefix, PrefixSet
from inline.rules import Rules

LOOPBACK = PrefixSet([Prefix.parse("127.0.0.0/8"), Prefix.parse("::1")])


class Refusal(StrEnum):
    ALLOWED = "allowed"
    SERVER = "protected_server"
    GATEWAY = "gateway"
    DEPENDENCY = "dependency"
    FULL = "full"


class Safeguards:
    def __init__(
        self,
        rules: Rules,
        own_addresses: Iterable[Prefix] = (),
        dependencies: Mapping[Prefix, str] | None = None,
    ) -> None:
        self._roles = dependencies or {}
        self._dependencies = PrefixSet(self._roles)
        self._servers = PrefixSet(map(Prefix.of, rules.gateway.servers))
        self._gateway = PrefixSet(address for address in own_addresses if not LOOPBACK.covers(address))

    def harm(self, decision: Decision) -> Refusal | None:
        """Which of our own hosts, or of those that we need, the decision would act against, even in part."""
        address = decision.address
        if address is None or decision.type is DecisionType.ALLOW:
            return None
        if self._servers.overlaps(address):
            return Refusal.SERVER
        if self._gateway.overlaps(address) or _blocks_loopback(decision):
            return Refusal.GATEWAY
        if self._dependencies.overlaps(address) and decision.for_packets:
            return Refusal.DEPENDENCY
        return None

    def allows_a_server(self, decision: Decision) -> bool:
        """Whether it is an allow for a protected server, which stays protected all the same."""
        return decision.overrules and decision.address is not None and self._servers.covers(decision.address)

    def explain(self, decision: Decision) -> str:
        """The harm that a harmful decision would do, in words."""
        harm, address = self.harm(decision), decision.address
        what = "a protected server" if harm is Refusal.SERVER else "an address of this gateway"
        if harm is Refusal.DEPENDENCY and address:
            what = next(f"{role}, {host}" for host, role in self._roles.items() if address.covers(host))
        return f"covers {what}"


def softened(decision: Decision) -> Decision:
    """A client on loopback is denied instead of blocked, since nginx and the gate talk over loopback."""
    return decision._replace(type=DecisionType.DENY) if _blocks_loopback(decision) else decision


def _blocks_loopback(decision: Decision) -> bool:
    address = decision.address
    return decision.type is DecisionType.BLOCK and address is not None and LOOPBACK.overlaps(address)
