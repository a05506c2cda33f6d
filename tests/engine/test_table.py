from ipaddress import IPv4Network, IPv6Network
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from inline.engine.address_set import AddressSet
from inline.engine.table import ABSENT, Table
from inline.engine.ttl_set import TtlSet
from inline.wire.address import address_of


def test_a_table_behaves_as_ordered_dictionaries_do():
    random, table, lanes = Random(1), Table(16, 2), [{}, {}]
    for _ in range(5000):
        key, lane = random.randrange(40) * 16, random.randrange(2)  # two buckets, so the chains are long
        slot = table.find(key)
        assert slot == lanes[0].pop(key, lanes[1].pop(key, ABSENT))
        if slot == ABSENT and table.is_full() and lanes[lane]:
            del lanes[lane][next(iter(lanes[lane]))]
            lanes[lane][key] = table.insert(key, lane)
        elif slot == ABSENT and not table.is_full():
            lanes[lane][key] = table.insert(key, lane)
        elif slot != ABSENT and random.random() < 0.3:
            table.remove(slot)
        elif slot != ABSENT:
            table.touch(slot, lane)
            lanes[lane][key] = slot
        for index, model in enumerate(lanes):
            assert (table.count(index), table.oldest(index)) == (
                len(model),
                next(iter(model.values()), ABSENT),
            )
        assert len({*lanes[0].values(), *lanes[1].values()}) == table.size


def test_a_flood_of_new_keys_cannot_flush_a_valued_one_but_time_can():
    memory = TtlSet("test", 16, 100)
    memory.add(1, 0, valued=True)
    memory.add(2, 0)
    for key in range(10, 1000):
        memory.add(key, 1)
    assert [memory.holds(key, 99) for key in (1, 2, 999)] == [True, False, True]
    assert not memory.holds(1, 100)


NETWORKS = st.builds(IPv4Network, st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 32)), st.just(False))
NETWORKS |= st.builds(
    IPv6Network, st.tuples(st.integers(2**120, 2**128 - 1), st.integers(8, 128)), st.just(False)
)


@given(st.lists(NETWORKS, max_size=8), st.lists(NETWORKS, min_size=1, max_size=4))
def test_an_address_set_holds_what_its_networks_hold(networks, others):
    listed = AddressSet(networks)
    for address in (each[end] for each in networks + others for end in (0, -1)):
        assert listed.holds(address_of(address), address.version) == any(address in each for each in networks)
