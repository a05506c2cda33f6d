"""The live page of a real daemon, in a real browser."""

import http.client
import time
from contextlib import closing

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.traffic.generate import flood_packets
from netns.faults import status
from tests.browser import PHONE, chromium, overflowing

PAGE = ("127.0.0.1", 9154)
RULES = "[floods]\npackets_per_second = 300\n[dashboard]\n"


def get(lab, path="/", host="localhost:9154", method="GET"):
    with closing(http.client.HTTPConnection(*PAGE)) as connection:
        connection.sock = lab.gateway.connect(*PAGE, timeout=30)
        connection.request(method, path, headers={"Host": host})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_an_open_page_shows_an_attack_answers_why_and_tells_when_the_daemon_is_gone(lab, run_inline):
    inline = run_inline(RULES)
    wait_for(lambda: status(inline)["dashboard"], "the page")
    with lab.gateway.entered(), chromium() as browser:
        page, errors, loads = browser.new_page(viewport=PHONE), [], []
        page.on("pageerror", errors.append)
        page.on("load", lambda _: loads.append(1))
        page.goto(status(inline)["dashboard"]["url"])
        assert page.inner_text("h1:visible") == "No attack"
        page.fill("input", f" {plan.SERVER.v4} ")

        with (
            lab.server.listen("::", 7, udp=True) as server,
            lab.client.connect(plan.SERVER.v4, 7, udp=True) as client,
        ):
            for _ in range(600):
                client.send(b"hello")
                server.sendto(*server.recvfrom(100))
                if page.title().startswith("Clients are being served"):
                    break
                page.wait_for_timeout(50)
        assert "udp 7, answering" in page.inner_text("#services")

        packets = list(flood_packets("ntp-reflection", 2000, target=plan.SERVER))
        with Flood(lab.client, packets, rate=2000, seconds=120):
            page.wait_for_selector(f"#attacks a:text('NTP reflection on {plan.SERVER.v4}')")
            page.wait_for_selector("path.dropped")
            page.wait_for_selector("#defences code:text('source ports 123')")
            page.click("button")
            page.wait_for_selector("pre:has-text('under way: NTP reflection')")
            assert overflowing(page) == []
            assert "Attack report" in get(lab, page.get_attribute("#attacks a", "href"))[1]

        inline.process.kill()
        page.wait_for_selector("h1:visible:text('Inline does not answer')")
        inline.start()
        page.wait_for_selector("#gone", state="hidden")
        assert "crashed or was killed" in page.inner_text(".warnings")
        assert (errors, loads) == ([], [1])


def test_a_taken_port_stops_nothing_and_the_page_answers_only_to_its_own_names(lab, run_inline):
    with lab.gateway.listen(*PAGE):
        inline = run_inline(RULES)
        wait_for(lambda: "goes on without its live page" in inline.process.log, "the warning")
        assert inline.cli("status").stdout.splitlines()[1].startswith("ATTENTION  the live page is off")
    wait_for(lambda: not status(inline)["dashboard"]["problem"], "the port")

    assert [get(lab, host=host)[0] for host in ("LocalHost", "127.0.0.1:8000", "[::1]:9154")] == [200] * 3
    for host in ("example.test", "localhost.example.test:9154", "127.0.0.1.example.test", ""):
        assert get(lab, host=host)[0] == get(lab, "/why?address=192.0.2.7", host)[0] == 403
    assert get(lab, method="POST")[0] == 405
    started = time.monotonic()
    assert get(lab, "/why?address=%3Cb%3E") == (
        400,
        "<b>: is not an IP address, a network or the name of a [[host]]\n",
    )
    assert get(lab, "/attacks/../running")[0] == 404
    assert time.monotonic() - started >= 0.5  # questions are paced

    inline.write_rules("[floods]")
    inline.cli("reload")
    wait_for(lambda: status(inline)["dashboard"] is None, "the page to close")
    with pytest.raises(ConnectionRefusedError):
        get(lab)


@pytest.mark.long
def test_the_page_is_back_after_a_restart(lab, run_inline):
    inline = run_inline(RULES)
    inline.cli("restart")
    assert wait_for(lambda: status(inline)["dashboard"], "the page")["problem"] is None
    assert get(lab)[0] == 200
