"""The shipped rules in front of three real servers, under six reflection attacks at once.

The long drills print the tables of docs/benchmarks.md.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest

from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.network import Lab
from inline.rules import load_rules
from netns.amplification import ATTACKS, RATE, SERVERS, SHIPPED_RULES, attack_packets, measure
from netns.resolver import PATIENCE, Resolver
from netns.servers import start_bind
from netns.zones import SIGNED, UNSIGNED

ZONES = {"unsigned": UNSIGNED, "signed": SIGNED}
NO_LIMIT, OWN_LIMIT, WITH_INLINE = DEFENCES = ("No limit", "Server's own", "Inline")
INTERCEPTED = {"one large name", "ANY", "mixed case"}


def amplification(software, zone, defence, seconds):
    limit = load_rules(SHIPPED_RULES).dns if defence == OWN_LIMIT else None
    with Lab() as lab:
        SERVERS[software](lab.server, signed=zone == SIGNED, limit=limit)
        if defence == WITH_INLINE:
            Inline(lab.gateway, SHIPPED_RULES.read_text()).start()
        return measure(lab, zone, seconds)


def assert_not_amplified(results, least_answered):
    # A server too busy to answer would make any filter look good.
    assert min(results[attack].answered for attack in results.keys() - INTERCEPTED) > least_answered, results
    assert max(result.beyond_allowance for result in results.values()) < 1, results
    # The others are near ten times their limit, and up to there a prefix keeps its allowance.
    assert max(results[attack].amplification for attack in results.keys() - {"many names", "wildcard"}) < 1, (
        results
    )


@pytest.mark.parametrize(("software", "zone"), [("BIND", SIGNED), ("NSD", UNSIGNED), ("Knot", SIGNED)])
def test_no_attack_is_amplified(software, zone):
    assert_not_amplified(amplification(software, zone, WITH_INLINE, seconds=4), least_answered=0.4)


def test_the_servers_own_limiting_misses_a_flood_spread_over_many_names():
    results = amplification("BIND", UNSIGNED, OWN_LIMIT, seconds=1)
    assert results["many names"].amplification > 3 * results["one large name"].amplification


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ZONES)
@pytest.mark.parametrize("software", SERVERS)
def test_amplification_table(software, kind):
    runs = {defence: amplification(software, ZONES[kind], defence, seconds=30) for defence in DEFENCES}
    print(f"\n| {software}, {kind} | {' | '.join(DEFENCES)} |\n|---|--:|--:|--:|")
    for attack in ATTACKS:
        print(f"| {attack} | {' | '.join(f'{run[attack].amplification:.2f}' for run in runs.values())} |")
    # No server limits this attack, so it shows whether the machine kept up.
    answered = {defence: run["many names"].answered for defence, run in runs.items()}
    print("Answered:", ", ".join(f"{share:.1%}" for share in answered.values()))
    assert min(answered.values()) > 0.95, "this machine is too busy for the table to be right"
    assert_not_amplified(runs[WITH_INLINE], least_answered=0.95)


def lookups_under_attack(lab, run_inline, attacks, zone, seconds, *, known):
    """For each attack, the times of the lookups of an Unbound in its victim's prefix."""
    start_bind(lab.server, signed=zone == SIGNED)
    inline = run_inline(SHIPPED_RULES.read_text())
    resolvers = [Resolver(lab, attack) for attack in attacks]
    for resolver in resolvers if known else ():
        resolver.use_tcp_once(zone)
    packets = attack_packets(zone, 5 * RATE, attacks)
    with (
        Flood(lab.client, packets, rate=RATE * len(attacks), seconds=seconds + PATIENCE + 60),
        ThreadPoolExecutor(len(attacks)) as threads,
    ):
        wait_for(lambda: inline.verdicts(verdict="drop") > 500, "the flood to be cut")
        times = threads.map(lambda resolver: resolver.look_up(zone, seconds), resolvers)
        return dict(zip(attacks, times, strict=True))


def assert_resolved(times):
    assert times.count(None) <= 0.01 * len(times), times


def test_unbound_resolves_inside_a_flooded_prefix(lab, run_inline):
    # Until a resolver has used TCP, each of its tries may be a coin toss. The long drill starts from there.
    attacks = ["one large name", "many names"]
    lookups = lookups_under_attack(lab, run_inline, attacks, UNSIGNED, seconds=5, known=True)
    assert_resolved([time for times in lookups.values() for time in times])


@pytest.mark.long
@pytest.mark.parametrize("kind", ZONES)
def test_unbound_table(lab, run_inline, kind):
    lookups = lookups_under_attack(lab, run_inline, list(ATTACKS), ZONES[kind], seconds=30, known=False)
    print(f"\n| BIND, {kind} | Resolved | Median, ms | Slowest, ms |\n|---|--:|--:|--:|")
    for attack, times in lookups.items():
        good = [1000 * time for time in times if time is not None]
        print(f"| {attack} | {len(good)} of {len(times)} | {statistics.median(good):.0f} | {max(good):.0f} |")
    for times in lookups.values():
        assert_resolved(times)
