"""Keeps a worker at every queue, and speaks to them all as one."""

import asyncio
import contextlib
import functools
import logging
import secrets
import signal
import time
from collections.abc import Callable, Iterable
from typing import Any

from inline.daemon import turns  # noqa: F401  (declares a metric that the workers report)
from inline.daemon.stats import Ledger
from inline.daemon.worker_process import HUNG_SECONDS, WorkerGoneError, WorkerProcess
from inline.daemon.worker_slot import Post
from inline.daemon.worker_socket import Message
from inline.errors import InlineError
from inline.kernel.firewall.install import queue_numbers
from inline.kernel.nfqueue.counters import queue_counters
from inline.metrics import Reading
from inline.rules import Rules

START_SECONDS = 60
ANSWER_SECONDS = 0.5
# A worker that keeps failing is restarted ever more slowly, until one has lasted this long.
SETTLED_SECONDS = 5
RESTART_DELAYS = (0, 0, 0, 0.5, 1, 2, 5)

log = logging.getLogger(__name__)


class Crew:
    def __init__(
        self,
        rules: Rules,
        parser: str,
        on_beat: Callable[[Post, Message], None],
        on_loss: Callable[[Post], None],
    ) -> None:
        self.posts: list[Post] = []
        self._rules = rules
        self._parser = parser
        self._on_beat = on_beat
        self._on_loss = on_loss
        self._seed = secrets.randbits(63)  # one for all, so that a key means the same in every worker
        self._ledger = Ledger()
        self._keepers: dict[Post, asyncio.Task[None]] = {}
        self._spare: WorkerProcess | None = None
        self._dns_is_tracked = True

    async def hire(self, rules: Rules) -> None:
        """Bind every queue that these rules need and that is not bound yet; on a fault, none of them."""
        bound = {post.queue for post in self.posts}
        posts = [
            Post(kind, index, queue)
            for kind, queues in queue_numbers(rules).items()
            for index, queue in enumerate(queues)
            if queue not in bound
        ]
        results = await asyncio.gather(*(self._fill(post, rules) for post in posts), return_exceptions=True)
        if faults := [result for result in results if result is not None]:
            await asyncio.gather(*map(self._release, posts))
            raise faults[0]
        self.posts += posts
        self._keepers |= {post: asyncio.create_task(self._keep(post)) for post in posts}

    async def apply(self, rules: Rules) -> None:
        """Give the workers new rules, and dismiss those that the rules leave without work."""
        needed = {queue for queues in queue_numbers(rules).values() for queue in queues}
        await self.dismiss([post for post in self.posts if post.queue not in needed])
        self._rules = rules

        async def hand_over(post: Post) -> None:
            # One that does not answer is replaced, and its successor starts with these rules.
            with contextlib.suppress(WorkerGoneError):
                if post.process:
                    await post.process.ask("apply", HUNG_SECONDS, rules=post.share_of(rules))

        await asyncio.gather(*map(hand_over, self.posts))

    def set_tracking(self, dns_is_tracked: bool) -> None:
        self._dns_is_tracked = dns_is_tracked
        for post in self.posts:
            if post.process and post.is_up:
                post.process.tell("tracking", dns_is_tracked=dns_is_tracked)

    async def dismiss(self, posts: list[Post]) -> None:
        keepers = [self._keepers.pop(post) for post in posts]
        self.posts = [post for post in self.posts if post not in posts]
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)
        await asyncio.gather(*map(self._release, posts))
        if not self.posts and (spare := self._spare):
            self._spare = None
            await spare.kill()

    async def stop(self) -> None:
        await self.dismiss(self.posts)

    async def keep_a_spare(self) -> None:
        """A process that has done its imports takes over a queue in a fraction of the time."""
        if self.posts and (self._spare is None or self._spare.is_gone):
            if dead := self._spare:
                await dead.kill()
            self._spare = await WorkerProcess.spawn()

    async def ask_all(self, name: str, within: float = ANSWER_SECONDS, **arguments: Any) -> dict[Post, Any]:
        """The answers of those who gave one in time."""
        answers = {}

        async def ask(post: Post, process: WorkerProcess) -> None:
            with contextlib.suppress(WorkerGoneError):
                answers[post] = await process.ask(name, within, **arguments)

        await asyncio.gather(*(ask(post, post.process) for post in self.posts if post.process and post.is_up))
        return answers

    async def roll_call(self, *, readings: bool) -> dict[Post, int]:
        """How many packets each queue has taken in, for each one whose figure is certain just now."""
        taken = {post: post.taken(0) for post in self.posts if post.process is None}
        for post, report in (await self.ask_all("report", readings=readings)).items():
            if post.is_up:
                taken[post] = post.taken(report["received"] + report["waiting"])
                post.received = max(post.received, report["received"])
                if readings:
                    self._ledger.update(post.name, _as_readings(report["readings"]))
        return taken

    def readings(self) -> list[Reading]:
        counters = queue_counters() if self.posts else {}
        readings = self._ledger.readings()
        for post in self.posts:
            post.read_kernel(counters.get(post.queue))
            readings += post.readings(self._rules)
        return readings

    async def _fill(self, post: Post, rules: Rules | None = None) -> None:
        spare, self._spare = self._spare, None
        process = post.process = spare if spare and not spare.is_gone else await WorkerProcess.spawn()
        process.on_beat = functools.partial(self._hear_beat, post, process)
        process.signal(signal.SIGCONT)  # whatever stopped the last worker may have stopped the spare too
        share = post.share_of(rules or self._rules)
        assignment = {"kind": post.kind, "number": post.queue, "seed": self._seed, "parser": self._parser}
        try:
            await process.ask("start", START_SECONDS, rules=share, **assignment)
        except WorkerGoneError as error:
            raise InlineError(f"worker {post.name} did not start: {error}") from None
        post.is_up = True
        self.set_tracking(self._dns_is_tracked)

    async def _keep(self, post: Post) -> None:
        failures = 0
        while True:
            if post.process and post.is_up:
                since = time.monotonic()
                await post.process.watch()
                failures = 0 if time.monotonic() - since > SETTLED_SECONDS else failures + 1
                await self._bury(post, post.process)
            await asyncio.sleep(RESTART_DELAYS[min(failures, len(RESTART_DELAYS) - 1)])
            try:
                await self._fill(post)
                log.info("worker %s is judging again", post.name)
            except InlineError as error:
                log.error("worker %s could not be replaced: %s", post.name, error)
                failures += 1
                await self._release(post)

    async def _bury(self, post: Post, process: WorkerProcess) -> None:
        cause = "crashed" if process.is_gone else "hung"
        post.restarts[cause] += 1
        post.read_kernel(queue_counters().get(post.queue))
        self._vacate(post)
        ending = await asyncio.shield(process.kill())
        fault = f"was silent for {HUNG_SECONDS:g} s, and has been killed" if cause == "hung" else ending
        log.error("worker %s (process %d) %s; starting another", post.name, process.pid, fault)

    async def _release(self, post: Post) -> None:
        if process := post.process:
            await (process.stop() if post.is_up else process.kill())
        self._vacate(post)

    def _vacate(self, post: Post) -> None:
        post.vacate()
        self._ledger.retire(post.name)
        self._on_loss(post)

    def _hear_beat(self, post: Post, process: WorkerProcess, beat: Message) -> None:
        if post.process is not process:
            return
        post.received = beat["received"]
        if beat["news"]:
            for other in self.posts:
                if other is not post and other.process:
                    other.process.tell("hear", news=beat["news"])
        self._on_beat(post, beat)


def _as_readings(rows: Iterable[tuple[str, list[str], float]]) -> list[Reading]:
    return [Reading(metric, tuple(labels), value) for metric, labels, value in rows]
