"""The kinds of value that a key can hold. Each knows how to read itself and to say what it allows."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic_core import CoreSchema, core_schema

from inline.times import THOUSANDS, parse_duration

IPNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network
WIDEST_ALLOCATION = {4: 8, 6: 16}  # as a prefix length
FIRST_LOCAL_IPV6 = ipaddress.IPv6Address("fc00::")


class GroupedNumber(float):
    """A number such as 10.000, which is ten in some countries and ten thousand in others."""

    def __repr__(self) -> str:
        return f"{self:.3f}"


def parse_float(written: str) -> float:
    return (GroupedNumber if THOUSANDS.fullmatch(written.removeprefix("+")) else float)(written)


@dataclass(frozen=True, eq=False)
class Kind:
    """Use as `Annotated[int, Kind(...)]`. `read` raises ValueError, with a hint if it has one."""

    allowed: str
    read: Callable[[Any], Any]
    schema: Mapping[str, Any]

    def check(self, value: Any) -> Any:
        if isinstance(value, GroupedNumber) and self._takes(round(value * 1000)):
            raise ValueError(f"could be {value:g} or {value * 1000:.0f}; write one of those")
        try:
            return self.read(value)
        except ValueError as error:
            hint = f" ({error})" if str(error) else ""
            raise ValueError(f"must be {self.allowed}{hint}") from None

    def _takes(self, value: Any) -> bool:
        try:
            self.read(value)
        except ValueError:
            return False
        return True

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        written = core_schema.plain_serializer_function_ser_schema(_as_written)
        return core_schema.no_info_plain_validator_function(self.check, serialization=written)

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        return {**self.schema, "x-allowed": self.allowed}


def _as_written(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if type(value) is tuple:
        return list(map(_as_written, value))
    return value if isinstance(value, int | float | str) else str(value)


def _whole(value: Any, low: int, high: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        raise ValueError("remove the quotes")
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError
    if not low <= value <= high or value != int(value):
        raise ValueError
    return int(value)


def whole(low: int, high: int) -> Kind:
    return Kind(
        f"a whole number from {low} to {high}",
        lambda value: _whole(value, low, high),
        {"type": "integer", "minimum": low, "maximum": high},
    )


def seconds(low: int, high: int) -> Kind:
    return Kind(
        f'{low} to {high} whole seconds, as a number or a duration such as "15s"',
        lambda value: _whole(parse_duration(value, high) if isinstance(value, str) else value, low, high),
        {"type": ["integer", "string"], "minimum": low, "maximum": high},
    )


def one_of(choices: type[Enum]) -> Kind:
    """A member of the enum, by its name in either spelling or by its value."""
    by_name = {member.name.lower(): member for member in choices}
    numbers = {member.value: member for member in choices if isinstance(member.value, int)}

    def read(value: Any) -> Enum:
        if isinstance(value, choices):
            return value
        if isinstance(value, str) and (name := value.strip().lower().replace("-", "_")) in by_name:
            return by_name[name]
        if type(value) is int and value in numbers:
            return numbers[value]
        raise ValueError

    spelt = [f'{each.value} or "{name}"' if numbers else f'"{name}"' for name, each in by_name.items()]
    return Kind(f"one of {', '.join(spelt)}", read, {"enum": [*numbers, *by_name]})


def matching(allowed: str, pattern: str) -> Kind:
    def read(value: Any) -> str:
        if isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII):
            return value
        raise ValueError

    return Kind(allowed, read, STRING)


def parse_network(value: Any) -> IPNetwork:
    """An address or a network. `::ffff:a.b.c.d` means the IPv4 address, and IPv6 may be in brackets."""
    if isinstance(value, IPNetwork):
        return value
    if not isinstance(value, str) or "%" in value:
        raise ValueError
    text = value.strip()
    if text.startswith("["):
        text = re.sub(r"^\[(.*:.*)](?=/|$)", r"\1", text)
    try:
        network = written = ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError from None
    if written.version == 6 and written.prefixlen >= 96 and (mapped := written.network_address.ipv4_mapped):
        network = ipaddress.IPv4Network((mapped, written.prefixlen - 96))
    if network.num_addresses > 1 << 24:  # as any slip is; parsing again would slow a long list down
        address = text.partition("/")[0]
        if ipaddress.ip_address(address) != written.network_address:
            check_subnet(address, network)
    return network


def check_subnet(address: str, network: IPNetwork) -> None:
    """For a network that was written with host bits: 192.0.2.10/24 is a host's subnet, but /2 is a slip.

    So is 2001:db8::1/32, since /32 means one address in IPv4.
    """
    if network.version == 6 and network.network_address >= FIRST_LOCAL_IPV6:
        return
    if network.prefixlen < WIDEST_ALLOCATION[network.version] or network.prefixlen == 32:
        raise ValueError(f"{address} with that length is all of {network}; write that, or the address alone")


def first_inside(networks: Iterable[IPNetwork], wider: Iterable[IPNetwork]) -> IPNetwork | None:
    """The first network that lies inside one of the wider ones. Either list may be long."""

    def leading(network: IPNetwork, length: int) -> tuple[int, int, int]:
        return network.version, length, int(network.network_address) >> network.max_prefixlen - length

    starts = {leading(each, each.prefixlen) for each in wider}
    lengths = {length for _, length, _ in starts}
    pairs = ((each, length) for each in networks for length in lengths if length <= each.prefixlen)
    return next((each for each, length in pairs if leading(each, length) in starts), None)


def range_of(network: IPNetwork) -> tuple[int, int]:
    """Its first and last addresses."""
    first = int(network.network_address)
    return first, first + (1 << network.max_prefixlen - network.prefixlen) - 1


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ranges in order, with those that touch or overlap joined."""
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return joined


def network_text(network: IPNetwork) -> str:
    """A single address goes without its length."""
    return str(network.network_address if network.num_addresses == 1 else network)


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(value: Any) -> Endpoint:
    if isinstance(value, Endpoint):
        return value
    host, colon, port = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not colon or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError
    host = {"": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host.removeprefix("[").removesuffix("]"))
    try:
        return Endpoint(str(ipaddress.ip_address(host)), int(port))
    except ValueError:  # its message quotes the text, which may have a secret beside the address
        raise ValueError from None


def _flag(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise ValueError("remove the quotes" if value in ("true", "false") else "")


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    raise ValueError


def parse_path(value: Any) -> Path:
    if isinstance(value, str | Path) and value and "\0" not in str(value):
        return Path(value)
    raise ValueError


STRING = {"type": "string"}
Flag = Annotated[bool, Kind("true or false", _flag, {"type": "boolean"})]
Text = Annotated[str, Kind("text in quotes", _text, STRING)]
FilePath = Annotated[Path, Kind("a path in quotes", parse_path, STRING)]
Port = Annotated[int, whole(1, 65535)]
NETWORK = Kind('an address or a network, such as "192.0.2.0/24"', parse_network, STRING)
Network = Annotated[IPNetwork, NETWORK]
Listen = Annotated[Endpoint, Kind('an address and a port, such as "127.0.0.1:9153"', parse_endpoint, STRING)]
