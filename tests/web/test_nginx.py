"""The shipped config and Banjax's own, in a real nginx."""

import random
import re
import signal
import socket
import subprocess
import time
from functools import partial
from urllib.parse import quote

import pytest

from inline.lab.host import wait_for
from inline.web.denial_references import Reference
from inline.web.gate.urls import normal_path
from tests.web.offline import HASH, PASSWORD, SPELLINGS, solution_to
from tests.web.stack import Stack, exchange, fetch

RULES = f"""
    ADMIN
    challenge = {{ difficulty = 4, max_failures = 0 }}
    site = [
        {{ names = ["example.test"], protected_paths = ["wp-admin"], password_hash = "{HASH}" }},
        {{ names = ["hard.example.test"], challenge = "block" }},
        {{ names = ["open.example.test"] }},
    ]
    [decisions]
    deny = ["127.0.0.66"]
    allow = ["127.0.0.7"]
"""
HARD = {"Host": "hard.example.test"}


def banjaxs_config(port, gate, origin, log):
    """As Banjax's users have it: HTTP/1.0, the visitor's method, URL and headers, and no body."""
    return f"""
        server {{
            listen 127.0.0.1:{port};
            proxy_set_header X-Requested-Host $host;
            proxy_set_header X-Client-IP $remote_addr;
            proxy_set_header X-Requested-Path $request_uri;
            proxy_set_header X-Client-User-Agent $http_user_agent;
            location / {{
                proxy_intercept_errors on;
                error_page 500 502 @fail_open;
                proxy_pass_request_body off;
                proxy_pass http://127.0.0.1:{gate}/auth_request?;
            }}
            location /seed/ {{ proxy_pass http://127.0.0.1:{gate}/auth_request; }}
            location @access_granted {{ proxy_pass http://127.0.0.1:{origin}; }}
            location @fail_open {{ proxy_pass http://127.0.0.1:{origin}; }}
            location @access_denied {{ return 403 "access denied"; }}
        }}
    """


@pytest.fixture(scope="module")
def shipped():
    with Stack() as stack:
        yield stack.start(RULES).start_nginx()


@pytest.fixture(scope="module")
def banjaxs():
    with Stack() as stack:
        yield stack.start(RULES).start_nginx(banjaxs_config)


@pytest.fixture(params=["shipped", "banjaxs"])
def site(request):
    return request.getfixturevalue(request.param)


def test_grant_denial_challenge_and_login(site, shipped):
    granted = site.get("/a?b")
    assert (granted.status, granted.is_origins) == (200, True)
    assert granted.headers["Set-Cookie"].startswith("deflect_session=")
    assert "X-Banjax-Decision" not in granted.headers

    denied = site.get(source="127.0.0.66")
    assert (denied.status, denied.is_origins) == (403, False)

    page = site.get(**HARD)
    assert (page.status, page.is_origins) == (429, False)
    assert site.get(Cookie=f"deflect_challenge3={solution_to(page.text)}", **HARD).is_origins

    login = site.get("/wp-admin/", X_Inline_Password=quote(PASSWORD))
    page = site.get("/wp-admin/", Cookie=login.headers["Set-Cookie"].partition(";")[0])
    # Banjax's config has no @access_private, so it must not fetch the page at all.
    assert (page.status, page.is_origins) == ((200, True) if site is shipped else (403, False))


def test_no_spelling_gets_past_the_password(site):
    assert {path: site.get(path).status for path in SPELLINGS} == dict.fromkeys(SPELLINGS, 401)
    for host in ("EXAMPLE.test.", "example.test:1"):
        assert site.get("/wp-admin/", Host=host).status == 401


def test_a_visitor_cannot_send_the_gates_headers(site):
    claims = {"X_Client_IP": "127.0.0.7", "X_Requested_Path": "/", "X_Requested_Host": "other.test"}
    assert site.get("/wp-admin/", **claims).status == 401
    assert site.get(source="127.0.0.66", **claims).status == 403


@pytest.mark.parametrize(("method", "size"), [("POST", 5), ("PUT", 300_000), ("MKCALENDAR", 0), ("HEAD", 0)])
def test_methods_and_bodies_reach_the_origin_whole(site, method, size):
    assert site.get("/form?a=1", method=method, body=b"x" * size).is_origins
    command, path, _, body = site.seen[-1]
    assert (command, path, body) == (method, "/form?a=1", b"x" * size)
    assert site.get(method=method, body=b"x" * size, **HARD).status == 429


def test_odd_requests_cannot_make_the_gate_fail_open(site):
    padding = b"".join(
        b"%s: %s\r\n" % (name, b"\xff" * 7000) for name in (b"Cookie", b"User-Agent", b"Referer")
    )
    for target, more in [
        (b'/\xff"<>', b""),
        (b"/" + b"a" * 7000, padding),
        (b"/", b"Content-Length: 00\r\n"),
    ]:
        head = b"GET %s HTTP/1.0\r\nHost: hard.example.test\r\n%s\r\n" % (target, more)
        assert exchange(site.port, head).startswith(b"HTTP/1.1 429 ")


def test_the_first_banjaxs_snippet_appends_the_path_and_sends_the_body(banjaxs):
    assert banjaxs.get("/seed/a/b", method="POST", body=b"x" * 2000).is_origins
    assert banjaxs.get("/seed/a/b", method="POST", body=b"x" * 2000, **HARD).status == 429


def test_admin_routes_are_not_reachable_through_nginx(shipped):
    assert fetch(shipped.admin, "/info").status == 200
    for path in ("/info", "/unban", "/auth_request/../info", "/%2e/info", "/?/../info"):
        assert shipped.get(path, method="POST").is_origins
    for host in ("banjax", "127.0.0.1", f"127.0.0.1:{shipped.admin}"):
        assert shipped.get("/info", Host=host).status == 421


def test_a_password_never_reaches_the_origin(shipped):
    assert shipped.get(Host="open.example.test", X_Inline_Password="secret").is_origins
    assert "X-Inline-Password" not in shipped.seen[-1][2]


@pytest.mark.parametrize(
    ("inherited", "in_front"),
    [
        ("proxy_cache pages; proxy_cache_key $scheme$host$request_uri; proxy_cache_valid any 1h;", "off"),
        # nginx's own key is the same for every host.
        (
            "proxy_cache pages; proxy_cache_valid any 1h; proxy_ignore_headers Cache-Control Set-Cookie;",
            "off",
        ),
        ("expires 1h;", "pages"),
    ],
    ids=["inherited", "inherited and heedless", "in front"],
)
def test_no_cache_gives_a_protected_page_to_anyone_else(stack, inherited, in_front):
    front = stack.free_port()
    stack.start(RULES).start_nginx(
        lambda port, *rest: (
            f"""
            proxy_cache_path {stack.folder}/cache keys_zone=pages:1m; {inherited}
            set_real_ip_from 127.0.0.1; {stack.shipped_config(port, *rest)}
            server {{
                listen 127.0.0.1:{front}; expires off;
                proxy_cache {in_front}; proxy_ignore_headers Set-Cookie;
                proxy_set_header Host $host; proxy_set_header X-Real-IP $remote_addr;
                location / {{ proxy_pass http://127.0.0.1:{port}; }}
            }}
        """
        )
    )
    get, secret = partial(fetch, front), "/wp-admin/cacheable"
    login = get(secret, X_Inline_Password=quote(PASSWORD)).headers["Set-Cookie"].partition(";")[0]
    editors = get(secret, Cookie=login)
    assert (editors.is_origins, editors.headers.get_all("Cache-Control")) == (True, ["private, no-store"])
    assert "CDN-Cache-Control" not in editors.headers
    assert [get(secret, source=source).status for source in ("127.0.0.2", "127.0.0.66")] == [401, 403]

    # The origin is asked again, so not even a host without a password has the page from the cache.
    before = len(stack.seen)
    assert get(secret, Host="open.example.test").is_origins and len(stack.seen) == before + 1
    # Public pages are still cached, and an inherited cache is still behind the gate.
    assert get("/cacheable").is_origins and get("/cacheable").is_origins and len(stack.seen) == before + 2
    assert in_front == "pages" or get("/cacheable", source="127.0.0.66").status == 403


def test_a_protected_page_is_private(shipped):
    login = shipped.get("/wp-admin/", X_Inline_Password=quote(PASSWORD)).headers["Set-Cookie"]
    page = shipped.get("/wp-admin/cacheable", Cookie=login.partition(";")[0])
    assert page.headers.get_all("Cache-Control") == ["private, no-store"]


def test_a_config_with_no_private_location_serves_no_protected_page(stack):
    stack.start(RULES).start_nginx(lambda *ports: stack.shipped_config(*ports).replace("@access_p", "@p"))
    login = stack.get("/wp-admin/", X_Inline_Password=quote(PASSWORD)).headers["Set-Cookie"].partition(";")[0]
    assert (stack.get("/wp-admin/", Cookie=login).status, stack.seen) == (503, [])
    assert stack.get("/", Cookie=login).is_origins


def test_a_visitor_cannot_name_another_host_or_path_to_the_origin(shipped):
    claims = dict.fromkeys(("X_Original_URL", "X_Rewrite_URL", "X_Forwarded_Host", "Forwarded"), "/wp-admin")
    assert shipped.get(**claims).is_origins
    assert "wp-admin" not in str(shipped.seen[-1][2])


def test_only_a_websocket_may_upgrade(shipped):
    upgrade = {"Connection": "keep-alive, Upgrade", "Sec_WebSocket_Key": "a2V5"}
    assert shipped.get(Upgrade="WebSocket", **upgrade).status == 101
    assert shipped.get(Upgrade="websocket", **upgrade, **HARD).status == 429
    assert shipped.get(Upgrade="h2c", **upgrade).status == 200
    assert "Upgrade" not in shipped.seen[-1][2]


def test_a_denied_visitor_gets_a_page_with_a_reference(shipped):
    denied = shipped.get("/logo.png", source="127.0.0.66")
    assert (denied.status, denied.headers["Content-Type"]) == (403, "text/html")
    assert denied.headers.get_all("Cache-Control") == ["no-cache,no-store"]
    reference = Reference.parse(re.search("<code>(.*)</code>", denied.text)[1])
    assert (str(reference.address), reference.reason) == ("127.0.0.66", "GlobalBlock")


def test_a_dual_stack_visitor_solves_one_more_challenge(shipped):
    first = solution_to(shipped.get(**HARD).text)
    again = shipped.get(source="::1", Cookie=f"deflect_challenge3={first}", **HARD)
    both = f"deflect_challenge3={solution_to(again.text)}.{first}"
    assert all(shipped.get(source=source, Cookie=both, **HARD).is_origins for source in ("::1", "127.0.0.1"))


def test_paths_are_normalised_exactly_as_nginx_does(stack):
    stack.start_nginx(lambda port, *_: f"server {{ listen 127.0.0.1:{port}; return 200 $uri; }}")
    pieces = ["/", "/", "a", ".", "..", "%2e", "%2F", "%25", "%3f", "%23", "?", "#", "+", ";"]
    chance, compared = random.Random(1), 0
    for _ in range(600):
        path = "/b/" + "".join(chance.choices(pieces, k=chance.randint(1, 7)))
        response = stack.get(path)
        if response.status == 200:
            compared += 1
            assert normal_path(path) == response.text, path
    assert compared > 500


def test_a_scraper_in_nginxs_own_log_is_denied_across_a_rotation(stack):
    stack.start(
        'rule = [{ regex = "GET /search", hits_per_interval = 3, interval = 600, decision = "deny" }]'
    )
    stack.start_nginx()
    assert [stack.get("/%73earch?q", source="127.0.0.9").status for _ in range(2)] == [200] * 2
    stack.log.rename(f"{stack.log}.1")
    stack.nginx.send_signal(signal.SIGUSR1)
    wait_for(stack.log.exists, "nginx to reopen its log")
    assert [stack.get("/search", source="127.0.0.9").status for _ in range(2)] == [200] * 2
    wait_for(lambda: stack.get(source="127.0.0.9").status == 403, "the denial")
    assert stack.get("/search").status == 200


def test_curl_passes_neither_page_even_with_a_cookie_jar(shipped, tmp_path):
    def curl(host, path):
        words = ["curl", "-sL", "--noproxy", "*", "-b", tmp_path / "jar", "-c", tmp_path / "jar"]
        words += ["-w", "%{http_code}", "--resolve", f"{host}:{shipped.port}:127.0.0.1"]
        return subprocess.run(
            [*words, f"http://{host}:{shipped.port}{path}"], capture_output=True, text=True
        ).stdout

    assert "The origin" in curl("example.test", "/")
    assert [curl("hard.example.test", "/")[-3:] for _ in range(2)] == ["429"] * 2
    assert [curl("example.test", "/wp-admin/")[-3:] for _ in range(2)] == ["401"] * 2


def test_hits_in_a_file_and_in_nginxs_syslog_add_up_and_forged_lines_do_not(stack):
    def line(ip):
        return f"{time.time():.3f} {ip} GET example.test GET /search HTTP/1.1 curl | 200\n".encode()

    port, other_file = stack.free_port(), stack.folder / "other.log"
    syslog = f"syslog:server=127.0.0.1:{port},tag=a_secret_of_ours"
    stack.more_logs = [str(other_file), syslog]
    rule = '{ regex = "GET /search", hits_per_interval = 2, interval = 600, decision = "deny" }'
    stack.start(f'trusted_proxies = ["127.0.0.1"]\nrule = [{rule}]')
    stack.start_nginx(lambda *ports: stack.shipped_config(*ports[:3], syslog))
    for source, tag in [("127.0.0.1", b"nginx"), ("127.0.0.2", b"a_secret_of_ours")] * 3:
        with socket.socket(type=socket.SOCK_DGRAM) as forger:
            forger.bind((source, 0))
            forger.sendto(b"<190>Mar  5 10:00:01 edge %s: %s" % (tag, line("127.0.0.8")), ("127.0.0.1", port))
    assert str(other_file) in stack.web.status()["access_log"]["fault"]
    stack.write_log(line("127.0.0.9"))
    other_file.write_bytes(line("127.0.0.9"))
    assert stack.get("/search", source="127.0.0.9").status == 200
    wait_for(lambda: stack.get(source="127.0.0.9").status == 403, "the denial")
    status = stack.web.status()["access_log"]
    assert (status["refused"], status["junk"], status["fault"], "secret" in status["path"]) == (
        6,
        0,
        None,
        False,
    )
    assert stack.get(source="127.0.0.8").status == 200
