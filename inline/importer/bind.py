"""The `rate-limit` block of named.conf."""

import re
from itertools import islice

from inline.errors import BadInputError
from inline.importer.blocks import Statement, parse
from inline.importer.draft import Draft, Table
from inline.rules.dns import DnsRules
from inline.rules.spans import Span, first_matches, networks_in, span_of
from inline.rules.values import network_text, parse_network

TOKENS = re.compile(
    r"""(?P<skip>\#.*|//.*|/\*(?s:.*?)(?:\*/|\Z)|\n) | (?P<end>;) | (?P<quoted>"(?:\\.|[^"\\])*")
    | (?P<unclosed>") | (?P<open>\{) | (?P<close>\}) | (?P<word>!|(?:(?!/[*/])[^\s{};"\#!])+)""",
    re.VERBOSE,
)
NUMBERS = (
    *("responses-per-second", "nodata-per-second", "nxdomains-per-second", "referrals-per-second"),
    *("errors-per-second", "all-per-second", "window", "slip"),
    *("ipv4-prefix-length", "ipv6-prefix-length", "max-table-size"),
)
NOT_CARRIED = {
    "qps-scale": "Inline does not scale its limits with the load",
    "min-table-size": "only max_table_size bounds Inline's table",
}
BOOLEANS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
EVERYONE = [span_of(parse_network(each)) for each in ("0.0.0.0/0", "::/0")]
LOOPBACK = [span_of(parse_network(each)) for each in ("127.0.0.0/8", "::1")]
# Lists that name each other, and holes in a wide network, can make a small file stand for an enormous one.
MAX_SPANS = 1_000_000
MAX_NETWORKS = 250_000


def convert(text: str, draft: Draft) -> None:
    file = parse(text, TOKENS)
    scopes = [file, *file.named("options"), *file.named("view")]
    blocks = [block for scope in scopes for block in scope.named("rate-limit")]
    if not blocks:
        raise BadInputError("has no rate-limit block at the top, in options or in a view")
    for other in blocks[1:]:
        draft.warn(
            other.where, f"not carried over: Inline has no views, so it takes line {blocks[0].line} alone"
        )
    if any(block is blocks[0] for view in file.named("view") for block in view.named("rate-limit")):
        draft.warn(blocks[0].where, "belongs to one view, but will apply to every client")
    dns = draft.tables["dns"] = {}
    if (ports := _ports(file)) != [53]:
        draft.extend(dns, DnsRules, "ports", ports, "listen-on")
    for setting in blocks[0].block or ():
        if setting.name == "exempt-clients":
            _exempt(setting, file, dns, draft)
        else:
            _carry(setting, dns, draft)


def _carry(setting: Statement, dns: Table, draft: Draft) -> None:
    name, arguments = setting.name.lower(), setting.words[1:]
    if len(arguments) > 1 or setting.block is not None:
        raise BadInputError(f"{setting.where}: takes one value; is a semicolon missing?")
    value = "".join(arguments)
    if name in NUMBERS:
        draft.put_whole(dns, DnsRules, name.replace("-", "_"), value, setting.where)
    elif name == "log-only":
        # `no` is BIND's default. Written out, it would overrule a `report_only = true` at the top.
        if only_logs := BOOLEANS.get(value.lower(), value):
            draft.put(dns, DnsRules, "report_only", only_logs, setting.where)
    elif name == "include":
        draft.warn(setting.where, "other files are not read; convert the output of `named-checkconf -p`")
    else:
        draft.warn(
            setting.where, f"not carried over: {NOT_CARRIED.get(name, 'rate-limit has no such setting')}"
        )


def _ports(file: Statement) -> list[int]:
    def port_in(words: list[str], otherwise: int) -> int:
        written = "".join(words[words.index("port") + 1 :][:1]) if "port" in words else ""
        return int(written) if re.fullmatch(r"[0-9]{1,5}", written) else otherwise

    options = next(file.named("options"), Statement(0))
    usual = next((port_in(setting.words, 53) for setting in options.named("port")), 53)
    listening = [
        port_in(setting.words, usual)
        for setting in (*options.named("listen-on"), *options.named("listen-on-v6"))
        if not {"tls", "http"} & set(setting.words)
        and [each.name for each in setting.block or ()] != ["none"]
    ]
    return sorted(set(listening or [usual]))


def _exempt(setting: Statement, file: Statement, dns: Table, draft: Draft) -> None:
    if setting.block is None or "exempt" in dns:
        raise BadInputError(f"{setting.where}: must stand once, with its clients in braces")
    spans = _AccessLists(file, draft).resolve(setting.block)
    networks = list(islice(networks_in(spans), MAX_NETWORKS + 1))
    if len(networks) > MAX_NETWORKS:
        raise BadInputError(f"{setting.where}: comes to over {MAX_NETWORKS:,} networks")
    dns["exempt"] = list(map(network_text, networks))


class _AccessLists:
    """Turns an address match list, in which the first match decides, into the addresses that it lets in."""

    def __init__(self, file: Statement, draft: Draft) -> None:
        self._written = {"".join(acl.words[1:2]): acl.block or [] for acl in file.named("acl")}
        self._resolved: dict[str, list[Span]] = {"none": [], "any": EVERYONE}
        self._draft = draft
        self._spans_left = MAX_SPANS

    def resolve(self, elements: list[Statement]) -> list[Span]:
        entries: list[tuple[Span, bool]] = []
        seen = set()
        for element in elements:
            negated = element.name == "!"
            name = " ".join(element.words[negated:])
            if element.block is None and name in seen:
                continue
            seen.add(name)
            spans = self._spans(name, element)
            self._spans_left -= len(spans)
            if self._spans_left < 0:
                raise BadInputError(f"line {element.line}: the acls come to over {MAX_SPANS:,} entries")
            entries += [(span, not negated) for span in spans]
        return [span for span, is_let_in in first_matches(entries) if is_let_in]

    def _spans(self, name: str, element: Statement) -> list[Span]:
        where = f"line {element.line}: exempt-clients"
        if element.block is not None:
            if name:
                raise BadInputError(f"{where}: is a semicolon missing before this {{?")
            return self.resolve(element.block)
        if name in self._written and name not in self._resolved:
            self._resolved[name] = self.resolve(self._written[name])
        if name in self._resolved:
            return self._resolved[name]
        if name == "localhost":
            self._draft.warn(where, "localhost became loopback; add the server's other addresses yourself")
            return LOOPBACK
        try:
            return [span_of(parse_network(_in_full(name)))]
        except ValueError as error:
            cause = str(error) or "it is no address, nor an acl of this file"
            self._draft.warn(where, f"{name} is not carried over: {cause}")
            return []


def _in_full(prefix: str) -> str:
    """BIND lets 10/8 stand for 10.0.0.0/8."""
    short = re.fullmatch(r"(\d+(?:\.\d+){0,2})(/\d+)", prefix)
    return short[1] + ".0" * (3 - short[1].count(".")) + short[2] if short else prefix
