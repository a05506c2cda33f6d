"""The web layer under `inline run`, with no packet sections, in front of the shipped nginx config."""

import itertools
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from netns.servers import start_nginx
from tests.decisions.kafka.broker import Broker
from tests.web.offline import solution_to
from tests.web.stack import ANY_CERTIFICATE, shipped_config

SCRAPER = {4: ("198.18.7.1", "198.18.7.1"), 6: ("2001:db8:7::1", "2001:db8:7::2")}
NEIGHBOUR = {4: "198.18.7.2", 6: "2001:db8:7:1::1"}


@pytest.fixture
def log(lab):
    """nginx runs on the gateway, and writes a log that only root can read."""
    log = lab.folder / "access.log"
    log.touch(0o600)
    config = shipped_config(80, 8081, 8080, log, lab.folder / f"{lab.gateway.name}-state", https=443)
    config = config.replace("listen 127.0.0.1:", "listen ").replace("listen [::1]:", "listen [::]:")
    start_nginx(lab.gateway, f'{config}\nserver {{ listen 127.0.0.1:8080; return 200 "origin"; }}')
    return log


def visit(lab, source, path="/", cookie="", seconds=20, port=80):
    """The status and the page."""
    gateway = plan.GATEWAY_WAN.of(6 if ":" in source else 4)
    connection = lab.client.connect(gateway, port, source=source, timeout=seconds)
    if port == 443:
        connection = ANY_CERTIFICATE.wrap_socket(connection, server_hostname="example.test")
    with connection:
        connection.sendall(f"GET {path} HTTP/1.0\r\nHost: example.test\r\nCookie: {cookie}\r\n\r\n".encode())
        response = connection.makefile().read()
    return int(response.split()[1]), response


def is_dropped(lab, source, seconds=0.5):
    try:
        visit(lab, source, seconds=seconds)
    except TimeoutError:
        return True
    return False


def test_a_scraper_is_dropped_in_the_kernel_until_its_block_is_lifted(lab, run_inline, log):
    inline = run_inline(f"""
        [http]
        access_log = "{log}"
        rule = [{{ regex = "GET /search", hits_per_interval = 2, interval = 600, decision = "block" }}]
    """)
    for version, (first, second) in SCRAPER.items():
        assert [visit(lab, source, "/search")[0] for source in (first, second, first)] == [200] * 3
        wait_for(lambda source=second: is_dropped(lab, source), "the block")
        assert visit(lab, NEIGHBOUR[version], "/search")[0] == 200
    listed = {(each["address"], each["origin"]) for each in inline.json("decisions", "list")}
    assert listed == {("198.18.7.1", "log"), ("2001:db8:7::/64", "log")}
    assert inline.metric("inline_web_offences_total", origin="log", type="block") == 2

    inline.cli("decisions", "delete", "198.18.7.1")
    wait_for(lambda: visit(lab, "198.18.7.1")[0] == 200, "the gate to hear of it")

    # Nothing is left to hold the port or to answer from stale decisions.
    web = Path(f"/proc/{inline.json('status')['web']['pid']}/cmdline")
    os.kill(inline.process.pid, signal.SIGKILL)
    wait_for(lambda: not web.exists() or not web.read_bytes(), "the web process to end")
    assert visit(lab, NEIGHBOUR[4])[0] == 200


def test_a_protected_page_stays_shut_through_a_reload_a_restart_and_a_stop(lab, run_inline, log):
    def protecting(*paths):
        site = f'{{ names = ["example.test"], protected_paths = {list(paths)} }}'
        return f"http = {{ challenge.max_failures = 0, site = [{site}] }}"

    def statuses(path):
        return {visit(lab, NEIGHBOUR[4], path, port=port)[0] for port in (80, 443)}

    def keep_asking(path):
        seen, deadline = set(), time.monotonic() + 120
        while not done.wait(0.02) and time.monotonic() < deadline:
            seen |= statuses(path)
        return seen | statuses(path)

    inline, done = run_inline(protecting("/wp-admin")), threading.Event()
    with ThreadPoolExecutor() as pool:
        try:
            asking = [pool.submit(keep_asking, path) for path in ("/", "/wp-admin/")]
            inline.write_rules(protecting("/wp-admin", "/added"))
            inline.cli("reload")
            asking.append(pool.submit(keep_asking, "/added"))
            inline.cli("restart")
            assert statuses("/added") == {401}
            inline.stop()
        finally:
            done.set()
    assert [each.result() for each in asking] == [{200}, {401, 503}, {401, 503}]


def test_baskervilles_commands_reach_the_gate_and_its_reports_come_back(lab, run_inline, log):
    solver, bot = "198.18.8.1", "198.18.8.2"
    with lab.gateway.entered():
        broker = Broker()
    inline = run_inline(
        f"{broker.rules}\n[http.challenge]\ndifficulty = 4\nmax_failures = 3\nfailure_interval = 600"
        "\nblock_requests_per_second = 2"
    )
    wait_for(lambda: inline.json("status")["decisions"]["kafka"]["caught_up"], "Kafka")
    broker.command(
        *({"Name": "challenge_ip", "Value": each, "host": "example.test"} for each in (bot, solver))
    )

    page = wait_for(lambda: "data-puzzle" in (page := visit(lab, solver)[1]) and page, "the challenge")
    assert visit(lab, solver, cookie=f"deflect_challenge3={solution_to(page)}")[0] == 200
    assert [visit(lab, bot)[0] for _ in range(4)] == [429, 429, 429, 403]
    assert not is_dropped(lab, bot, seconds=20)
    wait_for(lambda: is_dropped(lab, bot), "the block that its rate earns")

    def reported():
        with lab.gateway.entered():
            reports = broker.read("banjax_report_topic")
        return {(each["name"], each.get("value_ip"), each.get("value_site")) for each in reports}

    expected = [("ip_passed_challenge", solver), ("ip_failed_challenge", bot), ("ip_banned", bot)]
    wait_for(lambda: reported() >= {(*each, "example.test") for each in expected}, "the reports")


def test_a_flood_raises_the_challenge_and_so_does_an_operator(lab, run_inline, log):
    told = lab.folder / "told"
    inline = run_inline(f"""
        decisions.deny = ["198.18.9.66"]
        notify = [{{ command = ["sh", "-c", "cat >> {told}"] }}]
        [http]
        challenge = {{ auto_requests_per_second = 5, auto_hold = 3 }}
        site = [{{ names = ["example.test"], challenge = "auto" }}]
    """)
    regular, stranger = "198.18.9.1", "198.18.9.2"
    cookie = re.search(r"deflect_session=\w+", visit(lab, regular)[1])[0]
    time.sleep(0.3)  # so that this request is no part of the flood
    bots = (visit(lab, f"198.18.10.{n % 200 + 1}", f"/{n}")[0] for n in range(3000))
    assert 429 in itertools.islice(bots, 30)  # the 11th, unless the machine stalls
    assert set(itertools.islice(bots, 200)) == {429}
    assert visit(lab, regular, cookie=cookie)[0] == 200

    wait_for(lambda: told.exists() and "attack_ended" in told.read_text(), "the attack to end")
    (attack,) = inline.json("attacks")
    assert (attack["kind"], attack["target"], attack["dropped"]) == ("http_flood", "example.test", 201)
    assert "attack_started" in told.read_text()
    assert visit(lab, stranger)[0] == 200

    inline.cli("challenge", "example.test", "--duration", "1h")
    wait_for(lambda: visit(lab, stranger)[0] == 429, "the operator's challenge")
    assert (visit(lab, "2001:db8:9::1")[0], visit(lab, regular, cookie=cookie)[0]) == (429, 200)
    assert [each["cause"] for each in inline.json("status")["web"]["challenged"]] == ["operator"]
    inline.cli("challenge", "example.test", "--off")
    wait_for(lambda: visit(lab, stranger)[0] == 200, "its end")

    reference = re.search("<code>(.*)</code>", visit(lab, "198.18.9.66")[1])[1]
    assert "the gate denied 198.18.9.66 (GlobalBlock): decisions.deny" in inline.cli("why", reference).stdout
