"""Which of a host's or a network's SYNs the BPF program is given."""

from ipaddress import ip_network

from inline.engine.floods.filter import Match, Spared
from inline.engine.leases import Action, Lease
from inline.kernel.enforcer import Held
from inline.kernel.xdp.layout import service_key
from inline.kernel.xdp.places import places_for

NETWORK = ip_network("198.51.100.0/24")
HIT, QUIET = ("198.51.100.7", 80), ("198.51.100.8", 80)
CARPET = Lease(
    Action.CHALLENGE_SYNS,
    Match(NETWORK, ports=((1, 65535),)),
    3,
    spared=Spared(ports=(QUIET,)),
    services=(HIT,),
)
RANDOM_PORTS = Lease(Action.REFUSE_SYNS, Match(NETWORK), 3, spared=Spared(ports=(HIT, QUIET)))


def fates(*leases, servers=(NETWORK,), apart=(), has_dnat=False):
    places = places_for(map(Held, leases), servers, [*map(ip_network, apart)], has_dnat)
    words = {None: "spared", False: "refused", True: "challenged"}
    return {key: words[taken and taken.may_challenge] for (_, key), taken in places.items()}


def at(network, port=0):
    return service_key(ip_network(network), port)


def test_a_carpet_is_challenged_only_where_a_server_has_answered():
    assert fates(CARPET) == {at(*HIT): "challenged", at(*QUIET): "spared", at(NETWORK, 80): "refused"}


def test_what_one_lease_spares_another_may_list():
    assert (
        fates(CARPET, RANDOM_PORTS) == fates(RANDOM_PORTS, CARPET) == fates(CARPET) | {at(NETWORK): "refused"}
    )


def test_it_covers_neither_strangers_addresses_nor_a_host_with_rules_of_its_own():
    half, own = ip_network("198.51.100.0/25"), "198.51.100.9"
    assert fates(RANDOM_PORTS, servers=[half], apart=[own]) == {
        at(half): "refused",
        **dict.fromkeys((at(own), at(*HIT), at(*QUIET)), "spared"),
    }


def test_behind_dnat_it_is_left_to_the_workers():
    assert fates(CARPET, RANDOM_PORTS, has_dnat=True) == {}
