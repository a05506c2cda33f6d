"""Steady senders pass until they do harm, and then the newest are limited first."""

from random import Random

import pytest

from tests.engine.floods.victim import RULES, Victim, answer, flow, steady, stream
from tests.packets import SERVER

VIDEO, WEB, BOTS = 5004, 8443, 9999
CAPACITY = RULES + "capacity_megabits = 20\n"


class Busy:
    """A host that takes so many packets a second, loses the rest at random, and answers its clients."""

    def __init__(self, capacity):
        self.capacity = capacity
        self._random = Random(1)
        self._recent = []

    def __call__(self, at, name, packet):
        self._recent = [*(each for each in self._recent if each > at - 0.05), at]
        is_taken = self._random.random() < 0.05 * self.capacity / len(self._recent)
        return is_taken and name == "clients" and answer(packet)


def clients(until):
    return stream("clients", steady(20, WEB, first="192.0.2.1"), 100, 0, until)


@pytest.mark.parametrize("port", [BOTS, VIDEO], ids=["at another port", "at the feed's port"])
@pytest.mark.parametrize("senders", [1, 250])
def test_near_the_capacity_the_newest_senders_are_limited_and_an_older_feed_is_not(senders, port):
    victim = Victim(CAPACITY).send(
        stream("video", flow("192.0.2.7", VIDEO, 1000), 1200, 0, 7),
        stream("bots", steady(senders, port, 1000), 3000, 3, 7),
    )
    assert victim.attacks() == [(SERVER, "UDP flood")]
    assert "floods.capacity_megabits" in victim.reports[-1].detail
    assert victim.passed("video") == 1
    megabits = (1200 + 3000 * victim.passed("bots", since=4.5)) * 1028 * 8e-6
    assert 14 < megabits < 20
    assert victim.services()[SERVER, VIDEO]["state"] == ("limited" if port == VIDEO else "passing")


def test_a_limit_for_the_links_ends_when_there_is_room_again():
    victim = Victim(CAPACITY).send(
        stream("old", flow("192.0.2.7", VIDEO, 1000), 1200, 0, 4),
        stream("new", flow("192.0.2.8", BOTS, 1000), 1500, 1.5, 6),
    )
    assert victim.passed("new", 3.3, 4) < 0.8
    assert victim.passed("new", since=5) == 1


def test_a_known_sender_that_surges_is_new_again():
    victim = Victim(CAPACITY).send(
        stream("asleep", steady(10, BOTS, 1000), 20, 0, 4),
        stream("video", flow("192.0.2.7", VIDEO, 1000), 1200, 2, 7),
        stream("bots", steady(10, BOTS, 1000), 3000, 4, 7),
    )
    assert victim.passed("video") == 1
    assert victim.passed("bots", since=5.5) < 0.45


def test_what_was_there_at_the_start_is_never_limited():
    victim = Victim(CAPACITY, is_new=True).send(stream("video", flow("192.0.2.7", VIDEO, 1000), 2400, 0, 3))
    assert (victim.attacks(), victim.passed("video")) == ([], 1)


def test_a_flood_that_starves_another_service_is_limited_for_as_long_as_it_is_offered():
    victim = Victim(host=Busy(600)).send(
        clients(11),
        stream("feed", flow("192.0.2.99", BOTS), 50, 0, 11),
        stream("bots", steady(50, BOTS), 1500, 3, 11),
    )
    assert f"it starves {SERVER} udp port {WEB}" in victim.reports[-1].detail
    assert victim.served("clients", since=6) > 0.98
    assert victim.passed("feed") == 1


@pytest.mark.parametrize("seconds", [1, 2, 9])
def test_a_service_that_hangs_as_a_feed_begins_is_no_reason_to_limit_that(seconds):
    victim = Victim(
        host=lambda at, name, packet: name == "clients" and not 3.5 < at < 3.5 + seconds and answer(packet)
    )
    victim.send(clients(8), stream("video", flow("192.0.2.99", VIDEO), 1600, 3, 8))
    assert (victim.attacks(), victim.passed("video")) == ([], 1)


def test_a_limit_that_cures_nothing_is_lifted():
    random = Random(1)
    victim = Victim(
        host=lambda at, name, packet: (
            name == "clients" and (at < 3 or random.random() < 0.4) and answer(packet)
        )
    )
    victim.send(clients(10), stream("video", flow("192.0.2.99", VIDEO), 1600, 3, 10))
    assert victim.passed("video", 5.5, 6.5) < 0.5
    assert victim.passed("video", since=8) == 1
