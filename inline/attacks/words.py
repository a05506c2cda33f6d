"""An attack's JSON in words, for the log, the commands and people's notifications alike."""

from inline.attacks.record import Json
from inline.engine import engine  # noqa: F401  (declares every reason)
from inline.engine.outcome import REASONS
from inline.html.figures import compact, percent
from inline.text import counted
from inline.units import duration_text, time_text

# Of the reasons that no guard gives to a packet.
MEANINGS = {
    "challenge": "The visitor had to solve the challenge.",
    "deny": "A list or a decision denies the visitor.",
    "unfinished_fragment": "It came in a flood of fragments in which no datagram completed.",
    "unjudged": "No worker could judge it in time, and gateway.fail_open is false.",
}
# A real client gets past these by itself.
DELAYS = ("tcp_syn_retry", "tcp_syn_challenge", "tcp_challenge_answer", "tcp_syn_proxy", "challenge")


def meaning(reason: str) -> str:
    return REASONS[reason].meaning if reason in REASONS else MEANINGS.get(reason, "")


def effect(reason: str) -> str:
    """What becomes of a real client's packet that is limited for this reason."""
    if reason in DELAYS:
        return "delayed"
    may_slip = reason in REASONS and REASONS[reason].slipped is not REASONS[reason].dropped
    return "lost or sent to TCP" if may_slip else "lost"


def is_translated(attack: Json) -> bool:
    return bool(attack["public_address"] != attack["address"])


def victim(attack: Json) -> str:
    names = [attack.get("host"), f"public {attack['public_address']}" if is_translated(attack) else None]
    return str(attack["target"]) + (f" ({', '.join(filter(None, names))})" if any(names) else "")


def title(attack: Json) -> str:
    """An attack's one name. Its `kind` is for programs."""
    return f"{attack['vector']} on {victim(attack)}"


def vector_target(vector: Json) -> str:
    ports = " ".join(map(str, sorted(vector["ports"])))
    return f"{vector['target']} port {ports}" if ports else str(vector["target"])


def match_text(filter: Json) -> str:
    """Such as "to 198.51.100.50, protocol udp, source ports 123 1900"."""
    return ", ".join(
        f"{name.replace('_', ' ')} {' '.join(map(str, value)) if isinstance(value, list) else value}".lower()
        for name, value in filter.items()
        if name not in ("limit", "origin", "reason", "in_force")
    )


def filter_text(filter: Json) -> str:
    return f"{match_text(filter)}: " + (
        f"limited to {filter['limit']:,} a second" if filter["limit"] else "dropped"
    )


def detection(attack: Json) -> str:
    return f"detected after {duration_text(attack['detected'] - attack['started'])}"


def ending(attack: Json) -> str:
    if attack["ended"] is None:
        return f"not yet; last seen {time_text(attack['last_seen'])}"
    return time_text(attack["ended"]) + ", or later: Inline had stopped watching" * bool(attack["cut_short"])


def unit(attack: Json) -> str:
    """What `packets` counts."""
    return "request" if attack["vectors"][0]["protocol"] == "http" else "packet"


def bit_rate(bits_per_second: float) -> str:
    digits = compact(bits_per_second)
    return f"{digits[:-1]} {digits[-1]}bit/s" if digits[-1].isalpha() else f"{digits} bit/s"


def peak(attack: Json) -> str:
    bits = f", {bit_rate(attack['peak_bits_per_second'])}" if attack["peak_bits_per_second"] else ""
    return f"{counted(attack['peak_packets_per_second'], unit(attack))} a second{bits}"


def length(attack: Json) -> str:
    pulses = f" in {attack['pulses']:,} pulses" if attack["pulses"] > 1 else ""
    return duration_text(attack["last_seen"] - attack["started"]) + pulses


def fate(attack: Json) -> str:
    """What became of the packets that `dropped` counts. The DNS guard's slips are among them."""
    may_slip = any(reason.startswith("dns_") for reason in attack["stopped_by"])
    return "dropped or slipped" if may_slip else "dropped"


def stopped(attack: Json) -> str:
    dropped, would_drop, packets = attack["dropped"], attack["would_drop"], attack["packets"]
    said = f"{percent(dropped, packets)} {fate(attack)}" if dropped else "nothing dropped"
    return f"{said}, {percent(would_drop, packets)} would be without report-only" if would_drop else said


def health(attack: Json, *, names_hosts: bool = True) -> list[str]:
    """A sentence for each service that was looked at, the worst first."""
    lines = []
    for each in sorted(attack["services"], key=lambda each: -each["failing_seconds"]):
        name = each["protocol"].upper() + (f" port {each['port']}" if each["port"] else "")
        is_plain = each["address"] == attack["address"] or not names_hosts
        name += "" if is_plain else f" at {each['address']}"
        failed = each["failing_seconds"]
        state = f"failed some clients for {duration_text(failed)}" if failed else "kept answering"
        state = state if failed or each["answers"] else "gave no answer"
        rate, usual = compact(each["answers"] / each["seconds"]), compact(each["usual_answers_per_second"])
        unit = "connections" if each["protocol"] == "tcp" else "answers"
        lines.append(f"{name} {state}: {rate} {unit} a second, against a usual {usual}.")
    return lines


def honest_cost(attack: Json) -> list[str]:
    """What real clients may have lost, to the attack and to the defences."""
    lines = []
    if missing := sum(each["missing_answers"] for each in attack["services"]):
        lines.append(f"The services gave about {counted(missing, 'answer')} fewer than usual.")
    by_effect: dict[str, list[str]] = {}
    for reason in attack["stopped_by"]:
        by_effect.setdefault(effect(reason), []).append(reason)
    were = "were" if attack["dropped"] else "would have been"
    for what, reasons in by_effect.items():
        lines.append(f"Any real clients' {unit(attack)}s that met {' or '.join(reasons)} {were} {what}.")
    return lines


def senders(attack: Json) -> list[str]:
    return [
        f"{each['address']} ({percent(each['packets'], attack['packets'])})" for each in attack["senders"]
    ]


def senders_caveat(attack: Json) -> str:
    """Only a web client has proven its address."""
    return "" if unit(attack) == "request" else "They were seen again and again, but could still be forged."


def aftermath(attack: Json) -> list[str]:
    """The above in a few sentences, for a notification or a list."""
    heaviest = [f"The heaviest senders: {', '.join(senders(attack)[:3])}."] if attack["senders"] else []
    return [*health(attack)[:2], *honest_cost(attack), *heaviest]


def figures(attack: Json) -> str:
    if not attack["packets"]:
        return "not measured yet" if attack["ended"] is None else "not measured"
    packets = counted(attack["packets"], unit(attack))
    return f"{length(attack)}, peak {peak(attack)}, {packets}, {stopped(attack)}"
