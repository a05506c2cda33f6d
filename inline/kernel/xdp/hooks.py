"""Which links have the program at tc. Each method raises OSError."""

import os
import time
from collections.abc import Collection, Mapping

from inline.kernel.xdp import tc
from inline.kernel.xdp.libbpf import Program
from inline.kernel.xdp.tc import Attachment, Hook, Link
from inline.rules.xdp import MAX_INTERFACES

FIRST_LOOK_SECONDS = 0.02
LEAST_RECEIVED = 10  # packets between two looks, by a link that a flood may be coming in by
TOO_MANY = f"this host has more than {MAX_INTERFACES} interfaces"


class Hooks:
    def __init__(self) -> None:
        self.names: list[str] = []  # of the links that have it at ingress
        self.problems: dict[Hook, dict[str, str]] = {hook: {} for hook in Hook}  # by the link's name
        self._attached: dict[Hook, dict[int, Attachment]] = {hook: {} for hook in Hook}
        self._received: dict[int, int] = {}  # at the last look

    def is_idle(self) -> bool:
        return not (self._received or any(self._attached.values()))

    def fit_ingress(self, program: Program, with_xdp: Collection[str]) -> None:
        """Have it where packets come in, unless they have met it as XDP. It stays for the next pulse."""
        if not self._received:
            self._received = {each.number: each.received for each in tc.links()}
            time.sleep(FIRST_LOOK_SECONDS)
        links = {each.number: each for each in tc.links()}
        covered = _above({number for number, each in links.items() if each.name in with_xdp}, links)
        busy = {n for n, each in links.items() if each.received - self._received.get(n, 0) >= LEAST_RECEIVED}
        self._received = {number: each.received for number, each in links.items()}
        wanted = [links[each] for each in (*self._attached[Hook.INGRESS], *busy) if each in links]
        fitting = [each for each in wanted if each.is_ethernet and each.number not in covered]
        self._fit(program, Hook.INGRESS, {each.number: each for each in fitting if each.is_routed})
        self.names = sorted(links[each].name for each in self._attached[Hook.INGRESS])

    def fit_egress(self, program: Program) -> bool:
        """Have it on every link, since a request may leave by any. Says whether it was so already."""
        links = {each.number: each for each in tc.links() if each.is_routed}
        if len(links) > MAX_INTERFACES:
            self.detach(Hook.EGRESS)
            self.problems[Hook.EGRESS] = {"every interface": TOO_MANY}
            return False
        return self._fit(program, Hook.EGRESS, links)

    def detach(self, hook: Hook) -> None:
        if hook is Hook.INGRESS:
            self.names, self._received = [], {}
        while self._attached[hook]:
            self._attached[hook].popitem()[1].detach()

    def abandon(self) -> None:
        """The filters are left for the next daemon, whose own may have taken their places."""
        for attached in self._attached.values():
            while attached:
                if (link := attached.popitem()[1].tcx_link) is not None:
                    os.close(link)

    def _fit(self, program: Program, hook: Hook, links: Mapping[int, Link]) -> bool:
        attached, problems = self._attached[hook], {}
        for number in [each for each in attached if each not in links or not attached[each].is_intact()]:
            attached.pop(number).detach()
        missing = [each for each in links.values() if each.number not in attached]
        for link in missing[: MAX_INTERFACES - len(attached)]:
            try:
                attached[link.number] = tc.attach(program, link.number, hook)
            except OSError as error:
                problems[link.name] = str(error.strerror)
        self.problems[hook] = problems
        return not missing


def _above(numbers: set[int], links: Mapping[int, Link]) -> set[int]:
    """These, and the bonds, bridges and VLANs whose packets have come through them."""
    masters = {links[each].master for each in numbers} & links.keys()
    more = masters | {number for number, each in links.items() if each.lower in numbers}
    return numbers if more <= numbers else _above(numbers | more, links)
