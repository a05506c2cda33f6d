"""The other hosts that the gateway itself must hear from. A block would drop their answers."""

import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from inline.decisions.prefix import Prefix
from inline.rules import Rules

# What each kind of host is to the gateway, the lines that name one, and the files that hold such lines.
SYSTEM_FILES = (
    ("resolver", r"nameserver[ \t]+(\S+)", ("etc/resolv.conf", "run/systemd/resolve/resolv.conf")),
    (
        "time server",
        r"(?:server[ \t]+(\S+)|NTP=(.*))",
        (
            "etc/chrony.conf",
            "etc/chrony/chrony.conf",
            "etc/ntp*/ntp.conf",
            "etc/ntp.conf",
            "etc/systemd/timesyncd.conf",
        ),
    ),
    (
        "routing peer",
        r"""neighbor(?:-address)?[ \t=:"]+([\da-fA-F]+[.:][\da-fA-F.:]+)""",
        ("etc/frr/*.conf", "etc/bird.conf", "etc/bird/*.conf", "etc/gobgpd.conf"),
    ),
)


def dependencies(rules: Rules, *, look_up: bool, root: Path = Path("/")) -> dict[Prefix, str]:
    """Each address, with what it is. To `look_up` the hosts that the rules name can take seconds."""
    found: dict[Prefix, str] = {}
    for host, role in _of_system(root):
        found |= dict.fromkeys(_addresses(host, look_up=False), f"this gateway's {role}")
    for host, role in _of_rules(rules):
        found |= dict.fromkeys(_addresses(host, look_up=look_up), role)
    return found


def _of_system(root: Path) -> Iterator[tuple[str, str]]:
    for role, line, patterns in SYSTEM_FILES:
        for path in (path for pattern in patterns for path in root.glob(pattern)):
            with suppress(OSError):
                for match in re.finditer(rf"(?m)^[ \t]*{line}", path.read_text(errors="replace")):
                    yield from ((host, role) for host in match[match.lastindex or 0].split())


def _of_rules(rules: Rules) -> Iterator[tuple[str, str]]:
    for broker in rules.kafka.brokers if rules.kafka else ():
        yield _host_in(f"//{broker}"), "a Kafka broker"
    for feed in rules.decisions.feed:
        yield _host_in(feed.url), f"the server of feed {feed.name}"
    for receiver in rules.notify:
        # An Apprise URL is left out: where others have a host, it often has a token, not to be looked up.
        yield _host_in(receiver.webhook or ""), "a receiver of notifications"


def _host_in(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _addresses(host: str, *, look_up: bool) -> list[Prefix]:
    with suppress(OSError, ValueError):
        answers = (
            socket.getaddrinfo(host, None, flags=0 if look_up else socket.AI_NUMERICHOST) if host else []
        )
        return [Prefix.parse(str(answer[4][0]).partition("%")[0]) for answer in answers]
    return []
