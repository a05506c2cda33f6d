"""The doctor's check of `[xdp]`. Without the program Inline still protects, so nothing here fails."""

from collections.abc import Iterator
from typing import Any

from inline.errors import InlineError
from inline.kernel.doctor.findings import Finding, ok, warning
from inline.kernel.xdp import links, loader
from inline.rules import Rules

SEE = "mend that and reload, or take the interface out of [xdp]; docs/xdp.md lists what it needs"
FOR_DRIVER_MODE = (
    "a driver that has XDP may want a smaller MTU, LRO off (`ethtool -K`) or spare queues (`ethtool -L`);"
    " then stop Inline and start it"
)


def xdp(rules: Rules, running: dict[str, Any] | None) -> Iterator[Finding]:
    """`running` is the daemon's own account, which counts for more: it may have fewer privileges."""
    if rules.xdp is None:
        return
    state = running or _rehearse(rules, rules.xdp.interfaces)
    for each in state["interfaces"]:
        if each["problem"]:
            yield warning(f"{each['name']} is left to the chains and the workers: {each['problem']}", SEE)
        elif why := each.get("why_generic"):
            said = f"the program is on {each['name']}, in generic mode, which is slower: {why}"
            yield ok(said) if why == links.VETH else warning(said, FOR_DRIVER_MODE)
        elif each["mode"]:
            yield ok(f"the program is on {each['name']}, in {each['mode']} mode")
        else:
            yield ok(f"the kernel took the program, and {each['name']} is free for it")
    if (
        rules.floods
        and not state["asks_conntrack"]
        and not all(each["problem"] for each in state["interfaces"])
    ):
        yield warning(loader.NO_CONNTRACK, "under systemd, add the drop-in of docs/xdp.md")


def _rehearse(rules: Rules, names: tuple[str, ...]) -> dict[str, Any]:
    """It attaches nothing, since that resets some network cards."""
    fault, asks_conntrack = None, False
    try:
        program, asks_conntrack, _ = loader.load(rules)
        program.close()
    except InlineError as error:
        fault = str(error)
    interfaces = [{"name": name, "mode": None, "problem": fault or _obstacle(name)} for name in names]
    return {"interfaces": interfaces, "asks_conntrack": asks_conntrack}


def _obstacle(name: str) -> str | None:
    try:
        return links.OCCUPIED if links.find_interface(name).is_occupied else None
    except InlineError as error:
        return str(error)
