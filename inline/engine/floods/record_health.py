"""How the services at a target fare just now, for the record of an attack on it."""

from typing import Final, NamedTuple

from mypy_extensions import i64

from inline.engine.floods import vectors
from inline.engine.floods.sampling import ABSENT
from inline.engine.floods.services import Services
from inline.engine.floods.targets import target_of
from inline.rules.values import IPNetwork
from inline.wire.address import address_of, address_text

MAX_SERVICES: Final = 8


class Health(NamedTuple):
    """It can cross a process boundary as JSON."""

    address: str
    protocol: str
    port: int | None
    usual: float  # answers a second; for TCP, handshakes that finish
    answers: float
    is_failing: bool  # or rationed, when its answers may be to the flood


def health_at(network: IPNetwork, services: Services, now: i64) -> list[Health]:
    """Of those that usually answer, the failing and then the busiest."""
    target = target_of(address_of(network.network_address), network.prefixlen)
    found = [
        Health(
            address_text(each.address),
            vectors.protocol_word(each.protocol),
            None if each.port == ABSENT else int(each.port),
            each.answered.usual(now),
            each.answered.rate(now),
            each.is_rationed or services.is_failing(each, now),
        )
        for each in services.within(target, now)
        if each.answered.usual(now) > 0
    ]
    return sorted(found, key=lambda each: (each.is_failing, each.usual), reverse=True)[:MAX_SERVICES]
