import json
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from inline.decisions import schema
from inline.decisions import transaction as transaction_module
from inline.decisions.log import LogEntry, LogSection
from inline.decisions.prefix import BITS, Prefix
from inline.decisions.record import Record
from inline.decisions.store import Store, StoreError
from inline.decisions.transaction import Transaction
from tests.decisions.builders import NOW, manual

RELEASED = Path(__file__).with_name("stores")
MANY = [Record.after(None, manual("block", f"198.18.{n // 256}.{n % 256}"), NOW) for n in range(1500)]
WRITER = """
import sys
from pathlib import Path
from inline.decisions.model import Decision
from inline.decisions.record import Record
from inline.decisions.store import Store

store = Store(Path(sys.argv[1]), print)
for batch in range(200):
    addresses = [f"198.18.{batch}.{host}" for host in range(200)]
    made = [Decision.make(each, "block", now=1, seconds=9, origin="manual") for each in addresses]

    def write(transaction):
        transaction.write(Record.after(None, decision, 1) for decision in made)
        print(batch, flush=True)

    store.transact(write, writing=True)
"""


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def store(tmp_path, warnings):
    return Store(tmp_path, warnings.append, patience=0.05)


def write(store, records, forgotten=()):
    store.transact(lambda transaction: transaction.write(records, forgotten), writing=True)


def read(store):
    return store.transact(Transaction.records, writing=False)


def run_sql(store, statement):
    with closing(sqlite3.connect(store.path, isolation_level=None)) as database:
        database.execute(statement)


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_the_store_of_every_release_opens(store, warnings, version):
    """Each schema version needs a file here, and a file here never changes."""
    shutil.copy(RELEASED / f"version-{version}.db", store.path)
    found = [record._asdict() | {"decision": record.decision.to_json()} for record in read(store)]
    assert found == json.loads((RELEASED / f"version-{version}.json").read_text())
    write(store, MANY[:1])
    assert (len(read(store)), warnings) == (len(found) + 1, [])


def test_a_later_step_upgrades_in_place(store, monkeypatch):
    write(store, MANY[:1])
    monkeypatch.setattr(schema, "STEPS", (*schema.STEPS, ("UPDATE decisions SET reason = 'upgraded'",)))
    monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)
    assert [record.decision.reason for record in read(store)] == ["upgraded"]


def test_a_newer_releases_store_is_left_alone(store):
    write(store, MANY[:1])
    run_sql(store, "PRAGMA user_version = 99")
    before = store.path.read_bytes()
    with pytest.raises(StoreError, match="schema version 99"):
        write(store, MANY[1:2])
    assert store.path.read_bytes() == before


def test_only_its_owner_can_read_it(store):
    write(store, [])
    assert store.path.stat().st_mode & 0o777 == 0o600


def test_an_older_version_neither_replaces_nor_deletes_a_newer_one(store):
    old = MANY[0]
    new = Record.after(old, old.decision, NOW, removed=True)
    write(store, [new])
    write(store, [old], forgotten=[old])
    assert read(store) == [new]


def test_a_reader_can_ask_for_just_what_is_new(store):
    write(store, MANY[:5])
    position = store.transact(Transaction.position, writing=False)
    write(store, MANY[4:7])
    assert store.transact(lambda each: each.records(after=position.serial), writing=False) == MANY[5:7]


def test_a_locked_store_is_an_error_and_not_damage(store):
    write(store, MANY[:1])
    with closing(sqlite3.connect(store.path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="locked"):
            write(store, MANY[1:2])
    assert (read(store), store.repairs) == (MANY[:1], 0)


def test_a_writer_killed_in_a_transaction_leaves_whole_batches(store, warnings):
    command = [sys.executable, "-c", WRITER, store.path.parent]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        for _ in range(4):
            writer.stdout.readline()
        writer.kill()
    assert writer.returncode == -signal.SIGKILL
    batches, stray = divmod(len(read(store)), 200)
    assert batches >= 3
    assert (stray, warnings) == (0, [])


def wipe_a_page(raw):
    row = b"198.18.3.77blockmanual" + MANY[0].changed.to_bytes(8)
    at = raw.index(row) // 4096 * 4096
    return raw[:at] + b"\xff" * 4096 + raw[at + 4096 :]


DAMAGE = {
    "not a database": (lambda raw: b"junk" * 5000, 0),
    "a page in the middle": (wipe_a_page, 1400),
    "cut short": (lambda raw: raw[: len(raw) // 2], 500),
    "an address spoilt": (lambda raw: raw.replace(b"198.18.3.77", b"198.18.3.7x"), 1499),
    "not UTF-8": (lambda raw: raw.replace(b"198.18.3.77", b"198.18.3.7\xff"), 1499),
    "another program's": (lambda raw: raw.replace(b"INLN", b"ELSE", 1), 1500),
}


@pytest.mark.parametrize(("spoil", "fewest_saved"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_kept_and_what_can_be_read_is_saved(store, warnings, spoil, fewest_saved):
    write(store, MANY)
    store.path.write_bytes(damaged := spoil(store.path.read_bytes()))
    saved = read(store)
    assert len(saved) >= fewest_saved
    assert set(saved) <= set(MANY)
    (kept,) = store.path.parent.glob("*damaged*")
    assert kept.read_bytes() == damaged
    assert [kept.name in warning for warning in warnings] == [True]


@pytest.mark.parametrize("seed", range(30))
def test_random_damage_leaves_a_working_store(store, seed):
    chance = random.Random(seed)
    write(store, MANY[:150])
    raw = bytearray(store.path.read_bytes())
    for _ in range(20):
        raw[chance.randrange(100, len(raw))] = chance.randrange(256)
    store.path.write_bytes(raw)
    store.transact(lambda transaction: (transaction.check(), transaction.records()), writing=False)
    write(store, MANY[-1:])
    assert MANY[-1] in read(store)


def test_the_operators_own_blocks_can_be_read_alone(store):
    made = [manual("block", "198.18.0.1", origin="import:a"), manual("block", "198.18.0.2", origin="log")]
    made += [manual("allow", "198.18.0.3"), manual("block", "198.18.0.4", site="*")]
    write(store, [Record.after(None, decision, NOW) for decision in made])
    write(store, [MANY[5]._replace(removed=True), MANY[6]._replace(local=False)])
    ((network, left),) = store.transact(Transaction.own_blocks, writing=False)
    assert (str(network), left) == ("198.18.0.1", pytest.approx(NOW + 100 - time.time(), abs=60))


def test_each_section_of_the_log_has_its_own_room(store, monkeypatch):
    monkeypatch.setattr(transaction_module, "MAX_ENTRIES", 2)

    def work(transaction):
        transaction.log([LogEntry.of(MANY[0].decision, "root", "added", NOW)])
        for at in range(1, 6):
            transaction.log([LogEntry.of(MANY[at].decision, "log", "added", NOW + at)], LogSection.TRAFFIC)
        return [entry.subject for entry in transaction.read_log()]

    assert store.transact(work, writing=True) == ["198.18.0.5", "198.18.0.4", "198.18.0.0"]


def test_the_log_and_the_filters_of_a_damaged_file_are_saved_too(store):
    entry = LogEntry.of(MANY[0].decision, "root", "added", NOW)
    store.transact(lambda each: (each.log([entry]), each.add_filter("{}", 600)), writing=True)
    run_sql(store, "DELETE FROM position")
    write(store, MANY[:1])
    log, filters = store.transact(lambda each: (list(each.read_log()), each.filters()), writing=False)
    assert (store.repairs, log, filters) == (1, [entry], [(1, pytest.approx(600, abs=60), "{}")])


def test_the_log_and_the_filters_of_version_2_open(store):
    shutil.copy(RELEASED / "version-2.db", store.path)
    log, filters = store.transact(lambda each: (list(each.read_log()), each.filters()), writing=False)
    assert [(entry.who, entry.action, entry.subject) for entry in log] == [("root", "added", "203.0.113.7")]
    assert [body for _, _, body in filters] == ['{"protocol": "udp"}']


def test_whatever_lies_inside_a_network_is_found_by_its_text(store):
    chance = random.Random(1)
    numbers = [(4, chance.getrandbits(32)) for _ in range(40)]
    numbers += [(6, sum(chance.choice([0, 0, 1, 0xAB]) << 16 * at for at in range(8))) for _ in range(60)]
    addresses = [Prefix(version, number, BITS[version]) for version, number in numbers]
    write(store, [Record.after(None, manual("block", address), NOW) for address in addresses])

    def missed(transaction):
        for network in (address.widened(chance.randrange(address.length)) for address in addresses * 3):
            found = {record.decision.address for record in transaction.inside([network])}
            yield from (each for each in addresses if network.covers(each) and each not in found)

    assert store.transact(lambda each: list(missed(each)), writing=False) == []
