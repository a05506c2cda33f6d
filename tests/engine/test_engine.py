from inline.engine.history import CAPACITY
from inline.lab.stamp import udp
from inline.wire.address import address_of
from tests.packets import CLIENT, CLIENT6, SERVER, query, response, segment
from tests.script import ACCEPT, Script, drop, ms, play, reported, rules_of, sec

LISTS = '[decisions]\nblock = ["192.0.2.0/24", "2001:db8:1::/48"]\nallow = ["192.0.2.8"]\n'
ONE_A_SECOND = "[dns]\nresponses_per_second = 1\nslip = 0\n"


def test_allow_comes_before_block():
    play(
        LISTS,
        (0, query(client=CLIENT), drop("blocked")),
        (0, segment("S", CLIENT6), drop("blocked")),
        (0, query(client="192.0.2.8"), ACCEPT),
        (0, query(client="192.0.3.7"), ACCEPT),
    )


def test_a_block_of_everything_spares_the_servers_replies():
    play("[decisions]\nblock = ['0.0.0.0/0']", (0, query(), drop("blocked")), (0, response(), ACCEPT))


def test_report_only_counts_a_block_and_a_table_can_override_it():
    play(f"report_only = true\n{LISTS}", (0, query(), reported("blocked")))
    play(f"report_only = true\n{LISTS}report_only = false", (0, query(), drop("blocked")))


def test_a_live_engine_leaves_blocks_to_the_kernel():
    Script(LISTS, live=True).play((0, query(), ACCEPT))


def test_new_rules_keep_the_accounts():
    script = Script(ONE_A_SECOND).play((0, response(), ACCEPT))
    script.engine.apply(rules_of(ONE_A_SECOND + "window = 5"))
    script.play((ms(1), response(), drop("dns_response_rate")))
    script.engine.apply(rules_of(""))
    script.play((ms(2), response(), ACCEPT))


def test_a_fault_lets_the_packet_pass_and_is_reported_once_a_minute():
    engine = Script(ONE_A_SECOND).engine
    beyond_the_buffer = [engine.judge(b"\x45", 0, 100, 0) for _ in range(3)]
    assert [repr(outcome) for outcome in beyond_the_buffer] == [reported("internal_error")] * 3
    [event] = engine.journal.take_events()
    assert event.kind == "internal_error"
    assert "Traceback" in event.detail
    assert event.detail.endswith("The packet: 45")
    engine.judge(b"\x45", 0, 100, sec(61))
    assert [event.kind for event in engine.journal.take_events()] == ["internal_error"]


def test_a_verdict_is_explained_with_its_arithmetic():
    script, packet = Script(ONE_A_SECOND).play((0, response(), ACCEPT)), response()
    verdict, steps = script.explain(ms(1), packet)
    assert verdict == drop("dns_response_rate")
    assert "192.0.2.0/24 and www.example.test" in steps[0]
    assert "0 - 1 = -1, over the limit" in steps[0]


def test_history_keeps_a_real_episode_through_a_flood_of_forged_sources():
    script, wire = Script(ONE_A_SECOND + "[decisions]\nblock = ['240.0.0.0/4']"), query()[28:]
    for _ in range(30):
        script.judge(sec(1), response())
    for count in range(2 * CAPACITY):
        script.judge(sec(2), udp(((240 << 24 | count).to_bytes(4), 1), (SERVER, 53), wire))
    [episode] = script.engine.journal.history.about(address_of("192.0.2.200"))
    assert (episode.network, episode.rule, episode.subject) == (
        "192.0.2.0/24",
        "dns.responses_per_second",
        "www.example.test",
    )
    assert (episode.packets, episode.peak_rate, episode.limit, episode.enforced) == (29, 30, 1, True)
    assert script.engine.journal.history.heaviest(0, 1) == [episode]
