"""The daemon's answer to `why`: the records, with what only the workers and the tables in force know."""

import asyncio
import logging
import time

from inline.attacks.record import Json
from inline.attacks.why import USUAL_SECONDS, Subject, recorded
from inline.daemon.dataplane import Dataplane
from inline.daemon.drops import episode_json, wall_time
from inline.daemon.pool import ANSWER_SECONDS
from inline.daemon.worker_messages import GetEpisodes
from inline.decisions.service import DecisionService
from inline.engine.events import Episode, Event
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.rules import Rules

MAX_NETWORKS = 64  # of a host, to look for decisions on

log = logging.getLogger(__name__)


async def why(
    address: str, since: float | None, rules: Rules, dataplane: Dataplane, decisions: DecisionService
) -> Json:
    subject = Subject.parse(str(address), rules)
    since = time.time() - USUAL_SECONDS if since is None else since
    slots, first = dataplane.pool.slots, subject.networks[0].network_address
    answers = await dataplane.pool.ask_all(GetEpisodes(first), 2 * ANSWER_SECONDS)
    episodes = [episode_json(Episode(*row)) for rows, _, _ in answers.values() for row in rows]
    evicted_until = max((until for _, _, until in answers.values()), default=-1)
    starts = [started for slot, (_, started, _) in answers.items() if slot.kind != SAMPLING_GUARD]
    attacks, (hours, oldest) = await dataplane.attacks.since(since), await dataplane.drops.read(since)
    facts = subject, rules, since, attacks, hours, [] if subject.is_host else episodes
    networks = [str(each) for each in subject.networks[:MAX_NETWORKS]]
    return await asyncio.to_thread(recorded, *facts) | {
        "is_running": True,
        "kept_since": oldest,
        "decisions": [
            *(decision for each in networks for decision in decisions.static_about(each)),
            *(decision.to_json() for each in networks for decision in decisions.about(each)),
        ],
        "silent_workers": [slot.name for slot in slots if slot not in answers],
        "remembered_since": wall_time(max(starts)) if starts else since,
        "evicted_until": wall_time(evicted_until) if evicted_until >= 0 else None,
        "defences": [
            event_json(each) for each in dataplane.events.defences.on() if subject.touches(each.target)
        ],
        "filters": [_shown(each, subject) for each in dataplane.leases.filters() if _is_about(each, subject)],
    }


def event_json(event: Event) -> Json:
    return {"kind": event.kind, "target": event.target, "detail": event.detail, "since": wall_time(event.at)}


def _shown(filter: Json, subject: Subject) -> Json:
    """What it has dropped is told only if all of that was the subject's."""
    is_own = any(subject.holds(filter[end]) for end in ("to", "from") if end in filter)
    return filter if is_own else filter | {"packets": None, "bytes": None}


def _is_about(filter: Json, subject: Subject) -> bool:
    """One that names only another server is that customer's affair."""
    ends = [filter[end] for end in ("to", "from") if end in filter]
    return not ends or any(map(subject.touches, ends))
