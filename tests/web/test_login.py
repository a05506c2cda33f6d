import base64
import hashlib
import threading
import unicodedata
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from inline.web.gate import login, passwords
from inline.web.gate.answers import GateReason
from inline.web.gate.passwords import hash_password, password_matches
from tests.replay.files import inline
from tests.web.offline import AWAY, HASH, HOME, MARKUP, PASSWORD, OfflineGate, header

PAGE, IN = GateReason.PASSWORD_PAGE, GateReason.LOGGED_IN
BANJAX = hashlib.sha256(PASSWORD.encode()).digest()
OTHER_HASH = hash_password("other", log_rounds=4, lanes=1)


def protecting(password_hash=HASH, top="", more="", **options):
    rules = f"""{top}
        [[http.site]]
        names = ["example.test", "*.example.net"]
        protected_paths = ["wp-admin"]
        {f'password_hash = "{password_hash}"' if password_hash else ""}
        {more}
    """
    return OfflineGate(rules, **options)


@pytest.mark.parametrize(
    "stored", [HASH, BANJAX.hex(), BANJAX.hex().upper(), base64.b64encode(BANJAX).decode()]
)
def test_the_right_password_logs_in_and_nothing_else_does(stored):
    gate = protecting(stored)
    assert gate.get("/wp-admin/").status == 401
    assert gate.says("/wp-admin/", cookie=gate.log_in()) == IN
    for wrong in ("", stored, MARKUP, PASSWORD + " ", "x" * 9000):
        answer = gate.guess(wrong)
        assert (answer.status, header(answer, "Set-Cookie"), answer.body) == (401, None, b"wrong password\n")


def test_a_login_is_bound_to_client_host_password_secret_and_time():
    gate = protecting(more="login_lifetime = 100")
    cookie = gate.log_in()
    assert "HttpOnly" in header(gate.guess(PASSWORD), "Set-Cookie")
    assert gate.says("/wp-admin", cookie=cookie, at=99) == IN
    for change in ({"ip": AWAY}, {"host": "a.example.net"}, {"at": 100}):
        assert gate.says("/wp-admin", cookie=cookie, **change) == PAGE
    for other in (protecting(OTHER_HASH), protecting(secret="another secret")):
        assert other.says("/wp-admin", cookie=cookie) == PAGE


def test_a_login_with_any_digit_changed_is_refused():
    gate = protecting(top="[http.challenge]\nmax_failures = 0")
    token = gate.log_in().partition("=")[2]
    for place, digit in enumerate(token):
        forged = f"{token[:place]}{int(digit, 16) ^ 1:x}{token[place + 1 :]}"
        assert gate.says("/wp-admin", cookie=f"deflect_password3={forged}") == PAGE


def test_a_dual_stack_visitor_logs_in_once_for_each_family():
    gate = protecting()
    cookie = gate.log_in(ip="2001:db8::1", cookie=gate.log_in())
    assert (
        gate.says("/wp-admin", cookie=cookie) == gate.says("/wp-admin", cookie=cookie, ip="2001:db8::2") == IN
    )


def test_an_old_cookie_is_not_echoed_unless_it_looks_like_a_token():
    assert protecting().log_in(cookie=f"deflect_password3={MARKUP:x<56}").partition("=")[2].isalnum()


def test_a_path_with_no_hash_is_closed_to_everyone():
    gate = protecting(None)
    assert gate.says("/wp-admin", cookie=protecting().log_in()) == PAGE
    assert gate.guess("").status == gate.guess(PASSWORD).status == 401


def test_allow_lists_do_not_replace_the_password():
    gate = protecting(top=f'decisions.allow = ["{HOME}"]', more='user_agents.allow = ["."]')
    assert gate.says("/wp-admin") == PAGE


def test_a_login_passes_challenges_but_not_denials():
    gate = protecting(more='challenge = "block"')
    cookie = gate.log_in()
    assert gate.says("/", cookie=cookie) == IN
    gate.decide("deny")
    assert gate.says("/wp-admin", cookie=cookie) == GateReason.RUNTIME_DENY


def test_a_denied_address_cannot_guess():
    assert protecting(top=f'decisions.deny = ["{HOME}"]').guess(PASSWORD).reason == GateReason.GLOBAL_DENY


def test_a_request_with_a_password_is_never_granted_onwards():
    gate = protecting()
    assert header(gate.guess(PASSWORD, cookie=gate.log_in()), "X-Accel-Redirect") is None


def test_guesses_are_limited_even_for_allow_listed_clients_and_across_a_sites_names():
    gate = protecting(top=f'decisions.allow = ["{HOME}"]\n[http.login]\nmax_guesses = 3')
    statuses = [gate.guess("wrong", host=f"{number}.example.net").status for number in range(5)]
    assert statuses == [401] * 3 + [429] * 2
    assert gate.guess(PASSWORD).status == 429
    assert gate.guess(PASSWORD, ip=AWAY).status == gate.guess(PASSWORD, at=61).status == 204


def test_right_passwords_use_up_no_guesses():
    gate = protecting(top="[http.login]\nmax_guesses = 1")
    assert [gate.guess(PASSWORD).status for _ in range(3)] == [204] * 3


def test_persistent_guessing_earns_a_denial():
    gate = protecting(top="[http.challenge]\nmax_failures = 7")
    assert [gate.guess("wrong").status for _ in range(8)] == [401] * 5 + [429] * 2 + [403]
    assert [each.penalty.trigger for each in gate.message()["bans"]] == ["failed challenge password"]


@pytest.fixture
def slow_hash(monkeypatch):
    """No password is checked until `go` is set. `checked` lists them in order."""
    slow = SimpleNamespace(go=threading.Event(), checked=[])

    def matches(password, stored):
        slow.checked.append(password)
        return slow.go.wait(30) and password_matches(password, stored)

    monkeypatch.setattr(passwords, "password_matches", matches)
    monkeypatch.setattr(login, "WAIT_SECONDS", 0.01)
    yield slow
    slow.go.set()
    monkeypatch.undo()


def send(gate, password, ip):
    return gate.get("/wp-admin", ip=ip, x_inline_password=quote(password))


def test_a_login_that_must_wait_is_told_to_and_asking_again_is_no_new_guess(slow_hash, monkeypatch):
    gate, editors = protecting(), [f"198.18.0.{n}" for n in range(8)]
    waiting = [send(gate, PASSWORD, ip) for ip in editors for _ in range(7)]
    assert {(each.status, header(each, "Retry-After")) for each in waiting} == {(202, "1")}
    assert gate.says("/") == GateReason.NO_MENTION
    monkeypatch.setattr(login, "WAIT_SECONDS", 30)
    slow_hash.go.set()
    assert [send(gate, PASSWORD, ip).status for ip in editors] == [204] * 8
    assert len(slow_hash.checked) == 8


def test_a_first_guess_goes_before_repeated_ones_and_a_full_queue_refuses_nobody(slow_hash, monkeypatch):
    monkeypatch.setattr(passwords, "MAX_CHECKS", 5)
    gate = protecting()
    for number in range(4):
        send(gate, f"wrong{number}", AWAY)
    assert {send(gate, PASSWORD, ip).status for ip in [HOME] + ["198.18.0.1"] * 9} == {202}
    monkeypatch.setattr(login, "WAIT_SECONDS", 30)
    slow_hash.go.set()
    assert send(gate, PASSWORD, HOME).status == send(gate, PASSWORD, "198.18.0.1").status == 204
    assert slow_hash.checked[:2] == ["wrong0", PASSWORD]


def test_a_guess_that_nobody_waits_for_is_not_checked(slow_hash, monkeypatch):
    monkeypatch.setattr(passwords, "ABANDONED_SECONDS", -1)
    monkeypatch.setattr(login, "WAIT_SECONDS", 30)  # so that the check has had its turn
    assert send(protecting(), "wrong", AWAY).status == 202
    assert slow_hash.checked == []


def test_the_page_can_ask_whether_its_login_was_kept():
    gate = protecting()
    asks = [gate.get("/wp-admin", x_inline_password="%?", cookie=each) for each in (gate.log_in(), "")]
    assert [(each.status, header(each, "X-Accel-Redirect")) for each in asks] == [(204, None), (412, None)]


def test_whatever_a_login_grants_is_private():
    gate = protecting()
    granted = [gate.get(path, cookie=gate.log_in()) for path in ("/wp-admin/", "/")]
    assert [header(each, "Cache-Control") for each in granted] == ["private, no-store", "private"]
    assert [header(each, "X-Accel-Redirect") for each in granted] == ["@access_private", "@access_granted"]


def test_a_parents_password_and_login_work_on_its_subdomains_but_not_the_reverse():
    gate = protecting(
        more=f"""
        [[http.site]]
        names = ["shop.example.test"]
        protected_paths = ["wp-admin"]
        password_hash = "{OTHER_HASH}"
        password_from = "example.test"
        """
    )
    shop = {"host": "shop.example.test"}
    assert "Domain=example.test" in header(gate.guess(PASSWORD), "Set-Cookie")
    assert "Domain" not in header(gate.guess(PASSWORD, **shop), "Set-Cookie")
    for cookie in (gate.log_in(), gate.log_in(**shop)):
        assert gate.says("/wp-admin", cookie=cookie, **shop) == "PasswordChallengeRoamingPassed"
    own = gate.log_in("other", **shop)
    assert (gate.says("/wp-admin", cookie=own, **shop), gate.says("/wp-admin", cookie=own)) == (IN, PAGE)


def test_hashes_are_salted_and_agree_with_scrypt_itself():
    first, second = (hash_password(PASSWORD, log_rounds=4, lanes=1) for _ in range(2))
    assert first != second
    salt, digest = (base64.b64decode(part + "==") for part in first.split("$")[3:])
    assert hashlib.scrypt(PASSWORD.encode(), salt=salt, n=16, r=8, p=1, dklen=32) == digest
    assert password_matches(unicodedata.normalize("NFD", PASSWORD), HASH)


def run_password(typed):
    return inline("password", input=typed)


def test_the_command_prints_a_slow_hash_that_logs_in():
    printed = run_password(f"{PASSWORD}\r\n".encode()).stdout.decode().strip()
    assert printed.startswith("$scrypt$ln=15,r=8,p=3$")
    assert protecting(printed).guess(PASSWORD).status == 204


@pytest.mark.parametrize(
    ("typed", "complaint"), [(b"\n", "empty"), (b"a\nb\n", "second line"), (b"\xff", "UTF-8")]
)
def test_the_command_refuses_what_nobody_could_type(typed, complaint):
    result = run_password(typed)
    assert (result.returncode, result.stdout) == (2, b"")
    assert complaint in result.stderr.decode()
