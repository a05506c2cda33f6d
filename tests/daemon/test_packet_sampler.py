import base64

from inline.daemon.packet_sampler import PIECE_BYTES, QueueSampler


class Tap:
    """Samples as the queue does."""

    wanted = 0

    def __init__(self):
        self.taken = []

    def start_sample(self, count):
        self.wanted, self.taken = count, []

    def take_sample(self):
        taken, self.wanted, self.taken = self.taken, 0, []
        return taken

    def carry(self, times, size=1, limited=False):
        self.taken += [(at, bytes(size), size, limited) for at in times][: self.wanted - len(self.taken)]


def pieces(sampler):
    return [sampler.next_piece() for _ in iter(lambda: bool(sampler.finished), False)]


def test_a_glance_from_top_takes_nothing_from_the_evidence():
    tap = Tap()
    sampler = QueueSampler(tap)
    sampler.request(ticket=1, count=6, deadline=100, now=0)
    tap.carry([1, 2])
    sampler.request(ticket=2, count=50, deadline=20, now=10)
    tap.carry([11, 12])
    sampler.collect(20)
    tap.carry([21, 22, 23])
    sampler.collect(30)
    times = {piece.ticket: [row[0] for row in piece.packets] for piece in pieces(sampler)}
    assert times == {1: [1, 2, 11, 12, 21, 22], 2: [11, 12]}
    assert tap.wanted == 0


def test_evidence_waits_for_limited_packets_and_takes_no_others():
    tap = Tap()
    sampler = QueueSampler(tap)
    sampler.request(ticket=1, count=3, deadline=100, now=0, only_limited=True)
    for now in (10, 20, 30):
        tap.carry([now - 2], limited=True)
        tap.carry([now - 1])
        sampler.collect(now)
    assert [row[0] for piece in pieces(sampler) for row in piece.packets] == [8, 18, 28]


def test_large_sample_goes_up_whole_in_small_pieces():
    tap = Tap()
    sampler = QueueSampler(tap)
    sampler.request(ticket=1, count=100, deadline=100, now=0)
    tap.carry(range(100), size=4096)
    sampler.collect(1)
    sent = pieces(sampler)
    sizes = [sum(len(base64.b64decode(row[1])) for row in piece.packets) for piece in sent]
    assert sum(sizes) == 100 * 4096 and max(sizes) <= PIECE_BYTES
    assert [piece.more for piece in sent] == [True, True, True, False]
