from inline.engine.dns.reasons import REQUEST_RATE
from inline.engine.history import CAPACITY, History
from inline.wire.address import address_of

REAL, HEAVY = address_of("192.0.2.7"), address_of("192.0.2.8")
DROPPED = REQUEST_RATE.dropped


def forge(history, sources, *, repeats=1):
    for key in range(100, 100 + sources):
        for _ in range(repeats):
            history.note(key, (1, key), 128, DROPPED, "", 0, 0, key)


def test_real_client_outlasts_a_flood_that_repeats_itself_and_evictions_are_admitted():
    history = History()
    history.note_proven(1, REAL, 32, DROPPED, "", 1)
    assert history.evicted_until == -1
    forge(history, CAPACITY + 9, repeats=2)
    assert [episode.network for episode in history.about(REAL)] == ["192.0.2.7/32"]
    assert history.evicted_until == 109


def test_forged_sources_are_not_the_most_limited():
    history = History()
    forge(history, 200, repeats=3)
    assert history.heaviest(0) == []
    for _ in range(10):
        history.note(1, HEAVY, 32, DROPPED, "", 0, 0, 5)
    assert [episode.network for episode in history.heaviest(0)] == ["192.0.2.8/32"]
