"""A whole replay, from files to a summary."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from inline.capture.frame import Frame
from inline.capture.merge import Captures
from inline.capture.pipeline import Pipeline
from inline.replay.advice import Adviser
from inline.replay.judge import Judge, Observer
from inline.replay.outputs import Outbox, Outputs
from inline.replay.summary import Summary, summarise
from inline.rules import Rules


def replay(
    captures: Captures | Sequence[Path],
    rules: Rules,
    *,
    parser: str = "fast",
    advise: bool = True,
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
        pipeline, judge = Pipeline(opened), Judge(rules, parser, seed, list(observers))
        outbox = Outbox(outputs, opened, stack) if outputs and any(outputs) else None
        judge.keeps_slips = bool(outputs and (outputs.accepted or outputs.dropped))
        adviser, rounds = Adviser(), pipeline.rounds()
        if select:
            rounds = ((arrived, select(ready)) for arrived, ready in rounds)
        for arrived, ready in judge.prepared(rounds):
            judge.judge_all(ready)
            if advise:
                adviser.keep(ready)
            if outbox:
                outbox.push(arrived)
            if progress:
                progress(opened)
        return summarise(pipeline, judge, adviser)
