"""The order in which the pool does things, with workers and queues that only note what they are told."""

import asyncio
import contextlib
import os
import socket

import pytest

from inline.child import Child, ChildGoneError
from inline.daemon.pool import WorkerPool
from inline.daemon.restart import Inheritance
from inline.errors import InlineError
from inline.kernel.nfqueue import binding
from inline.rules import parse_rules

DNS = parse_rules("[dns]")


class Process:
    """Stands for a `Child`."""

    has_hung = False

    def __init__(self, scene):
        self.pid = len(scene.processes) + 1
        self.ended = asyncio.Event()
        self._scene = scene

    @property
    def is_gone(self):
        return self.ended.is_set()

    async def ask(self, command, within):
        step = f"{self.pid} {type(command).__name__}"
        await asyncio.sleep(0)
        if self.is_gone or step in self._scene.unanswered:
            raise ChildGoneError("no answer")
        self._scene.steps.append(step)

    def share(self, descriptors):
        self._scene.steps.append(f"{self.pid} gets {descriptors}")

    def send(self, _):
        pass

    signal = send

    async def watch(self):
        await self.ended.wait()

    async def reap(self):
        self.ended.set()

    stop = reap


class Scene:
    """Also stands for the old daemon."""

    def __init__(self, monkeypatch):
        self.steps, self.processes, self.links, self.unanswered = [], [], [], set()
        self.pool = WorkerPool(DNS, "fast", lambda *_: None, lambda _: None)
        monkeypatch.setattr(Child, "spawn", self._spawn)
        monkeypatch.setattr(binding, "bind", self._bind)
        monkeypatch.setattr(binding, "set_limit", lambda _, *told: self.steps.append(told))

    def take_steps(self):
        steps, self.steps = self.steps, []
        return steps

    async def settle(self):
        for _ in range(50):
            await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def releasing(self, worker):
        self.steps.append(f"release {worker}")
        yield
        self.steps.append("judging")

    async def _spawn(self, _role):
        self.processes.append(Process(self))
        return self.processes[-1]

    def _bind(self, numbers, _limit):
        self.steps.append(f"bind {numbers}")
        self.links.append(socket.socket(socket.AF_UNIX))
        return self.links[-1]


@pytest.fixture
def play(monkeypatch):
    async def whole(script):
        scene = Scene(monkeypatch)
        await script(scene, scene.pool)
        await scene.pool.stop()
        assert all(each.is_gone for each in scene.processes)
        assert all(each.fileno() == -1 for each in scene.links)

    return lambda script: asyncio.run(whole(script))


def test_an_old_worker_is_released_only_once_its_successor_has_built_its_engine(play):
    async def script(scene, pool):
        used, unused = (socket.socket(socket.AF_UNIX).detach() for _ in range(2))
        await pool.add_spares(DNS)
        with pool.taking_over(scene, Inheritance(queues={5300: used, 5301: unused})):
            await pool.start(DNS)
        taking = [f"1 gets [{used}]", "1 TakeOver", "1 Ping"]
        assert scene.steps == ["1 Ping", "1 Start", "release dns-0", *taking, "judging"]
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(unused)

    play(script)


def test_if_one_worker_cannot_start_no_queue_stays_bound(play):
    async def script(scene, pool):
        scene.unanswered.add("2 TakeOver")
        with pytest.raises(InlineError, match="worker tcp-0 did not start"):
            await pool.start(parse_rules("[dns]\n[tcp]"))
        assert (pool.slots, [each.fileno() for each in scene.links]) == ([], [-1, -1])

    play(script)


def test_a_lost_workers_successor_gets_the_same_socket_and_the_loss_spoils_a_restart(play):
    async def script(scene, pool):
        await pool.start(DNS)
        await pool.require_healthy()
        scene.take_steps()
        scene.processes[0].ended.set()
        await scene.settle()
        assert scene.steps == ["2 Start", f"2 gets [{scene.links[0].fileno()}]", "2 TakeOver", "2 Ping"]
        with pytest.raises(InlineError, match="worker dns-0 failed"):
            await pool.require_healthy()

    play(script)


def test_packets_stop_waiting_for_a_successor_that_cannot_take_over(play):
    async def script(scene, pool):
        await pool.start(DNS)
        scene.unanswered.add("2 TakeOver")
        scene.processes[0].ended.set()
        await scene.settle()
        assert scene.steps.index((5300, binding.Limit(0, fail_open=True))) < scene.steps.index("3 Start")

    play(script)


def test_after_a_failed_restart_the_same_worker_reads_again(play):
    async def script(scene, pool):
        await pool.start(DNS)
        scene.take_steps()
        await pool.pause()
        await pool.release("dns-0")
        await pool.release("tcp-0")  # which only the new rules have
        await pool.resume()
        await scene.settle()
        assert scene.steps == ["1 Release", "1 Resume"]

    play(script)


def test_a_worker_that_will_not_release_is_killed_and_is_not_replaced_while_the_new_daemon_reads(play):
    async def script(scene, pool):
        await pool.start(DNS)
        scene.unanswered.add("1 Release")
        await pool.pause()
        await pool.release("dns-0")
        await scene.settle()
        assert [each.is_gone for each in scene.processes] == [True]
        await pool.resume()
        await scene.settle()
        assert pool.slots[0].process is scene.processes[1]

    play(script)
