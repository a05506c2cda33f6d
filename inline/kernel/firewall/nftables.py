"""The little that iptables cannot do for us in nf_tables: see other tools' rules, and delete a table."""

import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from inline.kernel.netlink import ATTRIBUTE, MESSAGE, attribute, message, parts

NETLINK_NETFILTER = 12
SUBSYSTEM = 10
DELETE_TABLE, GET_CHAIN, DELETE_CHAIN, GET_RULE, GET_GENERATION = (
    SUBSYSTEM << 8 | n for n in (2, 4, 5, 7, 16)
)
ERROR, DONE, BATCH_BEGIN, BATCH_END = 2, 3, 16, 17
REQUEST, ACKNOWLEDGE, ONLY_IF_EMPTY, DUMP = 0x1, 0x4, 0x100, 0x300
TABLE_NAME, RULE_CHAIN, CHAIN_NAME, RULE_EXPRESSIONS = 1, 2, 3, 4
EXPRESSION_NAME, EXPRESSION_DATA, EXTENSION_NAME, EXTENSION_INFO = 1, 2, 1, 3
CT_NOTRACK_FLAGS = 0x3

FAMILY_NUMBERS = {4: 2, 6: 10}
FAMILY_NAMES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
READ_BYTES = 1 << 16
TIMEOUT_SECONDS = 5


class NativeRule(NamedTuple):
    family: str
    table: str
    chain: str
    uses: frozenset[str]  # expressions such as "ct", and iptables extensions such as "DNAT"


def generation() -> int | None:
    """A number that every change to the ruleset moves on, or None without nf_tables."""
    try:
        _, attributes = next(_ask(_message(GET_GENERATION, ACKNOWLEDGE, 0)))
    except OSError:
        return None
    return int.from_bytes(attributes[1], "big")


def native_rules() -> Iterator[NativeRule]:
    """Every rule in nf_tables, whichever tool wrote it."""
    if generation() is None:
        return
    for family, attributes in _ask(_message(GET_RULE, DUMP, 0)):
        expressions = parts(attributes.get(RULE_EXPRESSIONS, b""), ATTRIBUTE)
        yield NativeRule(
            FAMILY_NAMES.get(family, str(family)),
            _text(attributes[TABLE_NAME]),
            _text(attributes[RULE_CHAIN]),
            frozenset(_expression_name(dict(parts(expression, ATTRIBUTE))) for _, expression in expressions),
        )


def delete_if_empty(version: int, table: str) -> None:
    """Delete a table and its chains. The kernel refuses the whole batch if they hold anything."""
    family = FAMILY_NUMBERS[version]
    named = _attribute(TABLE_NAME, table)
    try:
        chains = [
            _text(attributes[CHAIN_NAME])
            for _, attributes in _ask(_message(GET_CHAIN, DUMP, family))
            if _text(attributes[TABLE_NAME]) == table
        ]
        batch = (
            _message(BATCH_BEGIN, 0, 0),
            *(
                _message(DELETE_CHAIN, ONLY_IF_EMPTY, family, named + _attribute(CHAIN_NAME, c))
                for c in chains
            ),
            _message(DELETE_TABLE, ONLY_IF_EMPTY | ACKNOWLEDGE, family, named),
            _message(BATCH_END, 0, 0),
        )
        list(_ask(b"".join(batch)))
    except OSError:
        # Someone else has started to use the table, or has deleted it. Either way it is no longer ours.
        return


def _expression_name(expression: dict[int, bytes]) -> str:
    name = _text(expression[EXPRESSION_NAME])
    if name not in ("match", "target"):
        return name
    extension = dict(parts(expression[EXPRESSION_DATA], ATTRIBUTE))
    name = _text(extension[EXTENSION_NAME])
    if name == "CT" and struct.unpack_from("=H", extension[EXTENSION_INFO])[0] & CT_NOTRACK_FLAGS:
        return "NOTRACK"
    return name


def _ask(request: bytes) -> Iterator[tuple[int, dict[int, bytes]]]:
    """The family and the attributes of each answer."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as link:
        link.settimeout(TIMEOUT_SECONDS)
        link.send(request)
        while True:
            for kind, body in parts(link.recv(READ_BYTES), MESSAGE):
                if kind in (ERROR, DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield body[0], dict(parts(body[4:], ATTRIBUTE))


def _message(kind: int, flags: int, family: int, attributes: bytes = b"") -> bytes:
    return message(kind, REQUEST | flags, struct.pack("!BBH", family, 0, SUBSYSTEM) + attributes)


def _attribute(kind: int, text: str) -> bytes:
    return attribute(kind, text.encode() + b"\0")


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")
