"""A protected path is shut, by any name, scheme or spelling, and whether the gate is up or down."""

import errno
import itertools
import os
import random
import shutil
import signal
import socket
import ssl
import threading
import unicodedata
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from inline.decisions.model import host_name
from inline.errors import BadInputError, InlineError
from inline.lab.host import wait_for
from inline.rules.load import parse_rules
from inline.web import nginx_list
from inline.web.gate.passwords import hash_password
from tests.web.offline import HASH, SPELLINGS, OfflineGate
from tests.web.stack import Stack, fetch

OTHER_HASH = hash_password("other", log_rounds=4, lanes=1)
SITES = f"""
    challenge.max_failures = 0
    [[http.site]]
    names = ["example.test"]
    protected_paths = ["/wp-admin", "/büro", "/blog/secret/"]
    protected_path_exceptions = ["/wp-admin/ajax.php"]
    password_hash = "{HASH}"
    [[http.site]]
    names = ["*.shops.example.test"]
    protected_paths = ["/till"]
    password_hash = "{OTHER_HASH}"
    [[http.site]]
    names = ["own.shops.example.test", "hard.example.test"]
    challenge = "no_block"
    [[http.site]]
    names = ["more.shops.example.test"]
    protected_paths = ["/stock"]
    [[http.site]]
    names = ["public.shops.example.test"]
    protected_paths = []
"""
PATHS = ["/", "/wp-admin/", "/wp-admin/ajax.php", "/till", "/stock", "/blog/post"]
CLOSED = {
    "example.test": ["/wp-admin/"],
    "www.example.test": ["/wp-admin/"],
    "a.shops.example.test": ["/till"],
    "own.shops.example.test": ["/till"],
    "www.own.shops.example.test": ["/till"],
    "more.shops.example.test": ["/till", "/stock"],
    "public.shops.example.test": [],
    "hard.example.test": [],
    "unlisted.example.test": ["/wp-admin/", "/wp-admin/ajax.php", "/till", "/stock"],
}


def protecting(*paths, name="example.test", more=""):
    listed = ", ".join(f"'{path}'" for path in paths)
    return (
        f'[[http.site]]\nnames = ["{name}"]\nprotected_paths = [{listed}]\npassword_hash = "{HASH}"\n{more}'
    )


def closed_paths(is_closed):
    return {host: [path for path in PATHS if is_closed(host, path)] for host in CLOSED}


def test_protected_paths_add_up_over_the_names_that_could_lead_to_them():
    gate = OfflineGate(f"[http]\n{SITES}")
    assert closed_paths(lambda host, path: gate.get(path, host=host).status == 401) == CLOSED


@pytest.mark.parametrize("host", ["192.0.2.80", "[2001:db8::80]", "alias.test", "www.example.test", "*"])
@pytest.mark.parametrize("rest", ["", '[[http.site]]\nnames = ["*"]\nchallenge = "auto"'])
def test_an_address_or_another_name_needs_the_password_too(host, rest):
    gate = OfflineGate(protecting("/wp-admin", more=rest))
    assert [gate.get(path, host=host).status for path in ("/wp-admin/", "/")] == [401, 200]
    assert gate.get("/wp-admin/", host=host, cookie=gate.log_in(host=host)).status == 200


def test_other_hosts_can_be_declared_public_but_www_stays_shut():
    gate = OfflineGate(protecting("/", more='[[http.site]]\nnames = ["*"]\nprotected_paths = []'))
    assert [gate.get(host=host).status for host in ("other.test", "www.example.test")] == [200, 401]


def test_a_public_name_does_not_open_its_twin_under_a_protected_wildcard():
    public = '[[http.site]]\nnames = ["example.test"]\nprotected_paths = []'
    gate = OfflineGate(protecting("/", name="*.example.test", more=public))
    assert [gate.get(host=host).status for host in ("example.test", "www.example.test")] == [200, 401]


def test_each_host_takes_the_nearest_password_and_an_unlisted_one_takes_no_sites_over_another():
    gate = OfflineGate(f"[http]\n{SITES}")
    hosts = ["own.shops.example.test", "more.shops.example.test", "example.test", "unlisted.test"]
    assert [gate.guess("other", host=host).status for host in hosts] == [204, 401, 401, 401]


def test_a_wildcards_password_does_not_open_another_sites_pages_by_its_www():
    wider = f'[[http.site]]\nnames = ["*"]\nprotected_paths = ["/till"]\npassword_hash = "{OTHER_HASH}"'
    gate = OfflineGate(protecting("/wp-admin", more=wider))
    assert [gate.guess("other", host=host).status for host in ("www.example.test", "a.test")] == [401, 204]


def test_other_names_bring_no_more_guesses():
    gate = OfflineGate(protecting("/wp-admin"))
    hosts = ["example.test", "www.example.test", "192.0.2.80"] * 2
    assert [gate.guess("wrong", host=host).status for host in hosts] == [401] * 5 + [429]


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        ("straße.example", "xn--strae-oqa.example"),
        ("BÜRO。Example.:443", "xn--bro-hoa.example"),
        ("βόλος.example", "xn--nxasmm1c.example"),
        ("☃.example", "xn--n3h.example"),
    ],
)
def test_a_name_is_spelt_as_browsers_spell_it(written, sent):
    (site,) = parse_rules(f'http.site = [{{ names = ["{written}", "*.{written}"] }}]').http.site
    assert (site.names, host_name(written)) == ((sent, f"*.{sent}"), sent)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        *((each, "leave out the host") for each in ("example.org/a", "//a.org/a", "example.test", "a:80/b")),
        *((each, "no pattern") for each in ("^/a", "/a$", "/(a|b)", r"/a\.php", "/{a}", "/a/:id", "/a/.+")),
        *((each, "no pattern") for each in ("~/a", "=/a", '"/a"', r"\a", "/[ab]", "/a/<id>")),
        *((each, "quotes of its own") for each in ("/a, /b", "/a,b", "/a /b", "/a;/b")),
        ("/#/admin", "#fragment"),
    ],
)
def test_what_protects_nothing_is_refused(path, advice):
    with pytest.raises(BadInputError, match=advice):
        parse_rules(protecting(path))


@pytest.mark.parametrize(
    "path", ["wp-login.php", ".git/", "/v1.0/a", "~ann", "/Special:Log", "/a%2Cb", "/$db"]
)
def test_an_unusual_path_is_still_a_path(path):
    assert OfflineGate(protecting(path)).get("/" + path.lstrip("/")).status == 401


@pytest.fixture(scope="module")
def no_gate():
    """nginx alone. `lists` gives it the protected paths of some rules, with no reload."""
    with Stack() as stack:
        stack.folder_of_lists = nginx_list.folder_of(stack.rules(""))
        stack.lists = lambda toml: nginx_list.publish(stack.folder_of_lists, stack.rules(toml).http)
        # Neither of these may hide a list, if an operator's http block has them.
        inherited = "open_file_cache max=100; open_file_cache_errors on; disable_symlinks on;"
        yield stack.start_nginx(lambda *ports: inherited + stack.shipped_config(*ports))


def test_with_the_gate_down_nginx_closes_the_same_paths_and_no_others(no_gate):
    no_gate.lists(SITES)
    assert closed_paths(lambda host, path: not no_gate.get(path, Host=host).is_origins) == CLOSED
    assert {no_gate.get(path).status for path in SPELLINGS} == {503}
    assert no_gate.get("/till", Host="a.b.shops.example.test").status == 503
    assert no_gate.get(X_Inline_Password="secret").status == 503
    assert no_gate.get("/a;b/../c", Host="hard.example.test").is_origins
    assert no_gate.get(quote("/статья") + "?from=/../;", method="POST", body=b"order").is_origins
    assert no_gate.seen[-1][3] == b"order"


def test_no_letter_case_or_accent_opens_a_path_with_the_gate_up_or_down(no_gate):
    paths = ["/büro", "/straße", "/Админ", "/σοφός", "/kiosk/files", "/quản-trị", "/관리", "/my%20files"]
    gate, chance = OfflineGate(protecting(*paths)), random.Random(1)
    no_gate.lists(protecting(*paths))
    alike = {
        "k": "\N{KELVIN SIGN}",
        "s": "\N{LATIN SMALL LETTER LONG S}",
        "ß": "\N{LATIN CAPITAL LETTER SHARP S}",
    }
    for path in paths * 12:
        letters = (chance.choice([each, each.upper(), alike.get(each, each)]) for each in path)
        spelt = "".join(unicodedata.normalize(chance.choice(["NFC", "NFD"]), each) for each in letters)
        target = quote(spelt, safe="/%")
        assert (gate.get(target, agent="Mozilla/").status, no_gate.get(target).status) == (401, 503), spelt
    assert all(no_gate.get(quote(path)).is_origins for path in ("/bar", "/bär", "/статья", "/strand"))


@pytest.mark.parametrize(
    "paths",
    [[f"/a{n}/secret" for n in range(2000)], ["/" + "a" * 5000], ["/a" * 2000], ["/a%7Cb%0Ac"]],
    ids=len,
)
def test_a_list_that_no_link_can_hold_closes_more_and_never_less(no_gate, paths):
    assert no_gate.lists(protecting(*paths)) is None
    assert [no_gate.get(path).status for path in (paths[0], paths[-1], "/public")] == [503, 503, 200]


def test_nginx_can_read_the_list_under_any_umask_and_old_ones_are_cleared_away(no_gate):
    shutil.rmtree(no_gate.folder_of_lists, ignore_errors=True)
    assert no_gate.get().status == 503
    umask = os.umask(0o077)
    try:
        for path in ("/a", "/b", "/c", "/b", "/b"):
            no_gate.lists(protecting(path))
    finally:
        os.umask(umask)
    assert [no_gate.get(path).status for path in ("/a", "/b", "/c")] == [200, 503, 200]
    assert len(list(no_gate.folder_of_lists.iterdir())) == 3


def test_a_list_that_cannot_be_written_is_never_left_out_of_date(no_gate, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    no_gate.lists(protecting("/old"))
    monkeypatch.setattr(Path, "symlink_to", refuse)
    with monkeypatch.context() as read_only, pytest.raises(InlineError, match="would go by the old ones"):
        read_only.setattr(Path, "unlink", refuse)
        no_gate.lists(protecting("/new"))
    assert "No space left on device; every page is closed" in no_gate.lists(protecting("/new"))
    assert no_gate.get("/new").status == 503


def test_https_by_address_or_another_name_reaches_no_page(no_gate):
    no_gate.lists("")
    assert fetch(no_gate.https, tls_name="example.test").is_origins
    assert fetch(no_gate.https, tls_name="example.test", Host="127.0.0.1").status == 421
    for name in ("127.0.0.1", "other.test"):
        with pytest.raises(ssl.SSLError, match="UNRECOGNIZED_NAME"):
            fetch(no_gate.https, tls_name=name, Host=name)


def by_both_schemes(stack):
    return [{"port": stack.port}, {"port": stack.https, "tls_name": "example.test"}]


@contextmanager
def strangers(stack, targets):
    """Until the block ends, they ask for each target over both schemes. Counts each target's statuses."""
    done, statuses = threading.Event(), {target: Counter() for target in targets}

    def ask(target, scheme):
        for _ in range(10_000):
            statuses[target][fetch(target=target, **scheme).status] += 1
            if done.wait(0.02):
                return

    with ThreadPoolExecutor(2 * len(targets)) as pool:
        asking = [pool.submit(ask, *each) for each in itertools.product(targets, by_both_schemes(stack))]
        try:
            yield statuses
        finally:
            done.set()
    for each in asking:
        each.result()


def test_no_stranger_gets_a_protected_page_whatever_befalls_the_web_process(stack, caplog):
    def gate_is(status):
        seen = [(each, each[status]) for each in (statuses["/wp-admin/"], added["/added"])]
        wait_for(lambda: all(each[status] > before for each, before in seen), f"strangers to get {status}")

    stack.start(SITES).start_nginx()
    with strangers(stack, ["/wp-admin/", "/blog/post"]) as statuses:
        stack.reload(SITES.replace('"/büro"', '"/added"'))
        with strangers(stack, ["/added"]) as added:
            gate_is(401)
            for misfortune in (signal.SIGKILL, signal.SIGSTOP):
                os.kill(stack.web.status()["pid"], misfortune)
                gate_is(503)
                gate_is(401)
            stack.run(stack.web.stop())
            gate_is(503)
            stack.run(stack.web.start())
            gate_is(401)
    assert "it hung" in caplog.text
    assert {target: set(each) for target, each in (statuses | added).items()} == {
        "/wp-admin/": {401, 503},
        "/added": {401, 503},
        "/blog/post": {200},
    }
    assert {path for _, path, _, _ in stack.seen} == {"/blog/post"}


@pytest.mark.long
def test_nor_while_it_is_swamped(stack):
    stack.start(SITES).start_nginx()
    burst = b"GET /auth_request HTTP/1.1\r\n\r\n" * 500
    with strangers(stack, ["/wp-admin/", "/blog/post"]) as statuses:
        wait_for(lambda: statuses["/wp-admin/"], "the first answer")
        for _ in range(800):
            stack.enter_context(socket.create_connection(("127.0.0.1", stack.gate))).sendall(burst)
        wait_for(lambda: statuses["/wp-admin/"][503], "nginx to give up on the gate")
    assert [set(each) for each in statuses.values()] == [{401, 503}, {200}]
