"""The addresses in one line of a list, or in one set of named fields. Whatever is unclear is a ValueError."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from inline.decisions.prefix import BITS, Prefix, no_address
from inline.decisions.table import MAX_BY_OPERATORS
from inline.text import printable

ADDRESS = re.compile(r"\d{1,9}(?:\.\d{1,9}){3}|\[?(?:[0-9a-fA-F:]{0,40}::|(?:[0-9a-fA-F]{1,9}:){7})")
# Enough of one to be worth a closer look, which most junk is not.
HINT_OF_ADDRESS = re.compile(r"\.\d{1,9}\.\d|::|:(?:[0-9a-fA-F]{1,9}:){6}")
CROWDSEC_SCOPE = re.compile(r"\s*(?:Ip:|Range:)?")
# Any other semicolon parts two columns, or ends a statement.
COMMENT = re.compile(rf"#|//|\s;(?![^#;]*+;| *+(?:{ADDRESS.pattern}))")
SEPARATORS = re.compile(r"""[ ,;|="']+""")
DASH = re.compile(r"(?<=[0-9a-fA-F:]) ?[-\u2013] ?(?=\d|[0-9a-fA-F]{0,4}:)")
LOOSE_SLASH = re.compile(r" / ?(?=\d)|/ (?=\d)")
LOOSE_LENGTH = re.compile(r"/|255\.|0\.[\d.]+$")  # or a netmask, or Cisco's wildcard
MAX_WORDS = 3 * MAX_BY_OPERATORS

ADDRESS_COLUMNS = ("address", "ip", "ip_address", "cidr", "network", "range", "value", "dst_ip")
VAGUE_COLUMNS = ("network", "range", "value")  # which publishers use for other things too
LENGTH_COLUMN = re.compile(
    r"(?=.)(prefix|cidr|subnet|netblock|(sub)?(net)?_?mask)?(_?(len|length|bits)|(?<=x)_?size)?"
)
FIRST_COLUMN, LAST_COLUMN = re.compile("start|first|begin"), re.compile("end|last")


class ListLine(NamedTuple):
    addresses: list[Prefix]
    before: list[str]  # the other words, which the caller must understand
    after: list[str]
    named: int = 1  # how many addresses, networks or ranges were written


def in_line(written: str) -> ListLine:
    """One or more addresses, networks or ranges, perhaps among other words."""
    if not HINT_OF_ADDRESS.search(written):
        raise no_address(written.strip())
    spaced = " ".join(written.split(None, MAX_WORDS))
    if sum(map(spaced.count, " ,;|")) >= MAX_WORDS:
        raise ValueError(f"has over {MAX_WORDS:,} words")
    words = [
        word for word in SEPARATORS.split(LOOSE_SLASH.sub(" /", DASH.sub("-", spaced)), MAX_WORDS) if word
    ]
    found = list(filter(ADDRESS.match, words))
    if not found:
        raise no_address(written.strip())
    at = words.index(found[0])
    before, (first, *after) = words[:at], words[at:]
    second, third = [*after, "", ""][:2]
    if LOOSE_LENGTH.match(second) and len(found) == 1 + (second in found):
        return ListLine([_with_length(first, second.removeprefix("/"))], before, after[1:])
    addresses = _networks(found)
    if found == [first, second] and _may_be_ends(*addresses):
        spanned = _networks([f"{first}-{second}"])
        if [str(each.length) for each in spanned] != [third]:
            raise ValueError("may be two addresses or a range; give each a line, or join a range with a dash")
        return ListLine(spanned, before, after[2:])
    return ListLine(addresses, before, [word for word in after if not ADDRESS.match(word)], len(found))


def in_fields(fields: Mapping[str, Any]) -> tuple[list[Prefix], list[str]]:
    """The addresses, and the names of the fields that they were read from."""
    lengths = {name: length for name, value in fields.items() if (length := _length_in(name, value))}
    found = [name for name, value in fields.items() if is_address(value) and name not in lengths]
    known = [name for name in ADDRESS_COLUMNS if name in fields and name not in lengths]
    # An empty `ip` is a bad row, and no reason to take some other address.
    named = [name for name in known if name in found or name not in VAGUE_COLUMNS]
    firsts, lasts = (list(filter(end.search, found)) for end in (FIRST_COLUMN, LAST_COLUMN))
    if not named and len(firsts) == len(lasts) == 1 and firsts != lasts:
        spanned = _networks([f"{fields[firsts[0]].strip()}-{fields[lasts[0]].strip()}"])
        return spanned, [*firsts, *lasts, *lengths]
    names = [name for name in named if fields[name]][:1] or named[:1] or found
    names += [name for name in found if name not in names and name.endswith(("end", "last", "to"))]
    if not names or not all(fields[name] and isinstance(fields[name], str) for name in names):
        raise ValueError("has no address")
    values = {fields[name] for name in names}
    if len({":" in value for value in values}) < len(values):  # one of each family is clear enough
        both = printable(" and ".join(names[:2]), 80)
        raise ValueError(f"has addresses under both {both}; name one `ip`, or a range `start` and `end`")
    addresses = [address for value in sorted(values) for address in _in_cell(value)]
    empty = any(LENGTH_COLUMN.fullmatch(name) and value in ("", None) for name, value in fields.items())
    if empty and not lengths and addresses[0].is_single and addresses[0].first % 256 == 0:
        raise ValueError("has no prefix length, so may be one address or a network")
    if lengths and len(addresses) == 1:
        name, length = lengths.popitem()
        if addresses[0].is_single or str(addresses[0].length) == length:
            return [_with_length(str(addresses[0]).partition("/")[0], length)], [*names, name]
    return addresses, names


def is_address(value: object) -> bool:
    """Whether it is meant to be one, even if it is not a valid one."""
    return isinstance(value, str) and bool(ADDRESS.match(_unscoped(value)))


def could_be_size(address: Prefix, word: str) -> bool:
    """Whether a word beside one address could make a network of it: as a mask, a length or a count."""
    if not (word.isdecimal() and address.is_single):
        return word.startswith(("255.", "/")) and word[1:2].isdecimal()
    number = int(word[:12])
    if number >= 256:
        return number % 256 == address.first % 256 == 0
    return 8 <= number < address.length and address.widened(number).first == address.first


def restates(address: Prefix, word: str) -> bool:
    """Whether a word beside a network is only its first address, its length or its mask."""
    if address.is_single or not word[:1].isalnum():
        return False
    return word == str(address.length) or (
        is_address(word) and word in (str(address).partition("/")[0], str(address.network.netmask))
    )


def _unscoped(cell: str) -> str:
    return CROWDSEC_SCOPE.sub("", cell, 1)


def _in_cell(cell: str) -> list[Prefix]:
    line = in_line(_unscoped(cell))
    if line.before or line.after:
        raise no_address(cell.strip())
    return line.addresses


def _length_in(name: str, value: object) -> str:
    """The prefix length or the netmask that a field holds, if it is that kind of field."""
    if not LENGTH_COLUMN.fullmatch(name) or not isinstance(value, str | int | float):
        return ""
    length = str(value).strip().removeprefix("/")
    if length.startswith("255."):
        return length
    return "" if is_address(length) else length.removesuffix(".0")  # as a spreadsheet may write it


def _with_length(address: str, length: str) -> Prefix:
    """A length that stands apart is believed only if the address is where such a network begins."""
    network = Prefix.parse(f"{address}/{length}")
    if network.first != Prefix.parse(address).first or not network.length:
        raise ValueError(
            f"may mean the one address {address} or all of {network}; write the one that you mean"
        )
    return network


def _may_be_ends(low: Prefix, high: Prefix, *more: Prefix) -> bool:
    are_singles = low.is_single and high.is_single and low.version == high.version
    return are_singles and not more and low.first + 1 != high.first >= low.first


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
