"""The checks of the fast path and of `[xdp]`. Inline protects without them, so nothing here fails."""

from collections.abc import Iterator
from typing import Any

from inline.errors import InlineError
from inline.kernel.doctor.findings import Finding, ok, warning
from inline.kernel.xdp import links, loader
from inline.rules import Rules

SEE = "mend that and reload, or take the interface out of [xdp]; docs/firewall.md lists what it needs"
NEEDS = "docs/firewall.md lists what the fast path needs; mend that and reload"
FOR_DRIVER_MODE = (
    "a driver that has XDP may want a smaller MTU, LRO off (`ethtool -K`) or spare queues (`ethtool -L`);"
    " then stop Inline and start it"
)


def fast_path(rules: Rules, running: dict[str, Any] | None) -> Iterator[Finding]:
    """`running` is the daemon's own account, which counts for more: it may have fewer privileges."""
    if running is None:
        try:
            loader.load(rules).file.close()
        except InlineError as error:
            yield warning(f"the chains and the workers will do it all, at more cost: {error}", NEEDS)
            return
    elif running["problems"]:
        yield from (warning(each, NEEDS) for each in running["problems"])
        return
    names = ", ".join(running["interfaces"]) if running else ""
    yield ok(
        f"the program is on {names}, at tc" if names else "the kernel takes the program, for use in a flood"
    )


def xdp(rules: Rules, running: dict[str, Any] | None) -> Iterator[Finding]:
    if rules.xdp is None:
        return
    # Nothing is attached as a trial, since that resets some network cards.
    untried = ({"name": name, "mode": None, "problem": _obstacle(name)} for name in rules.xdp.interfaces)
    for each in running["interfaces"] if running else untried:
        if each["problem"]:
            yield warning(f"XDP is not on {each['name']}: {each['problem']}", SEE)
        elif why := each.get("why_generic"):
            said = f"the program is on {each['name']}, in generic mode, which is slower: {why}"
            yield ok(said) if why == links.VETH else warning(said, FOR_DRIVER_MODE)
        elif each["mode"]:
            yield ok(f"the program is on {each['name']}, in {each['mode']} mode")
        else:
            yield ok(f"{each['name']} is free for the program")


def _obstacle(name: str) -> str | None:
    try:
        return links.OCCUPIED if links.find_interface(name).is_occupied else None
    except InlineError as error:
        return str(error)
