from inline.engine.leases import NEW_PER_SECOND, Action, Count, Lease, Leases
from tests.packets import SERVER
from tests.script import ms, sec, service

STRAYS = Lease(Action.DROP_STRAYS, service(SERVER), 6)


def offering(*actions):
    leases = Leases()
    leases.offer(frozenset(actions))
    return leases


def test_a_lease_is_sent_at_once_and_again_whenever_a_third_of_it_has_passed():
    leases, sent = offering(Action.DROP_STRAYS), []
    for now in range(0, sec(7), ms(100)):
        assert leases.ask(STRAYS, now) >= now + sec(4)
        sent += [now for _ in leases.take_unsent()]
    assert sent == [0, sec(2), sec(4), sec(6)]


def test_other_terms_are_sent_at_once():
    leases = offering(Action.DROP_STRAYS)
    for lease in (STRAYS, STRAYS, STRAYS._replace(limit=9)):
        leases.ask(lease, 0)
    assert leases.take_unsent() == [STRAYS, STRAYS._replace(limit=9)]


def test_it_lapses_and_is_forgotten_unless_it_is_asked_for():
    leases = offering(Action.DROP_STRAYS)
    leases.ask(STRAYS, 0)
    assert [leases.holds(*STRAYS[:2], sec(at)) for at in (5.9, 6)] == [True, False]
    leases.tick(sec(8))
    assert leases.count(Action.DROP_STRAYS) == 0


def test_an_action_that_is_not_offered_is_not_sent_and_one_that_no_longer_is_ends():
    leases = offering(Action.DROP_STRAYS)
    leases.ask(STRAYS._replace(action=Action.PROXY_SYNS), 0)
    leases.ask(STRAYS, 0)
    leases.offer(frozenset())
    assert leases.take_unsent() == [STRAYS, STRAYS._replace(seconds=0)]


def test_a_count_covers_the_time_since_the_last_and_brings_back_the_subject():
    leases, count = offering(Action.DROP_STRAYS), Count(STRAYS, 1, 40)
    assert leases.charge(count, sec(1)) == (count._replace(since=ms(500), read_at=sec(1)), None)
    leases.ask(STRAYS, sec(1), "subject")
    late = count._replace(read_at=ms(1400))
    assert leases.charge(late, ms(1700)) == (late._replace(since=sec(1)), "subject")
    assert leases.charge(count, ms(1900)) == (count._replace(since=ms(1400), read_at=ms(1900)), "subject")


def test_their_number_and_their_pace_are_capped():
    leases = offering(Action.DROP_STRAYS, Action.PROXY_SYNS)
    for port in range(1000):
        leases.ask(Lease(Action.DROP_STRAYS, service(SERVER, port), 6), 0)
        leases.ask(Lease(Action.PROXY_SYNS, service(SERVER, port), 6), 0, most=10)
    assert (leases.count(Action.DROP_STRAYS), leases.count(Action.PROXY_SYNS)) == (NEW_PER_SECOND, 10)
