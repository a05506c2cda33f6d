import pytest

from tests.packets import CLIENT, SERVER, SERVER6, query, response
from tests.script import ACCEPT, drop, play, sec

ONE = "[dns]\nresponses_per_second = 1\nslip = 0\n"
LIMITED = drop("dns_response_rate")
COOKIE, OTHER = bytes(range(24)), bytes(range(8)) + bytes(16)
NEIGHBOUR = "192.0.2.66"
# RFC 9018, appendices A.1 and A.4: secret, client, time, cookie.
VECTORS = [
    (
        "e5e973e5a6b2a43f48e7dc849e37bfcf",
        "198.51.100.100",
        1559731985,
        "2464c4abcf10c957010000005cf79f111f8130c3eee29480",
    ),
    (
        "dd3bdf9344b678b185a6f5cb60fca715",
        "2001:db8:220:1:59de:d0f4:8769:82b8",
        1559741817,
        "22681ab97d52c298010000005cf7c57926556bd0934c72f8",
    ),
]


def exchange(at, cookie, verdict, client=CLIENT, **more):
    return (
        (at, query(client=client, cookie=cookie), ACCEPT),
        (at, response(client=client, cookie=cookie, **more), verdict),
    )


def test_a_cookie_that_was_seen_going_to_an_address_exempts_that_address_alone():
    script = play(
        ONE,
        (0, response(cookie=COOKIE), ACCEPT),
        # Anyone can make the server send a cookie, so one in a response proves nothing.
        (0, response(cookie=COOKIE), LIMITED),
        *exchange(0, COOKIE, ACCEPT),
        # The query vouched for one response only.
        (0, response(cookie=COOKIE), LIMITED),
        *exchange(0, OTHER, LIMITED),
        *exchange(0, COOKIE, LIMITED, NEIGHBOUR),
    )
    assert script.metric("inline_dns_cookie_exemptions_total") == 1


def test_a_seen_cookie_lasts_an_hour():
    play(
        ONE,
        (0, response(cookie=COOKIE), ACCEPT),
        (sec(3601), response(), ACCEPT),
        *exchange(sec(3601), COOKIE, LIMITED),
    )


def test_a_server_that_echoes_a_forged_cookie_does_not_make_it_valid():
    play(ONE, *exchange(0, OTHER, ACCEPT), *exchange(0, OTHER, LIMITED))


def test_the_operator_is_told_once_that_such_a_server_needs_its_secret_listed():
    script = play(ONE, *exchange(0, OTHER, ACCEPT), *exchange(sec(5), OTHER, ACCEPT))
    [notice] = script.engine.journal.take_events()
    assert (notice.target, "dns.cookie_secrets" in notice.detail) == (SERVER, True)
    assert play(ONE, (0, response(cookie=COOKIE), ACCEPT)).engine.journal.take_events() == []


def test_a_valid_cookie_passes_the_request_limit_but_not_the_error_limit():
    play(
        ONE + "requests_per_second = 1",
        (0, response(cookie=COOKIE), ACCEPT),
        (0, query(), ACCEPT),
        (0, query(), drop("dns_request_rate")),
        *exchange(0, COOKIE, ACCEPT, rcode="REFUSED"),
        *exchange(0, COOKIE, drop("dns_error_rate"), rcode="REFUSED"),
    )


def test_the_exemption_can_be_switched_off():
    play(ONE + "exempt_cookies = false", (0, response(cookie=COOKIE), ACCEPT), *exchange(0, COOKIE, LIMITED))


@pytest.mark.parametrize(("secret", "client", "made", "cookie"), VECTORS, ids=["IPv4", "IPv6"])
@pytest.mark.parametrize(
    ("age", "verdict"), [(-301, LIMITED), (-300, ACCEPT), (3600, ACCEPT), (3601, LIMITED)]
)
def test_a_cookie_is_checked_with_the_secret_and_the_time(secret, client, made, cookie, age, verdict):
    now, cookie = sec(made + age), bytes.fromhex(cookie)
    play(
        f"gateway.servers = {[SERVER, SERVER6]}\n{ONE}cookie_secrets = ['{'00' * 16}', '{secret}']",
        (now, response(client=client), ACCEPT),
        *exchange(now, cookie, verdict, client),
        *exchange(now, cookie[:-1] + b"?", LIMITED, client),
        *exchange(now, cookie, LIMITED, client[:-1] + "1"),
    )
