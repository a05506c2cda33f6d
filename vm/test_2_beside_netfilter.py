"""The second boot, continued: parts of netfilter that only a full kernel has."""

from concurrent.futures import ThreadPoolExecutor

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.stamp import udp
from netns import middleboxes
from netns.syn_flood import behind_a_firewall
from vm.machine import ask, log, run, wait_for, write_rules


def answers():
    # Not the chains' own counters, which start afresh when Inline adapts to a new firewall.
    return ask("status")["reasons"].get("tcp_challenge_answer", 0)


def test_this_kernels_conntrack_lets_a_client_answer_the_challenge_and_then_hear_the_server(gateway):
    write_rules("[tcp]\nsyn_challenge = 3\nsyn_retry = 0\n")
    run("systemctl reload-or-restart inline")
    page = bytes(300_000)  # beyond a window that conntrack would take for unscaled
    with gateway.server.listen("::", 80, timeout=20) as listener, ThreadPoolExecutor() as pool:
        for stranger in middleboxes.each_in_turn(gateway.client):
            before = answers()
            client = gateway.client.connect(plan.SERVER.v4, 80, source=stranger, timeout=20)
            with client, listener.accept()[0] as accepted:
                pool.submit(accepted.sendall, page)
                assert client.makefile("rb").read(len(page)) == page
            wait_for(lambda before=before: answers() > before, "the answer to be counted")


def test_a_first_time_client_answers_the_challenge_behind_dnat_and_a_firewall(gateway):
    """Here the kernel tells the worker what each packet was addressed to before DNAT."""
    write_rules("[tcp]\nsyn_challenge = 3\nsyn_retry = 0\n")
    run("systemctl reload-or-restart inline")
    try:
        with gateway.server.listen("::", 80) as listener:
            for public, stranger in zip(behind_a_firewall(gateway), plan.CLIENT, strict=True):
                before = answers()
                with gateway.client.connect(public, 80, timeout=20), listener.accept()[0] as accepted:
                    assert accepted.getpeername()[0].endswith(stranger)
                wait_for(lambda before=before: answers() > before, "the answer to be counted")
    finally:
        for chain in ("INPUT", "FORWARD", "OUTPUT"):
            gateway.gateway.iptables(f"-P {chain} ACCEPT")
        for flushed in ("-F", "-t nat -F", "-t mangle -D PREROUTING -m conntrack --ctstate INVALID -j DROP"):
            gateway.gateway.iptables(flushed)


def test_a_flow_that_a_flowtable_carries_past_inline_is_a_fault(gateway):
    table = """table inet fast { flowtable both { hook ingress priority 0; devices = { wan, lan }; }
        chain forward { type filter hook forward priority 0; meta l4proto udp flow add @both; }; }"""
    gateway.gateway.run("nft -f -", input=table)
    try:
        with (
            gateway.server.listen(plan.SERVER.v4, 9, udp=True, timeout=60) as server,
            gateway.client.connect(plan.SERVER.v4, 9, udp=True) as client,
            Flood(
                gateway.client, [udp(client.getsockname(), server.getsockname(), b"")], rate=100, seconds=120
            ),
        ):
            server.sendto(b"answer", server.recvfrom(512)[1])
            wait_for(lambda: "fault: bypassed" in log(), "the fault")
    finally:
        run("nft delete table inet fast")
