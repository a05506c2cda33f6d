"""The ipsets by which the engine switches a defence in the kernel. Their members are services."""

from typing import Final

from inline.engine.events import SetUpdate
from inline.engine.tcp.service import Service
from inline.wire.address import address_text, is_ipv4

STRAYS: Final = "strays"  # packets of no connection are dropped
PROXY: Final = "synproxy"  # SYNs go to SYNPROXY
COOKIES: Final = "cookies"  # ACKs of no connection go to SYNPROXY, which checks them for its cookies

ADOPTIONS_PER_SECOND: Final = 20  # see `kernel.tcp_chains`


def update_for(stem: str, service: Service, seconds: int) -> SetUpdate:
    version = 4 if is_ipv4(service.address) else 6
    return SetUpdate(
        f"inline-{stem}{version}", f"{address_text(service.address)},tcp:{service.port}", seconds
    )
