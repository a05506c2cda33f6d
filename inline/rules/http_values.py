"""The kinds of value that only the `[http]` table holds."""

import base64
import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import idna
import re2

from inline.rules.values import STRING, Endpoint, Kind, parse_endpoint, parse_path
from inline.times import parse_duration

HOST = re.compile(r"\*|(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*|\[[0-9a-f:.]+\]")
SCRYPT = re.compile(r"\$scrypt\$ln=(\d\d?),r=(\d\d?),p=(\d\d?)\$([A-Za-z0-9+/]{11,86})\$([A-Za-z0-9+/]{43})")
# What people write in place of one plain path. As a prefix, it would match no request.
NOT_A_PATH = (
    (re.compile(r"[?*]|^/?#"), "it can hold neither a query nor a wildcard, nor only a #fragment"),
    (
        re.compile(r"^(//)?[\w-]+((\.[\w-]+)*(\.(?!php/|aspx?/|cgi/)[a-zA-Z][\w-]+/|:\d)|(\.\d+){3}/)"),
        "leave out the host, and begin with /",
    ),
    (
        re.compile(r",|;(?!\w+=)| /"),
        "give each path quotes of its own, or write a , ; or space as %2C, %3B or %20",
    ),
    (
        re.compile(r"""[\^|\\{}\[\]<>"`]|\$$|\.\+|/:\w+(/|$)|^[^\w/.~%@]|^~\W"""),
        "it is plain text and no pattern; write such a character as its %XX",
    ),
)
MAX_SCRYPT_BYTES = 256 << 20
MAX_INTERVAL = 30 * 86400
DIGEST_BYTES = 32
GROUP_SIZE = 250  # of regular expressions; RE2 limits their words, and holds up other threads to compile them
QUICK_STEPS = 2_500_000
SYSLOG_PORT = 514
MAX_LOGS = 64
MAX_HOST = 253


class StoredHash(NamedTuple):
    """A password's digest. Banjax's is a bare SHA-256, and has no salt or cost."""

    digest: bytes
    salt: bytes = b""
    log_rounds: int = 0
    block_size: int = 0
    lanes: int = 0


def parse_hash(text: str) -> StoredHash:
    """Raises ValueError."""
    if found := SCRYPT.fullmatch(text):
        log_rounds, block_size, lanes = (int(number) for number in found.groups()[:3])
        salt, digest = (base64.b64decode(part + "==") for part in found.groups()[3:])
        if not lanes or not 0 < log_rounds < 16 * block_size:
            raise ValueError("scrypt does not allow that cost")
        if 128 * block_size << log_rounds > MAX_SCRYPT_BYTES:
            raise ValueError(f"it would take over {MAX_SCRYPT_BYTES >> 20} MiB to check")
        return StoredHash(digest, salt, log_rounds, block_size, lanes)
    try:
        digest = (
            bytes.fromhex(text) if len(text) == 2 * DIGEST_BYTES else base64.b64decode(text, validate=True)
        )
    except ValueError:
        raise ValueError from None
    if len(digest) != DIGEST_BYTES:
        raise ValueError
    return StoredHash(digest)


def bare_host(host: str) -> str:
    """A host as nginx's `$host` has it: lower case, without its port or final dot."""
    host = host.strip().lower()
    if host.startswith("["):
        return host[: host.find("]") + 1]
    return host.partition(":")[0].removesuffix(".")


def ascii_host(host: str) -> str:
    """A `bare_host` as browsers spell it. Python's own codec would turn ß into ss. Raises ValueError."""
    if host.isascii():
        return bare_host(host)
    if len(host) > MAX_HOST:
        raise ValueError  # before Punycode, whose cost is quadratic
    labels = bare_host(idna.uts46_remap(host, std3_rules=False)).split(".")
    return ".".join(each if each.isascii() else f"xn--{each.encode('punycode').decode()}" for each in labels)


class Patterns:
    """Many regular expressions searched for together, in time linear in the text.

    One pass finds the literal words that each needs, and only those that could match are then run, one by
    one. A single automaton for them all would grow exponentially on a text that is made of their words.
    """

    def __init__(self, regexes: Iterable[str]) -> None:
        unique = list(dict.fromkeys(regexes))
        groups = [unique[at : at + GROUP_SIZE] for at in range(0, len(unique), GROUP_SIZE)]
        self._filters = [(group, _filter_of(group)) for group in groups]
        sizes = [each.re(number).programsize for group, each in self._filters for number in range(len(group))]
        self._steps_per_byte = len(sizes) + 5 * max(sizes, default=0)

    def is_quick_on(self, text: str) -> bool:
        """Whether a search takes a few milliseconds at worst. It releases the interpreter's lock."""
        return len(text) * self._steps_per_byte <= QUICK_STEPS

    def found_in(self, text: str) -> list[str]:
        """Those that match, in no particular order."""
        raw = text.encode()
        return [group[number] for group, each in self._filters for number in each.Match(raw) or ()]


def _filter_of(regexes: list[str]) -> Any:
    together, options = re2.Filter(), _re2_options()
    try:
        for regex in regexes:
            together.Add(regex, options)
        together.Compile()
    except re2.error:
        raise ValueError("has regular expressions that together are too large for RE2") from None
    return together


class Syslog(NamedTuple):
    """Where nginx sends its log over UDP, and the tag that each line must have."""

    server: Endpoint
    tag: str = ""

    def __str__(self) -> str:
        return f"syslog:server={self.server}"  # the tag is a secret


def _re2_options() -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 64 << 20
    return options


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


def _host(value: Any) -> str:
    written = _string(value).strip()
    if "/" in written:
        raise ValueError("leave out the scheme and the path")
    if written.count(":") > 1 and not written.startswith("["):
        written = f"[{ipaddress.IPv6Address(written)}]"
    host = ascii_host(written)
    if len(host) > MAX_HOST or not HOST.fullmatch(host):
        raise ValueError
    return host


def _url_path(value: Any) -> str:
    path = _string(value).strip()
    if not path or "://" in path or not path.isprintable():
        raise ValueError
    for mistake, advice in NOT_A_PATH:
        if mistake.search(path):
            raise ValueError(advice)
    return "/" + path.lstrip("/")


def _regex(value: Any) -> str:
    if not _string(value):
        raise ValueError("an empty one would match everything")
    # In double quotes, TOML makes \b a backspace, which no log line or User-Agent holds.
    regex = _string(value).replace("\b", r"\b")
    try:
        re2.compile(regex, _re2_options())
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    return regex


def _interval(value: Any) -> float:
    length = parse_duration(value, MAX_INTERVAL) if isinstance(value, str) else value
    if isinstance(length, bool) or not isinstance(length, int | float) or not 0 < length <= MAX_INTERVAL:
        raise ValueError
    return float(length)


def _syslog(text: str) -> Syslog:
    """Written as in nginx's `access_log`, whose other parameters mean nothing here."""
    written = dict(each.strip().rpartition("=")[::2] for each in text.split(","))
    server, tag = written.get("server") or written.get("", ""), written.get("tag", "")
    if not re.fullmatch(r"\w{0,32}", tag, re.ASCII):
        raise ValueError("nginx allows a tag of up to 32 letters, digits and underscores")
    try:
        has_port = ":" in server.rpartition("]")[2]
        return Syslog(parse_endpoint(server if has_port or not server else f"{server}:{SYSLOG_PORT}"), tag)
    except ValueError:
        raise ValueError("syslog needs an IP address of this host") from None


def _logs(value: Any) -> tuple[Path | Syslog, ...]:
    logs = [
        _syslog(each.removeprefix("syslog:"))
        if isinstance(each, str) and each.startswith("syslog:")
        else parse_path(each)
        for each in (value if isinstance(value, list | tuple) else [value])
    ]
    if len(logs) > MAX_LOGS:
        raise ValueError(f"at most {MAX_LOGS}")
    if len(set(map(str, logs))) < len(logs):
        raise ValueError("one is listed twice, so its lines would count twice")
    return tuple(logs)


def _hash(value: Any) -> str:
    text = _string(value).strip()
    parse_hash(text)
    return text


def _secret(value: Any) -> str:
    if not _string(value).strip():
        raise ValueError("leave the key out to have one generated")
    return str(value)


Host = Annotated[str, Kind('a host name, such as "example.org", "*.example.org" or "*"', _host, STRING)]
UrlPath = Annotated[str, Kind('the path of a URL, such as "/wp-admin"', _url_path, STRING)]
Regex = Annotated[str, Kind("a regular expression in RE2's syntax", _regex, STRING)]
Secret = Annotated[str, Kind("text that is not empty", _secret, STRING)]
PasswordHash = Annotated[
    str, Kind("what `inline password` prints, or Banjax's SHA-256 in hex or base64", _hash, STRING)
]
Logs = Annotated[
    tuple[Path | Syslog, ...],
    Kind(
        'a path or "syslog:server=ADDRESS:PORT,tag=SECRET" in quotes, or a list of them',
        _logs,
        {"type": ["string", "array"], "items": STRING},
    ),
]
Interval = Annotated[
    float,
    Kind(
        'seconds, above 0 and up to 30 days, as a number or a duration such as "2m"',
        _interval,
        {"type": ["number", "string"], "exclusiveMinimum": 0, "maximum": MAX_INTERVAL},
    ),
]
