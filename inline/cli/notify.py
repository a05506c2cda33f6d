"""`inline notify`."""

import asyncio
import time
from typing import Annotated

import typer

from inline.attacks.delivery import deliver, new_event
from inline.attacks.record import Attack, Json, Timeline, Vector
from inline.cli._common import JsonOption, RulesOption, print_json, required_rules
from inline.errors import BadInputError, InlineError
from inline.rules.attacks import NotifyEvent, NotifyRules

# Reserved for documentation, so a script that ignores `test` still announces nobody's address.
SAMPLE_TARGET = "192.0.2.1"

app = typer.Typer(help="Try the notify tables of the rules.", no_args_is_help=True)


@app.command()
def test(
    event: Annotated[NotifyEvent, typer.Option(help="The kind of event.")] = NotifyEvent.ATTACK_STARTED,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send a sample event to every receiver, once, whatever its limits. It needs no daemon."""
    receivers = required_rules(rules).notify
    if not receivers:
        raise BadInputError("the rules have no [[notify]] table, so there is nobody to tell")
    sample, results = _sample(event), []
    for number, receiver in enumerate(receivers, start=1):
        error = _try(receiver, sample)
        results.append({"number": number, "method": receiver.method, "sent": not error, "error": error})
        if not as_json:
            print(f"notify[{number}], by {receiver.method}: {f'NOT SENT: {error}' if error else 'sent'}")
    if as_json:
        print_json(results)
    if not all(each["sent"] for each in results):
        raise typer.Exit(1)


def _try(receiver: NotifyRules, event: Json) -> str | None:
    try:
        asyncio.run(deliver(receiver, event, stderr=None))
    except InlineError as error:
        return str(error)
    return None


def _sample(event: NotifyEvent) -> Json:
    now = round(time.time())
    if event is NotifyEvent.FAULT:
        fault = {"kind": "test", "subject": "", "detail": "This is a test; nothing is wrong.", "since": now}
        return new_event(event.value, test=True, fault=fault)
    attack = Attack("test", SAMPLE_TARGET, started=now - 2, last_seen=now, detected=now - 1)
    attack.vectors = [
        Vector("ntp_reflection", SAMPLE_TARGET, "udp", "NTP reflection", now - 2, now, packets=100_000)
    ]
    attack.timeline = Timeline(
        1, {now - 2: [50_000, 23_400_000, 0, 0], now - 1: [50_000, 23_400_000, 50_000, 0]}
    )
    attack.peak_packets_per_second, attack.peak_bits_per_second = 50_000, 187_200_000
    attack.stopped_by = {"flood_filter": 50_000}
    match = {"to": SAMPLE_TARGET, "protocol": "udp", "source_ports": [123]}
    attack.filters = [
        match | {"limit": 0, "origin": "automatic", "reason": "NTP reflection", "in_force": True}
    ]
    if event is NotifyEvent.ATTACK_ENDED:
        attack.end()
    return new_event(event.value, test=True, attack=attack.to_json(), report_only=False)
