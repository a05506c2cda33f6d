"""A whole replay, from files to a summary."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from inline.capture.frame import Frame
from inline.capture.merge import Captures
from inline.capture.pipeline import Traffic
from inline.replay.judge import Judge, Observer
from inline.replay.outputs import Outbox, Outputs
from inline.replay.summary import Summary, summarise
from inline.rules import Rules


def replay(
    captures: Captures | Sequence[Path],
    rules: Rules,
    *,
    parser: str = "fast",
    seed: int = 0,
    observers: Sequence[Observer] = (),
    outputs: Outputs | None = None,
    progress: Callable[[Captures], None] | None = None,
    select: Callable[[list[Frame]], list[Frame]] | None = None,
) -> Summary:
    """The same arguments always give the same summary.

    `progress` is called every few thousand frames. With `select`, only the frames that it returns are judged.
    """
    opened = captures if isinstance(captures, Captures) else Captures(captures)
    with ExitStack() as stack:
        stack.callback(opened.close)
        traffic, judge = Traffic(opened), Judge(rules, parser, seed, list(observers))
        outbox = Outbox(outputs, opened, stack) if outputs and any(outputs) else None
        judge.keeps_slips = bool(outputs and (outputs.accepted or outputs.dropped))
        for arrived, ready in traffic.rounds():
            judge.look_ahead(ready)
            judge.judge_all(select(ready) if select else ready)
            if outbox:
                outbox.push(arrived)
            if progress:
                progress(opened)
        return summarise(traffic, judge, rules)
