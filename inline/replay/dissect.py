"""Scapy's view of a frame, as lines that are safe to print."""

import importlib
import logging

from inline.capture import decap
from inline.text import printable

LAYERS = ("l2", "inet", "inet6", "dns", "ppp", "vxlan")
CONTRIBUTED = ("erspan", "geneve", "mpls")
MAX_BYTES = 1 << 16
MAX_LINES = 500


def dissect(raw: bytes, link: int) -> list[str]:
    logging.getLogger("scapy").setLevel(logging.CRITICAL)
    from scapy.config import conf

    conf.route_autoload = conf.route6_autoload = False
    for module in [f"layers.{name}" for name in LAYERS] + [f"contrib.{name}" for name in CONTRIBUTED]:
        importlib.import_module(f"scapy.{module}")
    layer = conf.l2types.num2layer.get(decap.RAW if link in decap.RAW_LINKS else link, conf.raw_layer)
    try:
        text = layer(raw[:MAX_BYTES]).show(dump=True)
    except Exception as error:  # Scapy raises whatever its fields happen to
        return [f"Scapy cannot dissect this ({type(error).__name__}): {printable(raw.hex(' '))}"]
    lines = [printable(line.rstrip()) for line in text.split("\n") if line.strip()]
    left_out = [f"... and {len(lines) - MAX_LINES:,} more lines"] if len(lines) > MAX_LINES else []
    return lines[:MAX_LINES] + left_out
