"""The real web process, under the supervisor's service."""

import os
import pwd
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from inline.decisions.model import Decision
from inline.errors import InlineError
from inline.lab.host import wait_for
from inline.rules import Rules
from inline.web.gate.passwords import hash_password
from tests.web.offline import AWAY, HOME, MARKUP, solution_to
from tests.web.stack import Stack, exchange, fetch

BLOCK_ME = 'rule = [{ name = "instant", regex = "blockme", decision = "block" }]'
ASK = b"GET /auth_request HTTP/1.1\r\nX-Client-IP: %s\r\nX-Requested-Host: a\r\nX-Requested-Path: /\r\n%s\r\n"
CLOSE = b"Connection: close\r\n"


def line(ip=HOME, host="example.test", path="/blockme", agent="curl/8"):
    """Dated long ago: a backlog is judged all the same."""
    return f"1000.000 {ip} GET {host} GET {path} HTTP/1.1 {agent} | 200\n".encode()


def decision(address, kind="block", origin="manual", **scope):
    return Decision.make(address, kind, now=time.time(), seconds=600, origin=origin, **scope)


@pytest.fixture(scope="module")
def shared():
    with Stack() as stack:
        yield stack.start(f"""
            ADMIN
            config_version = "v7"
            user_agents.deny = ["BadBot"]
            trusted_proxies = ["127.0.0.1"]
            {BLOCK_ME}
            site = [{{ names = ["quiet.test"], disable_logging = true }}]
            [decisions]
            deny = ["192.0.2.66"]
            site = [{{ names = ["a.test"], allow = ["192.0.2.7"] }}]
        """)


def test_the_process_has_no_privileges(shared):
    lines = Path(f"/proc/{shared.web.status()['pid']}/status").read_text().splitlines()
    status = {name: value.split() for name, _, value in (each.partition(":") for each in lines)}
    assert set(status["Uid"]) == {str(os.geteuid() or pwd.getpwnam("nobody").pw_uid)}
    assert (int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == (0, ["1"])


def test_headers_are_trusted_only_from_the_proxy(shared):
    for port, target in ((shared.gate, "/auth_request"), (shared.admin, "/info")):
        refused = fetch(port, target, source="127.0.0.2", X_Client_IP=HOME)
        assert (refused.status, refused.text) == (403, "this address is not in http.trusted_proxies\n")


def test_one_connection_carries_many_requests_however_they_are_split(shared):
    requests = ASK % (b"192.0.2.66", b"") + ASK % (b"192.0.2.67", b"") + ASK % (b"192.0.2.66", CLOSE)
    with socket.create_connection(("127.0.0.1", shared.gate), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in requests:
            connection.send(bytes([byte]))
        trickled = connection.makefile("rb").read()
    for answers in (trickled, exchange(shared.gate, requests)):
        assert [answer[:3] for answer in answers.split(b"HTTP/1.1 ")[1:]] == [b"403", b"200", b"403"]


@pytest.mark.parametrize("framing", [b"Content-Length: 200\r\n", b"Transfer-Encoding: chunked\r\n"])
def test_a_visitors_body_is_neither_awaited_nor_read_as_a_request(shared, framing):
    for body in (b"", ASK % (b"192.0.2.67", b"")):
        answers = exchange(shared.gate, ASK % (b"192.0.2.66", framing) + body)
        assert (answers[:12], answers.count(b"HTTP/1.1")) == (b"HTTP/1.1 403", 1)


@pytest.mark.parametrize(
    ("junk", "status"), [(b"\x16\x03\x01\r\n\r\n", b"400"), (b"a" * 300_000, b"431")], ids=len
)
def test_what_is_not_a_request_is_refused(shared, junk, status):
    assert exchange(shared.gate, junk)[9:12] == status


def test_a_log_line_becomes_a_decision_and_one_line_of_the_ban_log(shared):
    agent = MARKUP + r" \x22 | 1"
    shared.write_log(b"\xff junk\n", line("2001:db8:5::1", path="/a b/blockme", agent=agent) * 500)
    shared.wait_for_status(403, "2001:db8:5::2")
    (made,) = shared.decisions.about("2001:db8:5::1")
    assert (made.subject, made.type, made.origin, made.reason) == (
        "2001:db8:5::/64",
        "block",
        "log",
        "instant",
    )
    assert made.expires - made.created in (300, 301)
    (entry,) = wait_for(lambda: [each for each in shared.bans() if ":5:" in each["client_ip"]], "the ban log")
    assert time.strptime(entry.pop("timestring"), "%Y-%m-%dT%H:%M:%S")
    assert entry == {
        "path": "/a b/blockme",
        "trigger": "instant",
        "client_ua": agent,
        "client_ip": "2001:db8:5::1",
        "rule_type": "regex",
        "client_request_method": "GET",
        "http_request_scheme": "https",
        "client_request_host": "example.test",
        "action": "IptablesBlock",
        "number_of_fails": 1,
        "disable_logging": 0,
    }
    wait_for(lambda: shared.metric("inline_web_log_lines_total", "junk") == 1, "the junk to be counted")


def test_a_site_with_logging_disabled_goes_to_the_other_file(shared):
    shared.write_log(line("198.18.9.9", "quiet.test"))
    (entry,) = wait_for(lambda: shared.bans(Path(f"{shared.ban_log}.tmp")), "the other ban log")
    assert (entry["client_ip"], entry["disable_logging"]) == ("198.18.9.9", 1)
    assert "198.18.9.9" not in str(shared.bans())


def test_the_admin_routes_list_and_lift_a_ban(shared):
    def admin(target, **details):
        return fetch(shared.admin, target, **details)

    shared.write_log(line("198.18.1.1", "listed.test"))
    shared.wait_for_status(403, "198.18.1.1")
    assert admin("/info").json() == {"config_version": "v7"}
    assert admin("/is_banned?ip=198.18.1.1").json()["expiringDecision"]["Decision"] == 4
    for entries in (
        admin("/ipset/list").json()["entries"],
        admin("/is_banned?ip=::1").json()["banned"]["Entries"],
    ):
        assert any(each.startswith("198.18.1.1 timeout ") for each in entries)
    (entry,) = admin("/banned?domain=listed.test").json()["entries"]
    assert (entry["ip"], entry["decision"], entry["from_baskerville"]) == (
        "198.18.1.1",
        "IptablesBlock",
        False,
    )
    assert admin("/banned?domain=none.test").json() == {"domain": "none.test", "entries": None}
    lists = admin("/decision_lists").text
    assert lists.startswith(
        "per_site:\n\ta.test 192.0.2.7: Allow\nglobal:\n\t192.0.2.66: NginxBlock\nexpiring:\n"
    )
    assert "\t198.18.1.1 instant: 0 since" in admin("/rate_limit_states").text

    unban = {"method": "POST", "body": "ip=198.18.1.1"}
    assert admin("/unban", Origin="http://evil.test", **unban).status == 403
    assert admin("/unban", X_Client_IP=HOME, **unban).status == 403
    assert admin("/unban", **unban).json() == {
        "ip": "198.18.1.1",
        "found_in_decision_list": True,
        "decision": "IptablesBlock",
        "unban": True,
    }
    assert (shared.ask("198.18.1.1").status, shared.decisions.about("198.18.1.1")) == (200, [])
    assert admin("/unban", **unban).status == 400


def test_unban_takes_a_multipart_form(shared):
    shared.run(shared.decisions.add([decision("198.18.78.1")]))
    shared.wait_for_status(403, "198.18.78.1")
    body = '--b\r\nContent-Disposition: form-data; name="ip"\r\n\r\n198.18.78.1\r\n--b--\r\n'
    form = {"method": "POST", "body": body, "Content_Type": "multipart/form-data; boundary=b"}
    assert fetch(shared.admin, "/unban", **form).json()["unban"] is True


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        (b"4;x=y\r\nip=1\r\nA\r\n98.18.79.1\r\n0\r\n\r\n", b'"ip": "198.18.79.1"'),
        (b"ip=198.18.79.1\r\n", b"whole chunks"),
        (b"ffffff\r\n" + b"a" * 9000, b"at most 4096 bytes"),
    ],
    ids=["whole", "not chunked", "too long"],
)
def test_unban_takes_a_chunked_body(shared, body, answer):
    assert answer in exchange(
        shared.admin, b"POST /unban HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + body
    )


def test_a_reference_is_explained_even_after_its_decision_has_gone(shared):
    def explained(ip, **details):
        shared.wait_for_status(403, ip, **details)
        reference = shared.ask(ip, **details).headers["X-Inline-Reference"]
        return lambda: shared.run(shared.web.explain(reference))["explanation"]

    made = decision("198.18.80.0/24", "deny", reason="ticket 12")
    shared.run(shared.decisions.add([made]))
    shared.write_log(line("198.18.81.1"))
    by_hand, by_rule = explained("198.18.80.1"), explained("198.18.81.1")
    shared.run(shared.decisions.remove([made]))
    assert by_hand() == "a run-time decision was in force: from manual, because of ticket 12"
    assert by_rule().endswith("from log, because of instant")
    assert explained(AWAY, X_Client_User_Agent="a BadBot/2")().endswith("http.user_agents.deny: BadBot")
    assert "decisions.deny" in explained("192.0.2.66")()


def test_unban_leaves_a_wider_decision_alone(shared):
    shared.run(shared.decisions.add([decision("198.18.77.0/24")]))
    shared.wait_for_status(403, "198.18.77.1")
    assert fetch(shared.admin, "/unban", method="POST", body="ip=198.18.77.1").status == 400


@pytest.mark.parametrize("target", ["/is_banned", "/banned", "/is_banned?ip=%3Cscript%3E"])
def test_a_bad_parameter_gets_an_error_without_markup(shared, target):
    response = fetch(shared.admin, target)
    assert (response.status, list(response.json()), "<" in response.text) == (400, ["error"], False)


def test_a_reload_applies_at_once_keeps_counters_and_bans_and_an_allow_lifts_one(stack):
    twice = 'rule = [{ regex = "blockme", hits_per_interval = 1, decision = "block" }]'
    stack.start(twice)
    with pytest.raises(ConnectionRefusedError):
        fetch(stack.admin, "/info")
    stack.write_log(line() * 2, line(AWAY) * 2, line("198.18.0.1"))
    wait_for(lambda: len(stack.decisions.in_force()) == 2, "two blocks")
    kept, pid = stack.decisions.about(AWAY), stack.web.status()["pid"]

    stack.reload(f'{twice}\n[decisions]\nallow = ["{HOME}"]')
    assert (stack.ask(HOME).status, stack.ask(AWAY).status) == (200, 403)
    assert (stack.decisions.about(AWAY), stack.web.status()["pid"]) == (kept, pid)
    stack.write_log(line("198.18.0.1"))
    stack.wait_for_status(403, "198.18.0.1")

    with pytest.raises(InlineError, match="cannot be read"):
        stack.reload(f'challenge.page = "{stack.folder}/none.html"')
    assert stack.ask(AWAY).status == 403

    stack.run(stack.web.apply(Rules()))
    assert (stack.web.status(), Path(f"/proc/{pid}").exists()) == ({}, False)


def test_a_killed_process_is_replaced_and_nothing_is_forgotten(stack):
    stack.start(f'{BLOCK_ME}\nchallenge.difficulty = 2\nsite = [{{ names = ["*"], challenge = "block" }}]')
    cookie = f"deflect_challenge3={solution_to(stack.ask().text)}"
    stack.run(stack.decisions.add(decision(f"198.18.{n >> 8}.{n & 255}") for n in range(2500)))
    os.kill(stack.web.status()["pid"], signal.SIGKILL)
    wait_for(lambda: stack.metric("inline_web_restarts_total"), "the death to be seen")
    stack.write_log(line(AWAY))

    def first_answer():
        try:
            return stack.ask("198.18.9.195")
        except ConnectionError:
            return None

    assert wait_for(first_answer, "a new process").status == 403
    assert stack.ask(Cookie=cookie).status == 200
    stack.wait_for_status(403, AWAY)


def test_failed_challenges_become_a_denial_that_ends_cleanly(stack):
    stack.start("""
        block_duration = 2
        challenge = { max_failures = 2, failure_interval = 600 }
        site = [{ names = ["*"], challenge = "block" }]
    """)
    assert [stack.ask().status for _ in range(4)] == [429, 429, 403, 403]
    (entry,) = wait_for(stack.bans, "the ban log")
    assert (entry["rule_type"], entry["trigger"], entry["number_of_fails"]) == (
        *("failed_challenge", "failed challenge sha_inv", 2),
    )
    assert stack.metric("inline_web_offences_total", "failed_challenge", "deny") == 1
    stack.wait_for_status(429)


def test_report_only_logs_a_ban_and_makes_none(stack):
    stack.start(f"report_only = true\n{BLOCK_ME}").write_log(line() * 3)
    assert [entry["report_only"] for entry in wait_for(stack.bans, "the ban log")] == [True]
    assert (stack.decisions.in_force(), stack.ask().status) == ([], 200)


def test_others_are_answered_while_a_password_is_being_checked(stack):
    slow = hash_password("x", log_rounds=4, lanes=1).replace("ln=4,r=8,p=1", "ln=16,r=8,p=99")
    stack.start(f'site = [{{ names = ["*"], protected_paths = ["a"], password_hash = "{slow}" }}]')
    threads = Path(f"/proc/{stack.web.status()['pid']}/task")
    with ThreadPoolExecutor() as pool:
        guess = pool.submit(stack.ask, AWAY, "/a", X_Inline_Password="guess")
        wait_for(lambda: len(list(threads.iterdir())) > 1, "the hashing to start")
        assert [stack.ask().status for _ in range(20)] == [200] * 20
        assert guess.result().status == 202
        stack.stop()


def test_a_taken_port_is_named(stack):
    with socket.create_server(("127.0.0.1", stack.gate)), pytest.raises(InlineError) as caught:
        stack.start()
    assert (
        str(caught.value) == f"http.listen: cannot listen on 127.0.0.1:{stack.gate}: Address already in use"
    )
    assert stack.web.status() == {}
