"""An attack's JSON in words, for the log, the commands and people's notifications alike."""

from inline.attacks.record import Json
from inline.html.figures import compact, percent
from inline.text import counted
from inline.units import duration_text, time_text


def is_translated(attack: Json) -> bool:
    return bool(attack["public_address"] != attack["address"])


def victim(attack: Json) -> str:
    return str(attack["target"]) + (f" (public {attack['public_address']})" if is_translated(attack) else "")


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


def figures(attack: Json) -> str:
    if not attack["packets"]:
        return "not measured yet" if attack["ended"] is None else "not measured"
    packets = counted(attack["packets"], unit(attack))
    return f"{length(attack)}, peak {peak(attack)}, {packets}, {stopped(attack)}"
