"""How soon a flood is notified, and how true its record is after `kill -9` and a restart."""

import time

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from inline.lab.traffic.generate import flood_packets
from netns import forged
from netns.receiver import Receiver

RATE, SECONDS = 10_000, 6
FLOODS = {
    "NTP reflection": ("[floods]\npackets_per_second = 5000", lambda: flood_packets("ntp-reflection", 5000)),
    "SYN flood": ("[tcp]", lambda: forged.segments(RATE * SECONDS)),
    "DNS queries": (
        "dns.requests_per_second = 20",
        lambda: forged.queries(1000, "www.example.test", sources="198.19.5.0/24"),
    ),
}


def measure(rules, packets):
    with Lab() as lab, lab.server.listen("::", 80), lab.server.listen(plan.SERVER.v4, 53, udp=True):
        receiver = Receiver(lab)
        inline = Inline(lab.gateway, f"{rules}\n{receiver.rules}").start()
        with Flood(lab.client, packets, rate=RATE, seconds=SECONDS) as flood:
            detected = receiver.wait_for("attack_started")["attack"]["detected"]
            delay = time.time() - detected
            sent = flood.wait()
        inline.process.kill()
        inline.process.wait()
        attacks = inline.start().json("attacks")
    first = attacks[0]
    return (
        f"{delay:.2f} s",
        len(attacks),
        f"{(first['last_seen'] - first['started']) / SECONDS:.2f}",
        f"{first['peak_packets_per_second'] / (sent / SECONDS):.2f}",
        f"{first['packets'] / sent:.2f}",
    )


def main():
    print(
        "| Flood | Notified after detection | Records | Length | Peak | Packets |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, (rules, packets) in FLOODS.items():
        print("|", " | ".join(map(str, (name, *measure(rules, list(packets()))))), "|", flush=True)


if __name__ == "__main__":
    main()
