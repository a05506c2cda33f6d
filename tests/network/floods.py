"""Floods. Each is a function of the network, what it is aimed at, and a Random, which sends one packet."""

from inline.wire.packet import ACK, RST, SYN
from tests.network.network import tcp, udp

VICTIMS = 2**26 + 2**25  # the first client of the prefix that services are made to reflect at


def _forged(network, random, port=None):
    return network.client(2**26 + random.randrange(2**26)), port or random.randrange(1024, 65536)


def reflection(network, target, random):
    network.judge(udp(_forged(network, random, 123), (target.end[0], random.randrange(1024, 65536)), 440))


def syn_ack_reflection(network, target, random):
    to = target.end[0], random.randrange(1024, 65536)
    network.judge(tcp(_forged(network, random, 443), to, SYN | ACK, random.randrange(2**32), 1))


def random_ports(network, target, random):
    network.judge(udp(_forged(network, random), (target.end[0], random.randrange(40_000, 65536)), 100))


def carpet(network, target, random):
    to = network.server(random.randrange(1, 255)), random.randrange(40_000, 65536)
    network.judge(udp(_forged(network, random), to, random.randrange(30, 300)))


def forged_requests(network, service, random):
    service.serves(_forged(network, random), random.choice([48, 200]))


def forged_junk(network, service, random):
    service.serves(_forged(network, random, 4444), 48)


def botnet(network, service, random):
    service.serves((network.client(2**26 + 263 * random.randrange(50)), 4444), 200)


def one_socket(network, service, random):
    service.serves((network.client(2**26), 4444), 48, random.randbytes(8))


def ten_hosts(network, service, random):
    service.serves((network.client(2**26 + 263 * random.randrange(10)), random.randrange(1024, 65536)), 48)


def many_sockets(network, service, random):
    service.serves((network.client(2**26 + 263 * random.randrange(250)), 4444), 48, random.randbytes(8))


def _as_victim(network, service, host, port):
    service.serves((network.client(VICTIMS + host), port), 48, b"the same")


def at_a_socket(network, service, random):
    _as_victim(network, service, 1, 4444)


def at_an_address(network, service, random):
    _as_victim(network, service, 1, random.randrange(1024, 65536))


def at_a_prefix(network, service, random):
    _as_victim(network, service, random.randrange(256), random.randrange(1024, 65536))


def at_a_port_of_a_prefix(network, service, random):
    _as_victim(network, service, random.randrange(256), 4444)


def syns(network, server, random):
    server.call(_forged(network, random), random.randrange(2**32))


def repeated_syns(network, server, random):
    if random.random() < 1 / 3:
        syn = _forged(network, random), random.randrange(2**32)
        server.call(*syn)
        for seconds in (1, 2) if network.seconds < 12 else ():
            network.after(seconds, server.call, *syn)


def resets(network, server, random):
    network.judge(tcp(_forged(network, random), server.end, RST, random.randrange(2**32)))


def acks(network, server, random):
    network.judge(
        tcp(_forged(network, random), server.end, ACK, random.randrange(2**32), random.randrange(2**32))
    )


def one_name(network, server, random):
    server.answers((network.client(2**26 + random.randrange(256)), random.randrange(1024, 65536)), b"host1")


def real_names(network, server, random):
    server.answers(_forged(network, random), b"host%d" % random.randrange(100_000))


def random_names(network, server, random):
    server.answers(_forged(network, random), b"%x" % random.getrandbits(48), exists=False)


AT_A_HOST = (reflection, syn_ack_reflection, random_ports, carpet)
REQUESTS = (forged_requests, one_socket, ten_hosts, many_sockets)
OFF_A_SERVICE = (at_a_socket, at_an_address, at_a_prefix, at_a_port_of_a_prefix)
AT_UDP = (botnet, *REQUESTS, *OFF_A_SERVICE)
AT_TCP = (syns, repeated_syns, resets, acks)
AT_DNS = (one_name, real_names, random_names)


def start(network, flood, target, load):
    random = network.random(flood.__name__)
    network.keep_calling(load, lambda: flood(network, target, random), is_honest=False)
