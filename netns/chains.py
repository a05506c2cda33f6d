"""Inline's chains in the lab's gateway without the daemon, and a plain reader for their queues."""

import os
import re
import select
import shutil
import threading
from functools import partial

import tomlkit
from netfilterqueue import NetfilterQueue

from inline.kernel.firewall.install import Firewall
from inline.lab import plan
from inline.rules import Rules

DNS_QUEUE = 5300
WITH_COOKIE = bytes(40) + bytes.fromhex("000a0018") + bytes(24)


def rules_of(toml):
    document = tomlkit.parse(toml).unwrap()
    document.setdefault("gateway", {}).setdefault("servers", list(plan.SERVERS))
    return Rules.model_validate(document)


def install(lab, toml="dns.responses_per_second = 5"):
    firewall = Firewall(rules_of(toml))
    with lab.gateway.entered():
        firewall.install()
    return firewall


def ruleset(host):
    """Everything that the firewall's tools show, without comments or counters."""
    saved = "".join(host.run(tool).stdout for tool in ("iptables-save", "ip6tables-save", "ipset list -name"))
    return sorted(re.sub(r"(?m)^#.*\n| \[\d+:\d+\]", "", saved).split("COMMIT\n"))


def take_away_string_match(folder, monkeypatch):
    """From now on, ip6tables-restore is asked for a match that no kernel has in place of `-m string`."""
    tool = folder / "ip6tables-restore"
    tool.write_text(f'#!/bin/sh\nsed "s/-m string/-m absent/" | {shutil.which(tool.name)} "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def tracked(host):
    return int(host.read("/proc/sys/net/netfilter/nf_conntrack_count"))


class Reader:
    """Accepts whatever the queues hold, and keeps the start of each packet by its queue's number."""

    def __init__(self, host, *numbers):
        self.seen = {number: [] for number in numbers or [DNS_QUEUE]}
        with host.entered():
            self._queues = {queue.get_fd(): queue for queue in map(self._bind, self.seen)}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._read)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for queue in self._queues.values():
            queue.unbind()

    @property
    def packets(self):
        return [packet for packets in self.seen.values() for packet in packets]

    def _bind(self, number):
        queue = NetfilterQueue()
        queue.bind(number, partial(self._accept, number), max_len=4096, range=128)
        return queue

    def _accept(self, number, packet):
        self.seen[number].append(packet.get_payload())
        packet.accept()

    def _read(self):
        while not self._stopping.is_set():
            for descriptor in select.select(list(self._queues), [], [], 0.02)[0]:
                self._queues[descriptor].run(block=False)


def exchange(client, server, answer=b"answer", query=b"query"):
    """Whether a query from one socket and the answer from the other both arrive."""
    client.send(query)
    if not (asked := receive(server)):
        return False
    server.sendto(answer, asked[1])
    answered = receive(client)
    return bool(answered) and answered[0] == answer


def receive(sock):
    try:
        return sock.recvfrom(1 << 16)
    except TimeoutError:
        return None


def answered(asker, answerer, address, *, source="", port=53, patience=5, **payloads):
    """Whether a UDP exchange between two hosts works. Give little patience where it should not."""
    with (
        answerer.listen(address, port, udp=True, timeout=patience) as server,
        asker.connect(address, port, source=source, udp=True, timeout=patience) as client,
    ):
        return exchange(client, server, **payloads)


def lost(*hosts_and_address, **options):
    return not answered(*hosts_and_address, patience=0.1, **options)
