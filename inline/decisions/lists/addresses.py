"""The addresses in one line of a list, or in one set of named fields. Whatever is unclear is a ValueError."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from inline.decisions.prefix import BITS, Prefix, no_address
from inline.decisions.table import MAX_BY_OPERATORS
from inline.text import printable

ADDRESS = r"\d{1,9}(?:\.\d{1,9}){3}|[0-9a-fA-F:]{0,40}::|(?:[0-9a-fA-F]{1,9}:){7}"
STARTS_LIKE_ADDRESS = re.compile(ADDRESS)
# Enough of one to be worth a closer look, which most junk is not.
HINT_OF_ADDRESS = re.compile(r"\.\d{1,9}\.\d|::|:(?:[0-9a-fA-F]{1,9}:){6}")
LABELLED_ADDRESS = re.compile(rf"(?:[^\W\d][\w-]{{0,80}}[:=])?(?=[\w:]{{0,4}}[.:])(?={ADDRESS})")
NOT_IN_AN_ADDRESS = re.compile(r"[^0-9a-fA-F.:/]|//")
COMMENT = re.compile(r"#|;|//")
SEPARATORS = re.compile(r"""[ ,|"']+""")
DASH = re.compile(r"(?<=[0-9a-fA-F:]) ?[-\u2013] ?(?=\d|[0-9a-fA-F]{0,4}:)")
LOOSE_SLASH = re.compile(r" / ?(?=\d)|/ (?=\d)")
NOWHERE = ("0.0.0.0", "127.0.0.1", "::", "::1")
HOST_NAME = re.compile(r"[\w.-]{1,250}\.[a-zA-Z]{2,63}")
TAG = re.compile(r"</[a-zA-Z]\w{0,20}>|<(?i:!doctype|html|body)")
MAX_WORDS = 3 * MAX_BY_OPERATORS

ADDRESS_COLUMNS = ("address", "ip", "ip_address", "cidr", "network", "range", "value", "dst_ip")
VAGUE_COLUMNS = ("network", "range", "value")  # which publishers use for other things too
LENGTH_COLUMN = re.compile(r"(prefix|cidr|subnet|(sub)?(net)?_?mask)?(_?(len|length|bits)|(?<=x)_?size)?")
FIRST_COLUMN, LAST_COLUMN = re.compile("start|first|begin"), re.compile("end|last")


class Line(NamedTuple):
    addresses: list[Prefix]
    before: list[str]  # the words around them
    after: list[str]
    comment: str = ""


def in_line(line: str) -> list[Line]:
    """What a line says, as one statement or, like `deny A; deny B;`, as several."""
    if not HINT_OF_ADDRESS.search(line):
        raise no_address(line)
    written, *rest = COMMENT.split(line, maxsplit=1)
    comment = rest[0] if rest else ""
    if line[len(written) :].startswith(";"):
        uncommented = line.partition("#")[0]
        if STARTS_LIKE_ADDRESS.match(comment) or not HINT_OF_ADDRESS.search(written):
            return [in_words(uncommented.replace(";", ","))]
        if (
            not STARTS_LIKE_ADDRESS.match(written)
            and comment.split(None, 1)[:1] == written.split(None, 1)[:1]
        ):
            return [in_words(each) for each in uncommented.split(";", MAX_WORDS) if each.strip()]
    return [in_words(written)._replace(comment=comment.lstrip("# \t").rstrip())]


def in_words(written: str) -> Line:
    """One or more addresses, networks or ranges, perhaps among other words."""
    with suppress(ValueError):
        return Line([Prefix.parse(written.strip())], [], [])
    spaced = " ".join(written.split(None, MAX_WORDS))
    if spaced.count(" ") + spaced.count(",") >= MAX_WORDS:
        raise ValueError(f"has over {MAX_WORDS:,} words")
    words = [
        word for word in SEPARATORS.split(LOOSE_SLASH.sub(" /", DASH.sub("-", spaced)), MAX_WORDS) if word
    ]
    for at, word in enumerate(words):
        if label := STARTS_LIKE_ADDRESS.match(word) or LABELLED_ADDRESS.match(word):
            cut = label.end() if label.re is LABELLED_ADDRESS else 0
            return _after_words([*words[:at], *filter(None, [word[:cut]])], word[cut:], words[at + 1 :])
    raise no_address(written.strip())


def _after_words(before: list[str], first: str, rest: list[str]) -> Line:
    second = rest[0] if rest else ""
    others = [word for word in rest if STARTS_LIKE_ADDRESS.match(word)]
    if any(map(TAG.search, before + rest)):  # an error page may name an address: that of whoever asked
        raise ValueError("is part of a web page, and not of a list")
    if first in NOWHERE and HOST_NAME.fullmatch(second):
        raise ValueError("lists a host by its name, as a hosts file does, and only addresses can be listed")
    if second[:1] == "/" and second[1:2].isdecimal():
        return Line([_with_length(first, second[1:])], before, rest[1:])
    if others == [second] and second.startswith(("255.", "0.0.", "0.255.")) and second != "0.0.0.0":
        return Line([Prefix.parse(f"{first}/{second}")], before, rest[1:])
    if others == [second] and len(rest) > 1 and rest[1].isdecimal():
        return Line(_networks([f"{first}-{second}"]), before, rest[2:])  # first, last and prefix length
    if len(others) == len(rest) and not (before and others):
        addresses = _networks([first, *others])
        if len(others) == 1 and _are_ends_of_a_network(addresses):
            raise ValueError("may be two addresses or a range; join a range with a dash, or add a header")
        return Line(addresses, before, [])
    if others and (before or second in others or second.lower() == "to"):
        raise ValueError("has two addresses among other columns; add a header that names one `ip`")
    # Any other address is a remark, such as who reported the first.
    return Line(_networks([first]), before, rest)


def in_fields(fields: Mapping[str, Any]) -> list[Prefix]:
    """The column with a known name, or a first and a last address, or else the only address there is."""
    known = [name for name in ADDRESS_COLUMNS if name in fields]
    for name in known:
        value = fields[name]
        if is_address(value) or (value and name not in VAGUE_COLUMNS and not _length_in(name, value)):
            return _in_cell(value, fields)
    found = {name: value for name, value in fields.items() if is_address(value)}
    found = {name: value for name, value in found.items() if not _length_in(name, value)}
    if not found or not set(known) <= set(VAGUE_COLUMNS):
        value = next((fields[name] for name in known if isinstance(fields[name], str)), "")
        raise no_address(value.strip()) if value else ValueError("has no address")
    firsts, lasts = (
        [found[name] for name in found if end.search(name)] for end in (FIRST_COLUMN, LAST_COLUMN)
    )
    if len(firsts) == len(lasts) == 1 and firsts != lasts:
        return _networks([f"{firsts[0].strip()}-{lasts[0].strip()}"])
    values = list(dict.fromkeys(found.values()))
    if len({":" in value for value in values}) < len(values):  # one of each family is clear enough
        names = printable(" and ".join(islice(found, 2)), 80)
        raise ValueError(f"has addresses under both {names}; rename the one that you mean to `ip`")
    return [address for value in values for address in _in_cell(value, fields)]


def is_address(value: object) -> bool:
    """Whether it is meant to be one, even if it is not a valid one."""
    return isinstance(value, str) and bool(STARTS_LIKE_ADDRESS.match(value.strip()))


def could_be_size(address: Prefix, word: str) -> bool:
    """Whether a number after an address could be its network's prefix length, or its count of addresses."""
    number = int(word[:12])
    if number >= 256:
        return number % 256 == address.first % 256 == 0
    return 8 <= number <= address.length and address.widened(number).first == address.first


def _in_cell(value: object, fields: Mapping[str, Any]) -> list[Prefix]:
    if not isinstance(value, str):
        raise ValueError("has no address")
    addresses = in_words(value).addresses
    if len(fields) > 1 and len(addresses) == 1 and addresses[0].is_single and "/" not in value:
        for name, other in fields.items():
            if other is not value and (length := _length_in(name, other)):
                return [_with_length(str(addresses[0]), length)]
            if other and is_length_column(name) and not is_address(other) and addresses[0].first % 256 == 0:
                raise ValueError(f'its {name}, "{printable(str(other), 40)}", is not a prefix length')
    return addresses


def is_length_column(name: str) -> bool:
    return bool(name and LENGTH_COLUMN.fullmatch(name))


def _length_in(name: str, value: object) -> str:
    """The prefix length or the netmask that a field holds, if it is that kind of field."""
    if not is_length_column(name) or not isinstance(value, str | int | float):
        return ""
    length = str(value).strip().removeprefix("/")
    whole = length.removesuffix(".0")  # as a spreadsheet may write it
    return length if length.startswith("255.") else whole if whole.isdecimal() and len(whole) <= 3 else ""


def _with_length(address: str, length: str) -> Prefix:
    """A length that stands apart is believed only if the address is where such a network begins."""
    network = Prefix.parse(f"{address}/{length}")
    if network.first != Prefix.parse(address).first or not network.length:
        raise ValueError(
            f"may mean the one address {address} or all of {network}; write the one that you mean"
        )
    return network


def _are_ends_of_a_network(addresses: list[Prefix]) -> bool:
    low, high = addresses[0], addresses[-1]
    are_singles = len(addresses) == 2 and low.is_single and high.is_single and low.version == high.version
    return are_singles and low.first < high.first and (low.first % 256, high.first % 256) == (0, 255)


def _networks(words: list[str]) -> list[Prefix]:
    """One more than a list may hold is as many as anybody needs to see."""
    return list(islice((prefix for word in words for prefix in _range(word)), MAX_BY_OPERATORS + 1))


def _range(word: str) -> Iterator[Prefix]:
    first, dash, last = word.partition("-")
    if not dash:
        yield Prefix.parse(word)
        return
    low, high = Prefix.parse(first), Prefix.parse(last)
    if low.version != high.version or low.first > high.first:
        raise ValueError(f'"{printable(word, 90)}" is not a range from a lower address to a higher one')
    # `ipaddress` takes ten times as long, and one range can be 254 networks.
    version, bits, start, end = low.version, BITS[low.version], low.first, high.last + 1
    step = start & -start or 1 << bits
    while start < end:
        while start + step > end:
            step >>= 1
        yield tuple.__new__(Prefix, (version, start, bits + 1 - step.bit_length()))
        start += step
        if end - start > step:  # the networks grow up to the largest that fits, and then shrink
            step = start & -start
