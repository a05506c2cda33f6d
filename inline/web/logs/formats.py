"""Reading one line of an access log, in whichever known format it is.

Rules see what follows the address in Banjax's line. Other formats are rewritten into that shape, so that
one set of rules serves them all. Text here is Latin-1, so that each character is one byte of the request.
"""

import codecs
import json
import re
import string
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from inline.rules.http_values import bare_host
from inline.web.gate.urls import normal_path

# Possessive, so that the time taken is linear. The time is found by the quote after it, which a visitor's
# user name cannot hold. What follows the request is optional, because a long line is cut short.
QUOTED = r'"((?:[^"\\]++|\\.)*+)"?+'
ADDRESS = r"(?=[\w\[]*+[.:])[\[\]0-9A-Fa-f.:]{2,53}+"  # perhaps with a port
COMBINED = re.compile(
    rf"(?:(?P<host>[^\s,]{{1,260}}+) )?(?P<address>{ADDRESS}(?:, ?{ADDRESS}){{0,1000}}+) (?!\[).*?"
    rf"\[(?P<time>[^\[\]]{{20,40}}+)\] {QUOTED}(?: (\S++))?+(?: \S++)?+(?: {QUOTED})?+(?: {QUOTED})?+"
)
# The client and its port, the time, two names, the timers and the status. HAProxy escapes a visitor's quotes.
HAPROXY = re.compile(r'(\S{2,45}):\d{1,5}+ \[([^\]]{20,40}+)\] \S++ \S++ [-+\d/]++ (\S++) [^"]*+"([^"]*+)')
# As nginx and HAProxy send it, or as rsyslog writes it to a file.
SYSLOG_HEADER = re.compile(
    rb"(?:<\d{1,3}>)?+(?:[A-Z][a-z]{2} [ \d]\d [\d:]{8}|\d{4}-[-+\d:.TZ]{14,32}+) (?:\S{1,255}+ )??\S{1,64}: "
)
# As containerd and CRI-O write it, or as `docker compose logs` prints it.
CONTAINER_HEADER = re.compile(rb"\d{4}-[-+\d:.TZ]{14,32}+ stdout F |[\w.-]{1,128}+ {1,128}+\| ")
WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([\d.]+):\d+")
METHOD_LETTERS = string.ascii_uppercase + "_-"  # all that nginx allows
UNIX_TIME = re.compile(r"\d{1,11}(?:\.\d*)?")
UNPRINTABLE = {byte: f"\\x{byte:02X}" for byte in (*range(32), *range(127, 256))}
ESCAPE = re.compile(r"\\x([0-9A-Fa-f]{2})")
ABSOLUTE = re.compile(r"https?://([^/?# ]*+)", re.IGNORECASE)
MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
LATEST_TIME = 1 << 32  # the year 2106
IN_MILLISECONDS = 1e11  # and above
MAX_HOPS = 30
# The names that nginx's variables, Caddy, Traefik and Deflect's edges give each field.
JSON_NAMES = {
    "time": (
        *("msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp", "ts"),
        *("datestamp", "StartUTC"),
    ),
    "address": ("remote_addr", "client_ip", "remote_ip", "ip", "ClientHost"),
    "host": ("host", "http_host", "server_name", "client_request_host", "RequestHost"),
    "method": ("request_method", "method", "client_request_method", "RequestMethod"),
    "target": ("request_uri", "uri", "path", "url", "client_url", "RequestPath"),
    "protocol": ("server_protocol", "protocol", "proto", "http_request_version", "RequestProtocol"),
    "agent": ("http_user_agent", "user_agent", "client_ua", "User-Agent", "request_User-Agent"),
    "status": ("status", "http_response_code", "DownstreamStatus"),
}
# A log that has the query by itself has the path under one of the other names as nginx's `$uri`: decoded.
QUERY_NAMES, DECODED_NAMES = ("querystring", "args", "query_string"), ("client_url", "uri")
REESCAPED = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})
NO_HOST = "-"


class LogLine(NamedTuple):
    time: float
    address: str  # not yet known to be one; proxies may have listed several, as in X-Forwarded-For
    host: str
    text: str  # what rules see

    def hops(self) -> list[str]:
        """The addresses without their ports, from the one nearest to the server."""
        listed = reversed([each.strip() for each in self.address.rsplit(",", MAX_HOPS)])
        return [
            found[1] or found[2] or "" if (found := WITH_PORT.fullmatch(each)) else each for each in listed
        ]

    def request(self) -> tuple[str, str, str]:
        """Method, path and User-Agent, as far as the text shows them."""
        words = self.text.split(" ", 3)
        method = next((word for word in words if word.isupper()), "")
        start = self.text.find(" /")
        path, protocol, rest = self.text[start + 1 :].partition(" HTTP/") if start >= 0 else ("", "", "")
        agent = rest.partition(" ")[2]
        return method, path if protocol else path.partition(" ")[0], agent.rpartition(" | ")[0] or agent


def read_line(raw: bytes, usual_host: str = NO_HOST) -> LogLine | None:
    """None for junk."""
    raw = raw.removeprefix(codecs.BOM_UTF8).strip()
    if header := SYSLOG_HEADER.match(raw) or CONTAINER_HEADER.match(raw):
        raw = raw[header.end() :]
    try:
        if raw.startswith(b"{"):
            read = _json(raw, usual_host)
        else:
            line = _escaped(raw.decode("latin-1"))
            read = _banjax(line, usual_host) or _haproxy(line, usual_host) or _combined(line, usual_host)
    except (ValueError, OverflowError, RecursionError):
        return None
    return read if read and 0 <= read.time < LATEST_TIME else None


def _escaped(text: str) -> str:
    """As nginx logs bytes that are not printable ASCII."""
    if text.isascii() and text.isprintable():
        return text
    return text.translate(UNPRINTABLE)


def _banjax(line: str, usual_host: str) -> LogLine | None:
    fields = line.split(" ", 4)
    if len(fields) < 5 or not UNIX_TIME.fullmatch(fields[0]):
        return None
    time, address, third, fourth, _ = fields
    if third.strip(METHOD_LETTERS):
        host = third  # 2021: the host, and then the request
    elif fourth.startswith("/"):
        host = usual_host  # earlier still: the request alone
    else:
        host = fourth
    return LogLine(float(time), address, bare_host(host), line[len(time) + len(address) + 2 :])


def _haproxy(line: str, usual_host: str) -> LogLine | None:
    found = HAPROXY.match(line)
    if not found:
        return None
    address, time, status, request = found.groups()
    # Over HTTP/2 it logs the whole URL.
    url = ABSOLUTE.match(request.partition(" ")[2])
    return _rewritten(_time(time), address, url[1] if url else usual_host, request, "-", status)


def _combined(line: str, usual_host: str) -> LogLine | None:
    found = COMBINED.match(line)
    if not found:
        return None
    host, address, time, request, status, _, agent = found.groups()
    if "\\x" in request:
        request = ESCAPE.sub(lambda found: chr(int(found[1], 16)), request)
    return _rewritten(_time(time), address, host or usual_host, request, agent or "-", status or "-")


def _json(raw: bytes, usual_host: str) -> LogLine | None:
    # nginx's escape=json leaves bytes that are not UTF-8 as they came.
    record = json.loads(raw.decode(errors="surrogateescape"), strict=False)
    if record.get("stream") == "stdout" and isinstance(record.get("log"), str):  # Docker's own file
        return read_line(_field(record, ("log",)).encode("latin-1"), usual_host)
    if isinstance(inner := record.get("request"), dict):
        headers = inner.get("headers")
        record |= {**(headers if isinstance(headers, dict) else {}), **inner, "request": None}
    time, address, host, method, target, protocol, agent, status = (
        _field(record, names) for names in JSON_NAMES.values()
    )
    if not method.isascii():
        return None
    method = method.upper()
    query = _field(record, QUERY_NAMES).removeprefix("?")
    query = "" if query in ("", "-") else f"?{query}"
    is_split = any(name in record for name in QUERY_NAMES) and "request_uri" not in record
    if is_split and not (query and target.endswith(query)):
        target = (target.translate(REESCAPED) if target == _field(record, DECODED_NAMES) else target) + query
    request = _field(record, ("request",)) or f"{method or '-'} {target or '-'} {protocol or 'HTTP/1.1'}"
    return _rewritten(_time(time), address, host or usual_host, request, agent or "-", status or "-")


def _field(record: dict[str, Any], names: tuple[str, ...]) -> str:
    for name in names:
        value = record.get(name)
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value and isinstance(value, str | int | float):
            return str(value).strip(" ").encode(errors="surrogateescape").decode("latin-1")
    return ""


def _rewritten(time: float, address: str, host: str, request: str, agent: str, status: str) -> LogLine:
    method, _, rest = request.partition(" ")
    target, _, protocol = rest.rpartition(" ") if " " in rest else (rest, "", "-")
    target = target.strip()
    if absolute := ABSOLUTE.match(target):
        target = "/" + target[absolute.end() :]
    if target.startswith("/"):
        _, mark, query = target.partition("?")
        target = normal_path(target) + mark + query
    host = _escaped(bare_host(host))
    text = f"{method or '-'} {host} {method or '-'} {target or '-'} {protocol} {agent} | {status}"
    return LogLine(time, address, host, _escaped(text))


@lru_cache(maxsize=256)
def _time(text: str) -> float:
    """Unix time from seconds, milliseconds, ISO 8601 or `10/Oct/2000:13:55:36 -0700`."""
    if text[2:3] == "/":
        text = f"{text[7:11]}-{MONTHS.index(text[3:6]) + 1:02}-{text[:2]}T{text[12:].replace(' ', '')}"
    if text[4:5] == "-":
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    number = float(text)
    return number / 1000 if number >= IN_MILLISECONDS else number
