import asyncio

from inline import tasks
from inline.errors import InlineError
from inline.throttle import MAX_KEYS, Throttle


def test_throttle_allows_a_burst_and_then_one_in_each_period():
    throttle = Throttle(10, burst=2)
    assert [now for now in (0, 0, 0, 9, 10, 11, 20, 99, 99, 99) if throttle.allows("a", now)] == [
        0,
        0,
        10,
        20,
        99,
        99,
    ]
    assert throttle.allows("b", 99)


def test_throttle_forgets_its_oldest_key_when_it_is_full():
    throttle = Throttle()
    assert all(throttle.allows(key, 0) for key in range(MAX_KEYS + 1))
    assert not throttle.allows(1, 0)
    assert throttle.allows(0, 0)


def test_repeated_work_outlives_its_faults_and_logs_each_once(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "RETRY_SECONDS", 0)
    faults = [InlineError("disk full"), InlineError("disk full"), KeyError(1), KeyError(2)]

    async def main():
        recovered = asyncio.Event()

        async def work():
            if faults:
                raise faults.pop(0)
            recovered.set()

        task = tasks.repeat(work, 0)
        await asyncio.wait_for(recovered.wait(), 30)
        task.cancel()

    asyncio.run(main())
    assert [(record.message[:9], bool(record.exc_info)) for record in caplog.records] == [
        ("disk full", False),
        ("a bug in ", True),
    ]
