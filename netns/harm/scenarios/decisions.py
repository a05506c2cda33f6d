"""Honest clients whose allow is not yet in force, is erased, or whose block is stretched."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from inline.lab import plan
from inline.lab.host import wait_for
from netns.blocks import write_list
from netns.clocks import steppable_clock
from netns.harm.scenario import Kind, scenario
from netns.lookups import NEIGHBOUR, look_up
from netns.servers import start_bind

RULES = "dns.responses_per_second = 1\n"
DAYS_60 = 60 * 86400
STORED_ALLOW = "198.18.6.6"


def ask(lab, sources, rate=200):
    return look_up(lab.client, sources, "www.example.test", "A", plan.SERVER.v4, rate=rate), len(sources)


@scenario(Kind.STATE_LOST)
def start_with_long_list(lab, protect):
    """A start with 100,000 stored blocks, while two allowed clients ask 100 times a second"""
    start_bind(lab.server)
    inline = protect(f'{RULES}decisions.allow = ["{NEIGHBOUR.v4}"]')
    if not inline:
        return ask(lab, [NEIGHBOUR.v4, STORED_ALLOW] * 200)
    inline.stop()
    inline.cli("decisions", "import", write_list(lab, 100_000))
    inline.cli("decisions", "add", STORED_ALLOW, "--type", "allow")
    is_loaded = threading.Event()

    def keep_asking():
        rounds = [ask(lab, [NEIGHBOUR.v4, STORED_ALLOW] * 25) for _ in range(400) if not is_loaded.is_set()]
        return tuple(map(sum, zip(*rounds, strict=True)))

    with ThreadPoolExecutor(1) as clients:
        asking = clients.submit(keep_asking)
        try:
            inline.start()
        finally:
            is_loaded.set()
    assert ask(lab, ["198.18.7.7"] * 20)[0] < 20, "a stranger was not limited"
    return asking.result()


@scenario(Kind.STATE_LOST)
def clock_steps_forward(lab, protect):
    """A client has a 30-day allow, and the clock is 60 days ahead for a moment"""
    start_bind(lab.server)
    with steppable_clock(lab.folder) as set_clock:
        if inline := protect(RULES):
            inline.cli("decisions", "add", STORED_ALLOW, "--type", "allow", "--duration", "30d")
            set_clock(DAYS_60)
            wait_for(lambda: "the clock went forward" in inline.process.log, "Inline to see the step")
            inline.cli("decisions", "add", "203.0.113.7")
            set_clock(0)
            inline.cli("reload")
        return ask(lab, [STORED_ALLOW] * 100)


@scenario(Kind.STATE_LOST)
def clock_steps_back(lab, protect):
    """A client has served a 5-second block, during which the clock went back 60 days"""
    start_bind(lab.server)
    with steppable_clock(lab.folder) as set_clock:
        if inline := protect(""):
            inline.cli("decisions", "add", STORED_ALLOW, "--duration", "5s")
            over_at = time.monotonic() + 7  # the decision and the kernel each round up to a second
            set_clock(-DAYS_60)
            wait_for(lambda: "the clock went back" in inline.process.log, "Inline to see the step")
            inline.cli("reload")
            time.sleep(max(0, over_at - time.monotonic()))
        return ask(lab, [STORED_ALLOW] * 100)
