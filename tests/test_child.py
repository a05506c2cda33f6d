"""Supervision, with real child processes that need no privileges."""

import asyncio
import dataclasses
import json
import os
import signal

import pytest

from inline import child as supervision
from inline.child import START_SECONDS, Child, ChildGoneError, Role, keep_running
from inline.errors import InlineError

ROLE = Role("stand-in", "tests.stand_in_child", json.loads, hung_seconds=30, max_bytes=4 << 20)


async def start(**changes):
    child = await Child.spawn(dataclasses.replace(ROLE, **changes))
    await child.ask(("echo", None), START_SECONDS)
    return child


def run(scene, **changes):
    """What the scene returns, and how the child ended."""

    async def whole():
        child = await start(**changes)
        try:
            result = await scene(child)
        finally:
            ending = await child.reap()
        return result, ending

    return asyncio.run(whole())


def test_each_question_gets_its_own_answer_however_long():
    long = "x" * (1 << 20)

    async def scene(child):
        commands = [("echo", long), ("pieces", [[1, 2], [], [3]]), ("echo", 7), ("refuse", "no\x1b[2J")]
        return await asyncio.gather(*(child.ask(each, 60) for each in commands), return_exceptions=True)

    (*answers, refusal), _ = run(scene)
    assert answers == [long, [1, 2, 3], 7]
    assert (type(refusal), str(refusal).isprintable(), str(refusal)[:2]) == (InlineError, True, "no")


def test_a_death_fails_the_open_questions_and_its_last_words_are_logged(caplog):
    async def scene(child):
        with pytest.raises(ChildGoneError, match="the stand-in ended"):
            await child.ask(("exit", "out of luck"), 60)
        return child.pid

    pid, ending = run(scene)
    assert (ending, caplog.messages) == ("exited with status 3", [f"stand-in {pid}: out of luck"])


def test_a_stopped_child_counts_as_hung_and_is_killed():
    async def scene(child):
        child.signal(signal.SIGSTOP)
        await child.watch()
        assert child.has_hung
        return child.pid

    pid, ending = run(scene, hung_seconds=0.3)
    assert ending == "hung: it was silent for 0.3 s, and has been killed"
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_slow_command_is_no_hang_whether_or_not_an_answer_is_awaited():
    async def scene(child):
        watching = asyncio.create_task(child.watch())
        child.send(("sleep", 1))
        answer = await child.ask(("sleep", 1), 60)
        watching.cancel()
        return answer

    assert run(scene, hung_seconds=0.4) == ("done", "was ended by signal 9")


@pytest.mark.parametrize(("command", "silent"), [(("stop", None), 0.3), (("sleep", 100), 0.6)])
def test_a_command_that_is_stopped_or_never_ends_is_a_hang(monkeypatch, command, silent):
    async def scene(child):
        monkeypatch.setattr(supervision, "START_SECONDS", 0.5)
        child.send(command)
        await child.watch()

    assert run(scene, hung_seconds=0.3)[1] == f"hung: it was silent for {silent} s, and has been killed"


def test_time_that_the_supervisor_spends_on_a_beat_is_not_the_childs_silence():
    async def scene(child):
        busy = asyncio.Event()

        async def slow_disk(beat):
            busy.set()
            await asyncio.sleep(60)

        child.on_beat = slow_disk
        await busy.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(child.watch(), 0.8)

    assert run(scene, hung_seconds=0.1)[1] == "was ended by signal 9"


def test_pieces_that_add_up_to_too_much_break_the_protocol():
    async def scene(child):
        with pytest.raises(ChildGoneError, match="breaks the protocol"):
            await child.ask(("pieces", [["x" * 400]] * 3), 60)

    assert run(scene, max_bytes=1000)[1] == "sent a message that breaks the protocol"


def test_a_child_that_is_behind_misses_offers_but_is_given_up_before_it_misses_a_command():
    async def scene(child):
        for _ in range(2 * supervision.MAX_UNSENT_COMMANDS):
            child.offer(("echo", 0))
        assert await child.ask(("echo", 1), 60) == 1
        for _ in range(supervision.MAX_UNSENT_COMMANDS + 1):
            child.send(("echo", 0))
        await child.watch()

    assert run(scene)[1] == "stopped taking commands"


def test_replacements_are_tried_ever_more_slowly_until_one_starts(monkeypatch, caplog):
    monkeypatch.setattr(supervision, "RESTART_DELAYS", (0, 0.001, 0.002, 0.003))
    pauses, real_sleep = [], asyncio.sleep

    async def sleep(seconds):
        pauses.append(seconds)
        await real_sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", sleep)

    async def scene(first):
        refusals, replaced = ["port in use"] * 3, asyncio.Future()

        async def replace():
            if refusals:
                raise InlineError(refusals.pop())
            replaced.set_result(await start())
            return replaced.result()

        keeper = asyncio.create_task(keep_running(first, Child.reap, replace))
        first.signal(signal.SIGKILL)
        second = await replaced
        keeper.cancel()
        answer = await second.ask(("echo", "here"), 60)
        await second.reap()
        return answer

    assert run(scene) == ("here", "was ended by signal 9")
    assert [pause for pause in pauses if pause] == [0.001, 0.002, 0.003, 0.003]
    assert caplog.messages == ["port in use"] * 3
