import pytest

from inline.engine.dns.surge import SURGE
from inline.engine.events import PROVEN_CLIENT, PeerUpdate
from inline.wire.address import address_of
from tests.packets import CLIENT, SERVER, datagram, message, nodata, nxdomain, query, reply, response, segment
from tests.script import ACCEPT, Script, drop, ms, play, reported, sec, slip

RULES = "[dns]\nnxdomain_surge_per_second = 10\n"
STOPPED = slip("dns_nxdomain_surge")
STRANGER = "203.0.113.9"


def surge(at, count=10):
    return [(at, nxdomain(f"n{n}.example.test", client=f"198.18.{n}.1"), ACCEPT) for n in range(count)]


def asks(at, name, verdict, client=STRANGER):
    return at, query(name, client=client), verdict


def test_during_a_surge_a_stranger_reaches_only_names_that_exist():
    play(
        RULES,
        (0, response("www.example.test"), ACCEPT),
        (0, response("a.sub.example.test", authority=["sub.example.test. NS ns.test."]), ACCEPT),
        *surge(0, 9),
        asks(0, "random.example.test", ACCEPT),
        *surge(0, 1),
        asks(0, "random.example.test", STOPPED),
        asks(0, "random.www.example.test", STOPPED),
        asks(0, "WWW.example.test", ACCEPT),
        asks(0, "example.test", ACCEPT),
        asks(0, "anything.sub.example.test", ACCEPT),
        asks(0, "random.other.test", ACCEPT),
    )


@pytest.mark.parametrize(
    ("setting", "verdict"),
    [
        ("surge_action = 'drop'", drop("dns_nxdomain_surge")),
        ("report_only = true", reported("dns_nxdomain_surge")),
    ],
)
def test_the_action_can_be_chosen(setting, verdict):
    play(RULES + setting, *surge(0), asks(0, "random.example.test", verdict))


@pytest.mark.parametrize(
    "denial",
    [{"authority": []}, {"rcode": "NOERROR"}, {"rcode": "NOERROR", "authority": [], "answer": []}],
    ids=["no SOA", "empty answers", "empty answers with no SOA"],
)
def test_it_starts_however_the_server_denies_a_name(denial):
    denials = [(0, nxdomain(f"a.n{n}.example.test", **denial), ACCEPT) for n in range(10)]
    play(
        RULES,
        *denials[:9],
        asks(0, "random.example.test", ACCEPT),
        denials[9],
        asks(0, "random.example.test", STOPPED),
        asks(0, "random.other.test", ACCEPT),
    )


def test_without_an_soa_a_listed_zone_is_the_one_that_surges():
    denials = [(0, nxdomain(f"n{n}.shop.co.test", authority=[]), ACCEPT) for n in range(10)]
    rules = RULES + "zone = [{ names = ['shop.co.test'] }]"
    play(rules, *denials, asks(0, "random.shop.co.test", STOPPED), asks(0, "a.bank.co.test", ACCEPT))


def test_empty_answers_for_names_that_exist_start_nothing():
    names = [f"host{n}.example.test" for n in range(20)]
    lookups = [(0, packet, ACCEPT) for name in names for packet in (response(name), nodata(name))]
    play(RULES, *lookups, *[(0, nodata("_tcp.example.test"), ACCEPT)] * 20, asks(0, "a.example.test", ACCEPT))


def test_with_no_rate_set_a_server_that_keeps_up_starts_nothing():
    play("[dns]\nrequests_per_second = 100", *surge(0, 200), asks(0, "random.example.test", ACCEPT))


def test_stopped_queries_keep_it_on_and_it_ends_when_they_do():
    flood = [asks(ms(100 * count), "random.example.test", STOPPED) for count in range(300)]
    script = play(RULES, *surge(0), *flood, asks(sec(42), "random.example.test", ACCEPT))
    attacks = [each.what for each in script.engine.journal.take_events() if each.what.startswith("attack")]
    assert attacks == ["attack_started", "attack_ended"]


def test_a_resolver_that_follows_the_slip_to_tcp_gets_a_budget():
    connection = {"sport": 40000, "dport": 53}
    play(
        RULES + "[tcp]",
        *surge(0),
        asks(0, "new.example.test", STOPPED),
        (ms(1), segment("S", STRANGER, seq=10, **connection), ACCEPT),
        (ms(2), segment("SA", SERVER, STRANGER, seq=50, ack=11, sport=53, dport=40000), ACCEPT),
        (ms(3), segment("A", STRANGER, seq=11, ack=51, **connection), ACCEPT),
        *[asks(ms(200), "new.example.test", ACCEPT)] * 10,
        asks(ms(200), "new.example.test", STOPPED),
        asks(ms(1200), "new.example.test", ACCEPT),
    )


def test_clients_that_were_answered_before_the_surge_share_one_budget():
    play(
        RULES,
        (0, response(client=CLIENT), ACCEPT),
        (0, response(client="192.0.2.8"), ACCEPT),
        *surge(0),
        (0, response(client=STRANGER), ACCEPT),
        asks(0, "new.example.test", STOPPED),
        *[asks(0, "new.example.test", ACCEPT, client) for client in (CLIENT, "192.0.2.8") * 5],
        asks(0, "new.example.test", STOPPED, CLIENT),
    )


def test_workers_add_up_a_surge_and_share_what_they_know():
    one, other = (Script(RULES, workers=2) for _ in range(2))
    one.play((0, response("www.example.test"), ACCEPT))
    for second in (0, 1):
        for worker in (one, other):
            worker.play(*surge(sec(second), 6)).wait_until(sec(second + 1))
        for news in one.engine.take_peer_updates():
            other.engine.receive(news, sec(second + 1))
    other.engine.receive(PeerUpdate(PROVEN_CLIENT, address_of(CLIENT)), sec(2))
    other.play(
        asks(sec(2), "random.example.test", STOPPED),
        asks(sec(2), "www.example.test", ACCEPT),
        asks(sec(2), "random.example.test", ACCEPT, CLIENT),
    )


def test_the_next_worker_knows_the_surge_the_real_names_and_the_real_clients():
    first = play(RULES, (0, response("www.example.test", client="192.0.2.8"), ACCEPT), *surge(0))
    first.engine.receive(PeerUpdate(PROVEN_CLIENT, address_of(CLIENT)), 0)
    second = Script(RULES)
    for saved in first.engine.journal.take_saved():
        second.engine.guards["dns"].restore(saved, 0)
    second.play(
        asks(0, "random.example.test", STOPPED),
        asks(0, "www.example.test", ACCEPT),
        asks(0, "random.example.test", ACCEPT, CLIENT),
        asks(0, "random.example.test", ACCEPT, "192.0.2.8"),
        asks(sec(12), "random.example.test", ACCEPT),
    )
    assert [each.seconds for each in second.engine.journal.take_saved() if each.topic == SURGE][-1] == 0


def test_what_is_known_is_saved_once_an_hour():
    script, saves = Script(RULES), []
    for at in (0, 10, 3599, 3600):
        script.judge(sec(at), response())
        saves.append(len(script.engine.journal.take_saved()))
    assert saves == [2, 0, 0, 2]  # the name and the client


def test_only_answers_that_a_protected_host_asked_for_get_in():
    def answer(source="203.0.113.53", port=40000, id=7):
        return datagram(source, SERVER, reply(id=id).to_wire(), 53, port)

    play(
        "[dns]\ndrop_unsolicited = true",
        (0, answer(), drop("dns_unsolicited")),
        (0, datagram(SERVER, "203.0.113.53", message(id=7).to_wire(), 40000, 53), ACCEPT),
        (ms(1), answer(id=8), drop("dns_unsolicited")),
        (ms(1), answer(port=40001), drop("dns_unsolicited")),
        (ms(1), answer("203.0.113.54"), drop("dns_unsolicited")),
        (ms(1), answer(), ACCEPT),
        (ms(1), response(), ACCEPT),
        (sec(31), answer(), drop("dns_unsolicited")),
    )
