"""What an operator should see to, beside the faults. `status`, `top` and the live page all lead with it."""

from collections.abc import Iterator

from inline.attacks.record import Json
from inline.units import duration_text


def attention(status: Json) -> Iterator[str]:
    """The most urgent comes first."""
    rules, firewall = status["rules"], status["firewall"]
    if (left := rules["confirm_within_seconds"]) is not None:
        yield f"the rules are undone in {duration_text(left)}, unless you run `inline confirm`"
    yield from (f"{each['name']} is down" for each in status["workers"] if not each["pid"])
    if not firewall["intact"]:
        yield "the firewall's chains are damaged; the log says why"
    for line in (rules["last_reload_error"] or "").splitlines():
        yield f"the last reload failed: {line}"
    yield from (f"{subject}: {problem}" for subject, problem in _problems(status) if problem)


def _problems(status: Json) -> Iterator[tuple[str, str | None]]:
    """Each part that can have a problem, with the one that it has."""
    if web := status["web"]:
        yield "the web gate", None if web["up"] else "is down"
        yield "nginx's list of protected paths", web.get("nginx_list_fault")
        yield "the ban log", web["ban_log_fault"]
        if log := web["access_log"]:
            yield f"{log['path']} cannot be read", log["fault"]
    decisions = status["decisions"]
    yield f"the store of decisions, with {decisions['unsaved']:,} unsaved", decisions["store_fault"]
    yield "the store of decisions was replaced", decisions.get("store_repair")
    for feed in decisions["feeds"]:
        yield f"feed {feed['name']}", feed["fault"]
    if kafka := decisions["kafka"]:
        yield "Kafka", None if kafka["connected"] else "is not connected"
        yield from (("Kafka", fault) for fault in kafka["topic_faults"].values())
    for receiver in status["notify"]:
        yield f"receiver {receiver['number']}, by {receiver['method']}, is failing", receiver["last_error"]
    for interface in (status.get("xdp") or {}).get("interfaces", ()):
        yield f"XDP is not on {interface['name']}", interface["problem"]
    if page := status.get("dashboard"):
        yield "the live page is off", page["problem"]
