"""A tuning's findings as sentences, and as JSON."""

from collections.abc import Iterator
from typing import Any

from inline.columns import columns
from inline.html.figures import percent
from inline.replay.unsolicited import Loads
from inline.replay.warnings import listed
from inline.rules import Rules
from inline.rules.tcp import written_ports
from inline.text import counted, printable
from inline.tune.attack_filter import Score, Trial
from inline.tune.limits import HOST_PACKETS, Limit
from inline.tune.recursion import Recursion
from inline.tune.survey import Prefixes
from inline.tune.suspects import SuspectedAttack
from inline.tune.tuner import Defence, Fit, Tuning
from inline.units import SECOND, duration_text, time_text
from inline.wire.address import Address, address_text, prefix_text
from inline.wire.names import name_text

LISTED_ATTACKS = 20
LISTED_IN_JSON = 100
MOST_OF_A_DAY = 12 * 3600
GOOD_SHARE = 0.95


def findings(tuning: Tuning) -> Iterator[str]:
    """What was measured and checked."""
    capture, ordinary = tuning.capture, tuning.ordinary
    span = f" over {_length(tuning)} from {time_text(capture.start // SECOND)}" if capture.frames else ""
    yield (
        f"Read {counted(capture.frames, 'frame')}{span}, and fitted to"
        f" {counted(ordinary.responses, 'DNS response')} and {counted(ordinary.finished, 'TCP connection')}."
    )
    apart = sorted({fit.place.host for fit in tuning.fits if fit.peak and fit.place.host is not None})
    if names := [tuning.rules.host[each].name for each in apart]:
        yield f"Measured apart from the other servers, for the limits in a [[host]]: {listed(names)}."
    if not tuning.lost:
        delayed = tuning.check.delayed
        but = f", though {counted(delayed, 'SYN')} would be sent again" if delayed else ""
        yield f"Checked by replay: the ordinary traffic loses nothing{but}."
    for defence in tuning.defences:
        yield _defence(defence)


def warnings(tuning: Tuning) -> Iterator[str]:
    """What the operator should look at before trusting the rules."""
    for attack in tuning.attacks[:LISTED_ATTACKS]:
        yield f"Left out of the fit as an attack: {_attack(attack, tuning.rules)}."
    if len(tuning.attacks) > LISTED_ATTACKS:
        yield f"Left out {counted(len(tuning.attacks) - LISTED_ATTACKS, 'more attack')}; --json lists them."
    if tuning.attacks:
        yield "These rules may limit that traffic. If it is ordinary, tune again with --fit-all."
    for table in tuning.thin:
        yield (
            f"Too little {table.upper()} traffic to judge by, so safe floors are kept. Capture a whole busy"
            " day, or watch these rules with `inline run --report-only` first."
        )
    if not tuning.thin and _seconds(tuning) < MOST_OF_A_DAY:
        yield f"The capture spans {_length(tuning)}. Make sure that it holds your busiest hour."
    yield from _about_servers(tuning)
    yield from _about_recursion(tuning.recursion)
    if tuning.lost:
        reasons = ", ".join(f"{count:,} for {reason}" for reason, count in tuning.limited.items())
        yield f"The check failed: these rules limit ordinary frames ({reasons}). `inline replay` shows whose."


def _about_servers(tuning: Tuning) -> Iterator[str]:
    found, rules = tuning.found, tuning.rules
    if not rules.gateway.servers:
        yield "Found no DNS or TCP server, and no other. `inline run` needs gateway.servers, or --server."
    if found.from_a_client:
        yield (
            "Found more servers than clients, as in a capture taken at a client. Check gateway.servers,"
            " or name yours with --server."
        )
    if found.others:
        others = listed([str(network) for network in found.others])
        yield f"Other hosts answered too, and are not protected: {others}. Add any that are yours."
    if rules.dns and (missing := [str(port) for port in found.dns_ports if port not in rules.dns.ports]):
        yield f"The servers also answered on ports that dns.ports does not list: {', '.join(missing)}."


def _about_recursion(recursion: Recursion) -> Iterator[str]:
    found = f"Found a recursive resolver at {listed(recursion.resolvers)}."
    if recursion.exempt:
        clients = listed([str(network) for network in recursion.exempt])
        yield f"{found} Its clients at private addresses are in dns.exempt: {clients}."
    if recursion.fitted:
        yield (
            f"{found} The limits are fitted to its clients at public addresses. If those are yours, list them"
            " in dns.exempt and tune again, for tighter limits."
        )


def _attack(attack: SuspectedAttack, rules: Rules) -> str:
    worst = attack.suspects[0]
    limit = worst.limit
    clients = list(dict.fromkeys(_client(limit, each.who, rules) for each in attack.suspects))
    prefix = "at" if limit.scope == "target" else "in the name of"
    who = "from many sources" if worst.is_spread else f"{prefix} {listed(clients)}"
    subject = _subject(limit, worst.subject)
    return (
        f"{limit.attack} {who}, for {duration_text(attack.last - attack.first + 1)}"
        f" from {time_text(attack.first)},"
        f" up to {worst.peak:,} {limit.unit} a second{f' for {subject}' if subject else ''}"
    )


def _defence(defence: Defence) -> str:
    name = printable(str(defence.path))
    score, noun = _main_score(defence.trial)
    if not score.seen:
        return (
            f"Against {name}: none of its queries, responses or other packets is for these servers and ports."
        )
    kinds = " and ".join(dict.fromkeys(each.suspects[0].limit.attack for each in defence.attacks))
    text = f"Against {name} ({kinds or 'the whole file'}): stops {_stopped(defence.trial)}."
    if defence.trial.others.seen:
        others = defence.trial.others
        text += f" Of {counted(others.seen, 'other packet')} in it, {others.stopped:,} would be limited."
    if defence.strict and score.stopped < GOOD_SHARE * score.seen:
        better = _main_score(defence.strict)[0]
        if better.stopped > score.stopped:
            text += f" With --strict: {percent(better.stopped, better.seen)} of the {noun}."
    return text


def _scores(trial: Trial) -> list[tuple[Score, str]]:
    dns = (trial.responses, "whole responses") if trial.responses.seen else (trial.queries, "queries")
    return [dns, (trial.syns, "SYNs"), (trial.unsolicited, "unsolicited packets")]


def _main_score(trial: Trial) -> tuple[Score, str]:
    return max(_scores(trial), key=lambda pair: pair[0].seen)


def _stopped(trial: Trial) -> str:
    scores = [(score, noun) for score, noun in _scores(trial) if score.seen]
    return " and ".join(
        f"{percent(each.stopped, each.seen)} of {each.seen:,} {noun}" for each, noun in scores
    )


def about_fit(fit: Fit, rules: Rules) -> list[str]:
    """The peak, the headroom and those nearest to the limit."""
    limit = fit.place.limit
    if not fit.peak:
        return [f"No {limit.unit} were measured, so this is the floor."]
    floor = " (the floor)" if fit.value == limit.floor else ""
    rate = f"{fit.peak:,}" if limit.scope == "service" else f"{fit.peak:,} a second"
    rows = [
        (
            peak.rate,
            _client(limit, peak.who, rules),
            time_text(int(peak.second)),
            _subject(limit, peak.subject),
        )
        for peak in fit.nearest
    ]
    return [
        f"Peak {rate}, headroom {fit.value / fit.peak:.1f}x{floor}. Nearest:",
        *(f"  {line}" for line in columns(("",) * 4, rows)),
    ]


def to_json(tuning: Tuning, text: str) -> dict[str, Any]:
    rules = tuning.rules
    return {
        "rules": text,
        "servers": [str(network) for network in rules.gateway.servers],
        "ports": {
            name: written_ports(table.ports)
            for name, table in (("dns", rules.dns), ("tcp", rules.tcp))
            if table
        },
        "recursive_resolvers": tuning.recursion.resolvers,
        "frames": tuning.capture.frames,
        "too_little_traffic": tuning.thin,
        "limits": [_fit_json(fit, rules) for fit in tuning.fits],
        "left_out": [_attack_json(attack, rules) for attack in tuning.attacks],
        "check": {"lost": tuning.lost, "delayed": tuning.check.delayed, "reasons": tuning.limited},
        "attacks": [
            {"file": str(each.path), "found": [_attack_json(attack, rules) for attack in each.attacks]}
            | _trial_json(each.trial)
            | {"strict": _trial_json(each.strict) if each.strict else None}
            for each in tuning.defences
        ],
        "warnings": [*tuning.capture.warnings, *warnings(tuning)],
    }


def _fit_json(fit: Fit, rules: Rules) -> dict[str, Any]:
    limit, zone, host = fit.place
    return {
        "key": f"{limit.table}.{limit.key}",
        "zone": None if zone is None or not rules.dns else rules.dns.zone[zone].names[0],
        "host": None if host is None else rules.host[host].name,
        "value": fit.value,
        "on": fit.is_on,
        "peak": fit.peak,
        "nearest": [
            {
                "network": _client(limit, peak.who, rules),
                "subject": _subject(limit, peak.subject),
                "peak": peak.rate,
                "at": peak.second,
            }
            for peak in fit.nearest
        ],
    }


def _attack_json(attack: SuspectedAttack, rules: Rules) -> dict[str, Any]:
    worst = attack.suspects[0]
    networks = dict.fromkeys(_client(worst.limit, each.who, rules) for each in attack.suspects)
    return {
        "kind": worst.limit.attack,
        "networks": [] if worst.is_spread else list(networks)[:LISTED_IN_JSON],
        "subject": _subject(worst.limit, worst.subject),
        "first": attack.first,
        "last": attack.last,
        "peak": worst.peak,
    }


def _trial_json(trial: Trial) -> dict[str, Any]:
    scores = {
        "responses": trial.responses,
        "queries": trial.queries,
        "syns": trial.syns,
        "unsolicited": trial.unsolicited,
        "others": trial.others,
    }
    return {name: {"seen": score.seen, "stopped": score.stopped} for name, score in scores.items()}


def _client(limit: Limit, who: Address, rules: Rules) -> str:
    if limit.scope == "everyone":
        return "all clients"
    if limit.scope == "target":
        return (
            address_text(who) if limit is HOST_PACKETS else prefix_text(who, Loads(rules).network_length(who))
        )
    return (
        address_text(who)
        if limit.scope == "service"
        else prefix_text(who, Prefixes(rules, limit.table).length(who))
    )


def _subject(limit: Limit, subject: bytes) -> str:
    if not subject or limit.scope == "target":
        return ""
    return f"port {int.from_bytes(subject)}" if limit.table == "tcp" else printable(name_text(subject), 80)


def _length(tuning: Tuning) -> str:
    return duration_text(_seconds(tuning))


def _seconds(tuning: Tuning) -> float:
    return (tuning.capture.end - tuning.capture.start) / SECOND
