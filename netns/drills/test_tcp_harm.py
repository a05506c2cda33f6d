"""No attack, no drop; and bulk traffic stays in the kernel."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import send
from inline.lab.stamp import tcp
from netns import forged, middleboxes
from netns.syn_flood import REQUEST, Arrivals, retransmissions, start_server, strangers, visit

RULES = "[tcp]\nmax_half_open = 32\nsecure_tcp = 3\n"
MEBIBYTE = bytes(1 << 20)
ECN, SYN_DATA_WAS_TAKEN = 8, 32  # among the options of struct tcp_info


def new_socket(host, version):
    with host.entered():
        sock = socket.socket(socket.AF_INET6 if version == 6 else socket.AF_INET)
    sock.settimeout(10)
    return sock


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(4096), b""))


def transfer(sender, receiver, mebibytes):
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(lambda: [sender.sendall(MEBIBYTE) for _ in range(mebibytes)])
        buffer, left = bytearray(len(MEBIBYTE)), mebibytes * len(MEBIBYTE)
        while left:
            size = receiver.recv_into(buffer)
            assert size
            left -= size
        sending.result()


def assert_nothing_dropped(inline):
    assert inline.metric("inline_verdicts_total", verdict="drop") == 0
    assert "syn_" not in inline.process.log


def with_wrong_checksum(segment):
    return segment[:36] + bytes([segment[36] ^ 1]) + segment[37:]


def test_a_gigabyte_queues_under_20_packets(lab, run_inline, version):
    inline = run_inline(RULES)
    with (
        lab.server.listen("::", 443) as listener,
        lab.client.connect(plan.SERVER.of(version), 443, timeout=30) as client,
        listener.accept()[0] as server,
    ):
        transfer(server, client, 512)
        transfer(client, server, 512)
    wait_for(lambda: inline.metric("inline_verdicts_total") >= 5, "the connection to end")
    assert inline.metric("inline_queue_received_packets_total") < 20


def test_ports_used_again_ecn_fast_open_and_24_at_once(lab, run_inline, version):
    for host in (lab.client, lab.server):
        host.sysctl("net.ipv4.tcp_ecn", 1)
        host.sysctl("net.ipv4.tcp_fastopen", 3)
    start_server(lab.server, listen="fastopen=16")
    inline, server = run_inline(RULES), (plan.SERVER.of(version), 80)

    for number in range(120):
        with new_socket(lab.client, version) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((plan.CLIENT.of(version), 20_000 + number % 3))
            wait_for(lambda sock=sock: sock.connect_ex(server) == 0, "the port to be free", 5)
            assert retransmissions(sock) == 0
            sock.sendall(REQUEST)
            assert read_all(sock).endswith(b"hello\n")
    assert visit(lab.client, strangers(1, version) * 24).at_once() == 1
    wait_for(lambda: inline.metric("inline_tcp_handshakes_total", stage="proven") == 144, "every proof", 10)

    fast_opens = 0
    for _ in range(60):
        with new_socket(lab.client, version) as sock:
            sock.setblocking(True)
            sock.sendto(REQUEST, socket.MSG_FASTOPEN, server)
            assert read_all(sock).endswith(b"hello\n")
            fast_opens += bool(
                sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[5] & SYN_DATA_WAS_TAKEN
            )
    assert fast_opens > 32
    assert_nothing_dropped(inline)


def test_a_challenge_is_answered_and_leaves_no_trace_behind_conntrack_a_nat_pool_and_pf(lab, run_inline):
    inline = run_inline("[tcp]\nsyn_challenge = 3")
    with lab.server.listen("::", 443) as listener:
        for number, stranger in enumerate(middleboxes.each_in_turn(lab.client), 1):
            with (
                lab.client.connect(plan.SERVER.v4, 443, source=stranger) as client,
                listener.accept()[0] as server,
            ):
                assert retransmissions(client) == 1
                transfer(server, client, 1)
            wait_for(
                lambda number=number: (
                    inline.metric("inline_verdicts_total", reason="tcp_challenge_answer") == number
                ),
                "the answer",
                5,
            )


def test_only_the_connection_that_was_challenged_goes_without_ecn_and_fast_open(lab, run_inline):
    """Linux leaves both out of a repeated SYN, whatever became of the first."""
    for host in (lab.client, lab.server):
        host.sysctl("net.ipv4.tcp_ecn", 1)
        host.sysctl("net.ipv4.tcp_fastopen", 3)
    start_server(lab.server, listen="fastopen=16")
    run_inline("[tcp]\nsyn_challenge = 3")
    agreed = []
    for _ in range(3):
        with new_socket(lab.client, 4) as sock:
            sock.setblocking(True)
            sock.sendto(REQUEST, socket.MSG_FASTOPEN, (plan.SERVER.v4, 80))
            assert read_all(sock).endswith(b"hello\n")
            agreed.append(
                sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[5] & (ECN | SYN_DATA_WAS_TAKEN)
            )
    assert agreed[1:] == [ECN, ECN | SYN_DATA_WAS_TAKEN]  # the second asks for the cookie


def test_the_kernel_trusts_a_client_for_as_long_as_the_workers_do(lab, run_inline):
    start_server(lab.server)
    run_inline(RULES + "known_good_timeout = 50")
    assert visit(lab.client, strangers(1, 4)).served
    assert 40 <= int(lab.gateway.run("ipset save inline-clients4").stdout.split()[-1]) <= 50


def test_connections_outlive_a_restart_and_an_attack_after_it(lab, run_inline):
    start_server(lab.server)
    inline = run_inline(RULES)
    with lab.server.listen("::", 443) as listener:
        client = lab.client.connect(plan.SERVER.v4, 443, timeout=30)
        server = listener.accept()[0]
        assert inline.stop() == 0
        transfer(client, server, 32)
        inline.start()
        send(lab.client, forged.segments(200, port=443))
    with client, server:
        wait_for(lambda: ",tcp:443" in lab.gateway.run("ipset save inline-strays4").stdout, "the attack")
        transfer(client, server, 32)
        transfer(server, client, 32)


def test_replies_routed_around_the_gateway(lab, run_inline, version):
    start_server(lab.server)
    middleboxes.route_replies_around(lab)
    arrivals, inline = Arrivals(lab.server), run_inline(RULES + "syn_proxy = 1")
    assert visit(lab.client, strangers(100, version), over=1).at_once() == 1
    wait_for(lambda: inline.metric("inline_tcp_services", condition="asymmetric"), "the route to be found")
    assert inline.process.log.count("do not cross this gateway") == 1
    assert inline.metric("inline_verdicts_total", verdict="drop") == 0
    assert inline.metric("inline_tcp_services", condition="alert") == 0

    send(lab.client, forged.segments(1000, plan.SERVER.of(version)), rate=10_000)
    wait_for(lambda: inline.metric("inline_attacks"), "the attack to be declared")
    assert visit(lab.client, strangers(10, version)).within(3) == 1
    assert 32 <= arrivals.count() <= 32 + 1  # and perhaps a probe


@pytest.mark.parametrize("symmetric", [False, True])
def test_forged_handshakes_fake_another_route_unless_the_rules_deny_it(lab, run_inline, symmetric):
    start_server(lab.server)
    inline = run_inline(f"{RULES}syn_proxy = 1\nsymmetric = {str(symmetric).lower()}")
    for port in range(4000, 4003):
        ends = ("198.19.0.7", port), (plan.SERVER.v4, 80)
        # No server answers a segment whose checksum is wrong.
        send(lab.client, [with_wrong_checksum(each) for each in (tcp(*ends, "S", 1), tcp(*ends, "A", 2, 9))])
    time.sleep(1.5)  # Inline waits for late replies before it concludes
    send(lab.client, forged.segments(1000), rate=10_000)
    wait_for(lambda: inline.metric("inline_attacks"), "the attack to be declared")
    assert inline.metric("inline_tcp_services", condition="asymmetric") == (not symmetric)
    assert (",tcp:80" in lab.gateway.run("ipset save inline-synproxy4").stdout) == symmetric
