"""The `[xdp]` table."""

import re
from typing import Annotated

from pydantic import AfterValidator, field_validator

from inline.rules.section import REQUIRED, Section, key

MAX_INTERFACES = 64
# What the kernel takes for a name. An alias such as eth0:1 is an address, and not an interface.
NAME = re.compile(r"[!-.0-9;-~]{1,15}")


def _interface(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError('must be the name of an interface, as `ip link` shows it, such as "eth0"')
    return name


class XdpRules(Section):
    interfaces: tuple[Annotated[str, AfterValidator(_interface)], ...] = key(
        REQUIRED, 'The Ethernet interfaces that floods come in by, such as `["eth0"]`.'
    )

    @field_validator("interfaces")
    @classmethod
    def _are_few_and_distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(names) > MAX_INTERFACES:
            raise ValueError(f"lists {len(names):,} interfaces, and the most is {MAX_INTERFACES}")
        return tuple(dict.fromkeys(names))
