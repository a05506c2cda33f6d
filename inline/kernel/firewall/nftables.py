"""What iptables cannot do for us in nf_tables: see every tool's rules, and delete a jump or a table."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from inline.kernel.firewall.chains import CHAIN_PREFIX, NATIVE_TABLE
from inline.kernel.netlink import (
    ACKNOWLEDGE,
    ATTRIBUTE,
    DUMP,
    Attributes,
    ask_netfilter,
    attribute,
    attributes_of,
    netfilter_message,
    parts,
    text_attribute,
    text_of,
)

SUBSYSTEM = 10
GET_TABLE, DELETE_TABLE, GET_CHAIN, DELETE_CHAIN, GET_RULE, DELETE_RULE, GET_GENERATION = (
    SUBSYSTEM << 8 | n for n in (1, 2, 4, 5, 7, 8, 16)
)
BATCH_BEGIN, BATCH_END, ONLY_IF_EMPTY = 16, 17, 0x100
TABLE_NAME, CHAIN_NAME, CHAIN_POLICY = 1, 3, 5
RULE_CHAIN, RULE_HANDLE, RULE_EXPRESSIONS = 2, 3, 4
EXPRESSION_NAME, EXPRESSION_DATA, EXTENSION_NAME, EXTENSION_INFO = 1, 2, 1, 3
IMMEDIATE_DATA, DATA_VERDICT, VERDICT_CHAIN = 2, 2, 2
COUNTER_BYTES, COUNTER_PACKETS = 1, 2
CT_NOTRACK_FLAGS = 0x3

FAMILY_NAMES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
FAMILY_NUMBERS = {name: number for number, name in FAMILY_NAMES.items()}
FAMILY_OF = {4: "ip", 6: "ip6"}


class NativeRule(NamedTuple):
    family: str
    table: str
    chain: str
    handle: int
    uses: frozenset[str]  # expressions such as "ct", and iptables extensions such as "DNAT"
    jump: str  # the chain that it leads to, if any
    packets: int
    size: int

    @property
    def is_ours(self) -> bool:
        return self.chain.startswith(CHAIN_PREFIX) or (self.family, self.table) == ("inet", NATIVE_TABLE)


def generation() -> int | None:
    """A number that every change to the ruleset moves on, or None without nf_tables."""
    try:
        _, attributes = next(ask_netfilter(netfilter_message(GET_GENERATION, ACKNOWLEDGE, 0)))
    except OSError:
        return None
    return int.from_bytes(attributes[1])


def native_rules(family: str = "", table: str = "", chain: str = "") -> Iterator[NativeRule]:
    """Every rule in nf_tables, or in one table or chain, whichever tool wrote it. Raises OSError."""
    if generation() is None:
        return
    which = b"".join(text_attribute(*each) for each in ((TABLE_NAME, table), (RULE_CHAIN, chain)) if each[1])
    for number, rule in ask_netfilter(
        netfilter_message(GET_RULE, DUMP, FAMILY_NUMBERS.get(family, 0), which)
    ):
        expressions = [attributes_of(each) for _, each in parts(rule.get(RULE_EXPRESSIONS, b""), ATTRIBUTE)]
        data = {_expression_name(each): each.get(EXPRESSION_DATA, b"") for each in expressions}
        counter = attributes_of(data.get("counter", b""))
        yield NativeRule(
            FAMILY_NAMES.get(number, str(number)),
            text_of(rule[TABLE_NAME]),
            text_of(rule[RULE_CHAIN]),
            int.from_bytes(rule[RULE_HANDLE]),
            frozenset(data),
            _jump_of(data.get("immediate", b"")),
            int.from_bytes(counter.get(COUNTER_PACKETS, b"")),
            int.from_bytes(counter.get(COUNTER_BYTES, b"")),
        )


def tables(family: str) -> list[str]:
    request = netfilter_message(GET_TABLE, DUMP, FAMILY_NUMBERS[family])
    return [text_of(table[TABLE_NAME]) for _, table in ask_netfilter(request)]


def policies(family: str, table: str) -> dict[str, str]:
    """Every chain of a table, with its policy as iptables writes it."""
    words = {bytes(4): "DROP", None: "-"}
    return {
        text_of(chain[CHAIN_NAME]): words.get(chain.get(CHAIN_POLICY), "ACCEPT")
        for _, chain in ask_netfilter(netfilter_message(GET_CHAIN, DUMP, FAMILY_NUMBERS[family]))
        if text_of(chain[TABLE_NAME]) == table
    }


def delete_rule(rule: NativeRule) -> None:
    place = text_attribute(RULE_CHAIN, rule.chain) + attribute(RULE_HANDLE, rule.handle.to_bytes(8))
    _commit(rule.family, rule.table, [(DELETE_RULE, ACKNOWLEDGE, place)])


def delete_table(family: str, table: str) -> None:
    """Delete a table with all that it holds."""
    _commit(family, table, [(DELETE_TABLE, ACKNOWLEDGE, b"")])


def delete_if_empty(family: str, table: str) -> None:
    """Delete a table and its chains. The kernel refuses the whole batch if they hold anything."""
    # Then someone else has started to use the table, or has deleted it. Either way it is no longer ours.
    with suppress(OSError):
        chains = [
            (DELETE_CHAIN, ONLY_IF_EMPTY, text_attribute(CHAIN_NAME, c)) for c in policies(family, table)
        ]
        _commit(family, table, [*chains, (DELETE_TABLE, ONLY_IF_EMPTY | ACKNOWLEDGE, b"")])


def _commit(family: str, table: str, changes: Iterable[tuple[int, int, bytes]]) -> None:
    number, named = FAMILY_NUMBERS[family], text_attribute(TABLE_NAME, table)
    begin, end = (netfilter_message(kind, 0, 0, resource=SUBSYSTEM) for kind in (BATCH_BEGIN, BATCH_END))
    batch = b"".join(netfilter_message(kind, flags, number, named + rest) for kind, flags, rest in changes)
    list(ask_netfilter(begin + batch + end))


def _expression_name(expression: Attributes) -> str:
    name = text_of(expression[EXPRESSION_NAME])
    if name not in ("match", "target"):
        return name
    extension = attributes_of(expression[EXPRESSION_DATA])
    name = text_of(extension[EXTENSION_NAME])
    if name == "CT" and struct.unpack_from("=H", extension[EXTENSION_INFO])[0] & CT_NOTRACK_FLAGS:
        return "NOTRACK"
    return name


def _jump_of(immediate: bytes) -> str:
    for nested in (IMMEDIATE_DATA, DATA_VERDICT, VERDICT_CHAIN):
        immediate = attributes_of(immediate).get(nested, b"")
    return text_of(immediate)
