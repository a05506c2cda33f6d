"""Floods that a UDP service answers, under the shipped rules. `-s` shows the figures."""

import pytest

from inline.lab import plan
from netns.answering import GAME, VICTIMS, reflect, requests, serve_through, start_service
from netns.harm.scenarios.services import behind_dnat
from netns.victim import SHIPPED

long = pytest.mark.long
SENDERS = {
    "forged": {},
    "1 socket": {"hosts": 1, "port": 4444},
    "10 hosts": {"hosts": 10},
    "250 sockets": {"hosts": 250, "port": 4444},
}
FORGERIES = {
    "a socket": {"hosts": 1, "port": 4444},
    "an address": {"hosts": 1},
    "a prefix": {},
    "a port of a prefix": {"port": 4444},
}


def named(inline):
    return [(each["vector"], each["target"]) for each in inline.json("attacks")]


def address_of(lab, route):
    return behind_dnat(lab, GAME) if route == "dnat" else plan.SERVER.of(6 if route == "ipv6" else 4)


@pytest.mark.parametrize(
    ("senders", "capacity", "rate", "route"),
    [
        ("forged", 300, 1500, "dnat"),
        pytest.param("10 hosts", 300, 1500, "ipv6", marks=long),
        pytest.param("1 socket", 2000, 30_000, "routed", marks=long),
        *(pytest.param(each, 2000, 8000, "routed", marks=long) for each in SENDERS),
    ],
)
def test_a_service_that_falls_behind_is_rationed(lab, run_inline, senders, capacity, rate, route):
    """On a busy machine the first reading may be disturbed, so the small drill allows more."""
    to, is_small = address_of(lab, route), capacity < 2000
    start_service(lab.server, capacity=capacity)
    inline = run_inline(SHIPPED)
    flood = requests(min(12 * rate, 100_000), to, **SENDERS[senders])
    served = serve_through(lab, to, flood, rate, 2 if is_small else 6)
    print(f"\n{senders}, {rate} at {capacity}: {served}")
    known, newcomers = served.shares()
    assert known >= (0.8 if is_small else 0.99)
    assert newcomers >= (0.8 if is_small else 0.95)
    host = f"[{plan.SERVER.v6}]" if route == "ipv6" else plan.SERVER.v4
    assert named(inline) == [("UDP request flood", f"{host}:{GAME}")]


@pytest.mark.parametrize(
    ("forged", "rate", "route"),
    [
        ("a socket", 1500, "dnat"),
        pytest.param("an address", 1500, "ipv6", marks=long),
        *(pytest.param(each, 15_000, "routed", marks=long) for each in FORGERIES),
    ],
)
def test_a_service_does_not_amplify(lab, run_inline, forged, rate, route):
    to, victims = address_of(lab, route), VICTIMS.of(6 if route == "ipv6" else 4)
    start_service(lab.server, gain=30)
    inline = run_inline(SHIPPED)
    flood = requests(8 * rate, to, sources=victims, **FORGERIES[forged])
    gain, (served, tried) = reflect(lab, to, flood, rate, 1.5 if rate < 2000 else 4)
    print(f"\n{forged}, {rate} a second: {gain:.2f} bytes for each; {served} of {tried} neighbours served")
    assert gain <= 1
    assert served == tried > 0
    assert named(inline) == [("UDP amplification", victims)]
