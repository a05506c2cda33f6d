"""The `rrl` blocks of a Corefile."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from inline.errors import BadInputError
from inline.importer.blocks import Statement, parse
from inline.importer.draft import Draft, Table, fault_of
from inline.rules.dns import DnsRules, Limits, Zone
from inline.wire.names import name_from_text, name_text

TOKENS = re.compile(
    r"""(?P<skip>\#.*|,[ \t]*\n|\n(?=\s*\{\s)) | (?P<end>\n) | (?P<quoted>"(?:\\.|[^"\\])*") | (?P<unclosed>")
    | (?P<word>(?:\{[$%][^}\n]*\}|[^\s{},])+) | (?P<open>\{) | (?P<close>\})""",
    re.VERBOSE,
)
SERVER_KEY = re.compile(r"(?:(?P<scheme>\w+)://)?(?P<zone>.*?)(?::(?P<port>\d{1,5}))?", re.DOTALL)
INHERITING = ("nodata_per_second", "nxdomains_per_second", "referrals_per_second", "errors_per_second")
DEFAULTS: Table = {
    "window": 15,
    "ipv4_prefix_length": 24,
    "ipv6_prefix_length": 56,
    "responses_per_second": 0,
    "requests_per_second": 0,
    "slip": 0,  # Inline's own default is 2
    "report_only": False,
}
NUMBERS = {key.replace("_", "-"): key for key in (*DEFAULTS, *INHERITING, "max_table_size")}
NUMBERS["slip-ratio"] = NUMBERS.pop("slip")
MAX_WORDS = 1_000_000  # snippets can make a small file stand for an enormous one


class Server(NamedTuple):
    zones: list[str]
    port: int
    rrl: list[Statement]


def convert(text: str, draft: Draft) -> None:
    servers = list(_servers(parse(text, TOKENS), draft))
    ports = {server.port for server in servers if server.rrl}
    if not ports:
        raise BadInputError("no server block for plain DNS uses rrl")
    by_zone = _limits_by_zone([server for server in servers if server.port in ports], draft)
    sizes = [limits.pop("max_table_size") for limits in by_zone.values() if "max_table_size" in limits]
    base = by_zone.pop(".", {})
    dns: Table = {"ports": sorted(ports)} if ports != {53} else {}
    dns |= base | {"slip": base.get("slip", 0)} | ({"max_table_size": max(sizes)} if sizes else {})
    zones: dict[str, Table] = {}
    for name, limits in by_zone.items():
        # A [[dns.zone]] inherits from [dns], but an rrl block starts from the defaults.
        own = DEFAULTS | dict.fromkeys(INHERITING, limits.get("responses_per_second", 0))
        limits = {key: own[key] for key in base if base[key] != own[key]} | limits
        zones.setdefault(repr(sorted(limits.items())), {"names": [], **limits})["names"].append(name)
    draft.tables["dns"] = dns | {"zone": list(zones.values())}


def _limits_by_zone(servers: list[Server], draft: Draft) -> dict[str, Table]:
    by_zone: dict[str, Table] = {}
    for server in servers:
        for block, zones in _zones_limited(server, draft):
            limits = _limits(block, draft)
            for zone in zones:
                if by_zone.setdefault(zone, dict(limits)) != limits:
                    draft.warn(block.where, f"not carried over for {zone}, which an earlier block limits")
    served = (zone for server in servers for zone in server.zones if zone not in by_zone)
    spared = [zone for zone in served if not by_zone.keys().isdisjoint(_and_parents(zone))]
    return by_zone | {zone: {"responses_per_second": 0} for zone in spared}


def _zones_limited(server: Server, draft: Draft) -> Iterator[tuple[Statement, list[str]]]:
    """Only the queries that reach a server block meet its plugins, so of two zones the narrower counts."""
    served, served_under = set(server.zones), defaultdict(list)
    for zone in server.zones:
        for parent in _and_parents(zone):
            served_under[parent].append(zone)
    for block in server.rrl:
        zones = [] if block.words[1:] else server.zones
        for zone in filter(None, (_zone(word, block, draft) for word in block.words[1:])):
            zones += served_under[zone] if served.isdisjoint(_and_parents(zone)) else [zone]
        yield block, zones


def _limits(block: Statement, draft: Draft) -> Table:
    limits: Table = {}
    for setting in block.block or ():
        name, arguments = setting.name.replace("_", "-"), setting.words[1:]
        if name == "report-only" and not arguments:
            limits["report_only"] = True
        elif name not in NUMBERS:
            draft.warn(setting.where, "not carried over: rrl has no such setting")
        elif len(arguments) != 1 or name == "report-only":
            draft.warn(setting.where, "not carried over: it has the wrong number of values")
        else:
            key = NUMBERS[name]
            limits.pop(key, None)
            draft.put_whole(
                limits, Limits if key in Limits.model_fields else DnsRules, key, arguments[0], setting.where
            )
    return limits


def _servers(file: Statement, draft: Draft) -> Iterator[Server]:
    statements = file.block or []
    snippets = {each.name[1:-1]: each for each in statements if each.name.startswith("(")}
    words_left = MAX_WORDS

    def expanded(block: list[Statement] | None) -> Iterator[Statement]:
        nonlocal words_left
        for statement in block or ():
            if (words_left := words_left - max(len(statement.words), 1)) < 0:
                raise BadInputError(f"{statement.where}: the imports come to over {MAX_WORDS:,} words")
            if statement.name != "import":
                yield statement
            elif snippet := snippets.get("".join(statement.words[1:2])):
                yield from expanded(snippet.block)
            else:
                draft.warn(statement.where, "other files are not read; convert any rrl block in them as well")

    top = list(expanded(statements))
    if loose := [statement for statement in top if statement.name == "rrl"]:
        # A block pasted by itself, or a file with one server and no braces around it.
        first = top[0]
        named = first.block is None and first.name != "rrl" and re.search(r"[.:]", first.name)
        top = [Statement(first.line, first.words if named else ["."], loose)]
    for server in (each for each in top if each.block is not None and not each.name.startswith("(")):
        rrl = [
            Statement(each.line, each.words, list(expanded(each.block)))
            for each in expanded(server.block)
            if each.name == "rrl"
        ]
        yield from _keys_of(server, rrl, draft)


def _keys_of(server: Statement, rrl: list[Statement], draft: Draft) -> Iterator[Server]:
    by_port: dict[int, list[str]] = {}
    for word in server.words:
        key = SERVER_KEY.fullmatch(word)
        assert key
        port = int(key["port"] or 53)
        if key["scheme"] not in (None, "dns") or not 0 < port < 65536:
            if rrl:
                draft.warn(server.where, f"rrl is not carried over for {word}: Inline limits DNS over UDP")
        elif zone := _zone(key["zone"] or ".", server, draft):
            by_port.setdefault(port, []).append(zone)
    return (Server(zones, port, rrl) for port, zones in by_port.items())


def _zone(word: str, statement: Statement, draft: Draft) -> str:
    """The name in one spelling; empty, with a warning, if it is none. A network means its reverse zone."""
    name = re.sub(r"^dns://|(?<!:):\d+$", "", word) or "."
    with suppress(ValueError):
        network = ipaddress.ip_network(name, strict=False)
        unnamed, rest = divmod(network.max_prefixlen - network.prefixlen, 8 if network.version == 4 else 4)
        if not rest:
            name = network.network_address.reverse_pointer.split(".", unnamed)[-1]
    if re.search(r"[/{*\s]", name) or fault_of(Zone, "names", [name]):
        draft.warn(statement.where, f"not carried over for {word}, which is not a plain zone name")
        return ""
    return name_text(name_from_text(name)).removesuffix(".") or "."


def _and_parents(zone: str) -> list[str]:
    labels = zone.split(".")
    return [".".join(labels[start:]) for start in range(len(labels))] + ["."]
