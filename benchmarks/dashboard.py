"""The live page in Chromium: how soon it tells of an attack and of a dead daemon, its size, and its cost."""

import time

from benchmarks.idle import SHIPPED, cpu_seconds
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from inline.lab.traffic.generate import flood_packets
from netns.faults import children, wait_for_spare
from tests.browser import chromium

URL = "http://127.0.0.1:9154/"
SECONDS = 15


def core_share(inline, page):
    pids = [inline.process.pid, *children(inline.process.pid)]
    before = [cpu_seconds(pid) for pid in pids]
    page.wait_for_timeout(1000 * SECONDS)
    return sum(cpu_seconds(pid) - start for pid, start in zip(pids, before, strict=True)) / SECONDS


def seconds_until(page, selector):
    started = time.monotonic()
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector, polling=20)
    return time.monotonic() - started


def measure(lab):
    inline = Inline(lab.gateway, SHIPPED.read_text()).start()
    wait_for_spare(inline)
    packets = list(flood_packets("ntp-reflection", 2000, target=plan.SERVER))
    with lab.gateway.entered(), chromium() as browser:
        page = browser.new_page(bypass_csp=True)  # which would refuse `wait_for_function`
        closed = core_share(inline, page)
        page.goto(URL)
        print(f"Inline uses {closed:.2%} of a core, and {core_share(inline, page):.2%} with the page open")
        with Flood(lab.client, packets, rate=20_000, seconds=30):
            print(f"an attack shows {seconds_until(page, '#attacks a'):.1f} s after its start")
            print(f"the page has {len(page.reload().body()):,} bytes")
        inline.process.kill()
        print(f"a dead daemon shows after {seconds_until(page, 'body.gone'):.1f} s")


if __name__ == "__main__":
    with Lab() as lab:
        measure(lab)
