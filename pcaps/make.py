"""Writes each case's capture: `python -m pcaps.make`. The rules and the verdicts are written separately.

Packets keep to the first part of each second, so that a live replay on a busy machine judges them in time.
"""

from pathlib import Path
from random import Random

from scapy.layers.inet import IP, fragment

from inline.lab import plan
from inline.lab.stamp import tcp, udp
from inline.lab.traffic import messages
from inline.lab.traffic.exchanges import MICROSECONDS_PER_SECOND, connection, lookup
from inline.lab.traffic.generate import EPOCH, generate, write_capture
from inline.lab.traffic.messages import AAAA, HTTPS, TXT, ZONE, A, Question
from inline.lab.traffic.ordinary import WEB_TALK

VICTIM = "198.19.0.7"
NEIGHBOUR = "198.19.0.200"
BYSTANDER = "198.18.1.1"
GAP = 2000


class Capture:
    def __init__(self):
        self.packets = []
        self._at = EPOCH

    def second(self, number):
        self._at = EPOCH + round(number * MICROSECONDS_PER_SECOND)

    def add(self, *packets):
        for packet in packets:
            self._at += GAP
            self.packets.append((self._at * 1000, packet))

    def ends(self, client, port):
        return (client, 20_000 + len(self.packets)), (plan.SERVER.of(6 if ":" in client else 4), port)

    def exchange(self, client, name, kind, reply):
        question = Question(len(self.packets), f"{name}.{ZONE}", kind)
        return [packet for _, packet in lookup(0, *self.ends(client, 53), question, reply)]

    def connection(self, client):
        """Eight frames, from the SYN to the last ACK."""
        return [packet for _, packet in connection(0, *self.ends(client, 80), WEB_TALK, 0, Random(1))]

    def lookup(self, client, name, kind=A, reply=messages.WWW, times=1):
        """Two frames each time: the query, and then the response."""
        for _ in range(times):
            self.add(*self.exchange(client, name, kind, reply))


def reflection(capture):
    capture.lookup(VICTIM, "large", TXT, messages.LARGE, times=20)
    capture.lookup(NEIGHBOUR, "LaRgE", TXT, messages.LARGE, times=10)
    capture.lookup(BYSTANDER, "large", TXT, messages.LARGE)
    capture.lookup(VICTIM, "www")
    for second in (1, 3):
        capture.second(second)
        capture.lookup(VICTIM, "large", TXT, messages.LARGE, times=2)


def random_subdomain_ipv6(capture):
    for number in range(20):
        capture.lookup(f"2001:db8:8000:{number:x}::1", f"random{number}", A, messages.NO_NAME)
    capture.lookup("2001:db8:8000:100::1", "typo", A, messages.NO_NAME)


def errors(capture):
    for number in range(15):
        capture.lookup(VICTIM, f"refused{number}", A, messages.REFUSAL)
    capture.lookup(VICTIM, "www")


def requests(capture):
    for client in [VICTIM] * 25 + [BYSTANDER] * 5:
        capture.add(capture.exchange(client, "www", A, messages.WWW)[0])


def wildcards(capture):
    for number in range(16):
        capture.lookup(VICTIM, f"a{number}.unlisted")
    for number in range(6):
        capture.lookup(BYSTANDER, f"{'deep.' * number}b{number}.listed")


def byte_budget(capture):
    for number in range(10):
        capture.lookup(VICTIM, f"host{number}", TXT, messages.texts(4, 220, str(number)))


def zones_and_categories(capture):
    for kind in (AAAA, HTTPS) * 3:
        capture.lookup(VICTIM, "www", kind, messages.NO_DATA)
    for number in range(6):
        capture.lookup(VICTIM, f"r{number}.child", A, messages.REFERRAL)
    capture.lookup(VICTIM, "www.busy", times=7)


def lists(capture):
    capture.lookup(NEIGHBOUR, "www", times=6)
    capture.lookup(VICTIM, "www", times=4)
    capture.add(capture.exchange("198.18.66.1", "www", A, messages.WWW)[0])
    capture.add(tcp(*capture.ends("198.18.66.1", 22), "S"))
    capture.lookup("198.18.66.2", "www")


def report_only(capture):
    capture.lookup(VICTIM, "www", times=6)


def fragments(capture):
    for _ in range(4):
        query, response = capture.exchange(VICTIM, "huge", TXT, messages.texts(15, 220))
        whole = IP(response)
        whole.id = len(capture.packets) + 1
        capture.add(query, *map(bytes, fragment(whole, 1480)))


def upstream_answers(capture):
    resolver, upstream = (plan.SERVER.v4, 40_000), (BYSTANDER, 53)
    for number in range(6):
        question = Question(number, "www.elsewhere.test")
        capture.add(*(packet for _, packet in lookup(0, resolver, upstream, question, messages.WWW)))
    for number in range(3):
        capture.add(udp((VICTIM, 53), resolver, Question(number, ZONE, TXT).response(messages.LARGE)))


def nxdomain_surge(capture):
    capture.lookup(BYSTANDER, "www")
    for number in range(5):
        capture.lookup(f"198.19.{number}.1", f"random{number}", A, messages.NO_NAME)
    for number in range(5, 10):
        capture.add(capture.exchange(f"198.19.{number}.1", f"random{number}", A, messages.NO_NAME)[0])
    capture.lookup("198.18.2.2", "www")


def syn_flood(capture):
    capture.add(*capture.connection(BYSTANDER))
    for number in range(20):
        capture.add(tcp(*capture.ends(f"198.19.{number}.1", 80), "S", number))
    capture.add(*capture.connection(BYSTANDER))
    stranger = capture.connection("198.18.2.2")
    capture.add(stranger[0], tcp(*capture.ends(VICTIM, 443), "S"))
    capture.second(1.1)
    capture.add(*stranger)


def drop_packet(capture):
    for number in range(12):
        capture.add(tcp(*capture.ends(f"2001:db8:8000:{number:x}00::1", 443), "S", number))
    capture.add(tcp(*capture.ends(VICTIM, 22), "S"))


def ordinary(capture):
    capture.packets += generate("ordinary", rate=60, seconds=1, seed=2)


CASES = [
    reflection,
    random_subdomain_ipv6,
    errors,
    requests,
    wildcards,
    byte_budget,
    zones_and_categories,
    lists,
    report_only,
    fragments,
    upstream_answers,
    nxdomain_surge,
    syn_flood,
    drop_packet,
    ordinary,
]


def write_all(folder):
    for case in CASES:
        capture = Capture()
        case(capture)
        (folder / case.__name__).mkdir(exist_ok=True)
        write_capture(folder / case.__name__ / "capture.pcap", capture.packets)


if __name__ == "__main__":
    write_all(Path(__file__).parent)
