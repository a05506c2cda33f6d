"""DNS clients that share a prefix with each other, or with a flood."""

from inline.lab import plan
from netns.harm.scenario import Kind, scenario
from netns.lookups import look_up
from netns.servers import start_bind

RULES = "[dns]\nresponses_per_second = 20\nbytes_per_second = 100000\n"


@scenario(Kind.SHARED_PREFIX, quick=True)
def nat64_clients(lab, protect):
    """250 networks behind NAT64 each ask twice for one name; two workers"""
    start_bind(lab.server)
    protect("gateway.workers = 2\n" + RULES)
    sources = [f"{prefix}198.18.{n}.7" for n in range(250) for prefix in ("64:ff9b::", "64:ff9b:1::")]
    return look_up(lab.client, sources, "www.example.test", "A", plan.SERVER.v6, rate=1000), len(sources)
