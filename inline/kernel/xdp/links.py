"""Attaches the XDP program to interfaces, or says why it cannot. A link ends with its process."""

import errno
import json
import os
import socket
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from inline.errors import InlineError
from inline.kernel.tools import run
from inline.kernel.xdp.libbpf import BPF_XDP, DRIVER_MODE, GENERIC_MODE, Program, interface_of

MODES = {DRIVER_MODE: "driver", GENERIC_MODE: "generic"}
OCCUPIED = "it has another XDP program, which Inline never displaces"
VETH = "it is a veth, which in driver mode would lose what the program sends back"

Held = dict[str, tuple[int, str]]  # by the interface's name: a link's descriptor, and its mode


class Interface(NamedTuple):
    number: int
    modes: tuple[int, ...]  # to try, in order
    is_occupied: bool


class Links:
    def __init__(self) -> None:
        self.held: Held = {}
        self.problems: dict[str, str] = {}
        self.why_generic: dict[str, str] = {}  # of the links that this process made
        self._program: Program | None = None
        self._tried: dict[str, int] = {}  # the number that each name had at the last try

    def is_stale(self, names: Collection[str]) -> bool:
        """An interface may be made after the start, or be made again."""
        return self._tried != _numbers(names)

    def fit(self, program: Program, names: Collection[str]) -> None:
        """Have the program on these interfaces, and on no others."""
        self._tried, problems = _numbers(names), {}
        for name, (link, _) in list(self.held.items()):
            try:
                if program is not self._program:
                    program.take_over(link)
                is_good = 0 < interface_of(link) == self._tried.get(name)
            except OSError:
                is_good = False
            if not is_good:
                os.close(self.held.pop(name)[0])
        for name in names:
            try:
                self.held[name] = self.held.get(name) or self._attach(program, name)
            except InlineError as error:
                problems[name] = str(error)
        self._program, self.problems = program, problems

    def reclaim(self) -> None:
        """Another process has had the links, so the next `fit` puts our program back on them."""
        self._program, self._tried = None, {}

    def close(self) -> None:
        self._tried, self.problems = {}, {}
        while self.held:
            os.close(self.held.popitem()[1][0])

    def _attach(self, program: Program, name: str) -> tuple[int, str]:
        interface, cause = find_interface(name), ""
        for mode in interface.modes:
            self.why_generic[name] = f"its driver refused the program: {cause}" if cause else VETH
            try:
                return program.attach(interface.number, BPF_XDP, mode), MODES[mode]
            except OSError as error:
                if error.errno in (errno.EBUSY, errno.EEXIST):
                    raise InlineError(OCCUPIED) from None
                cause = str(error.strerror)
        raise InlineError(f"the kernel refused to attach the program: {cause}")


def find_interface(name: str) -> Interface:
    listed = json.loads(run("ip", "-json", "-details", "link", "show"))
    link = next((each for each in listed if name in (each["ifname"], *each.get("altnames", ()))), None)
    if link is None:
        raise InlineError("there is no such interface")
    if link.get("link_type") != "ether":
        raise InlineError("it is not an Ethernet interface")
    # In driver mode, what a program sends back through a veth is lost unless the far end is set up for it.
    is_veth = link.get("linkinfo", {}).get("info_kind") == "veth"
    return Interface(link["ifindex"], (GENERIC_MODE,) if is_veth else tuple(MODES), "xdp" in link)


def _numbers(names: Collection[str]) -> dict[str, int]:
    numbers = dict.fromkeys(names, 0)
    for name in names:
        with suppress(OSError):
            numbers[name] = socket.if_nametoindex(name)
    return numbers
