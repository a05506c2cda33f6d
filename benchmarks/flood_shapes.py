"""How soon, and how well, replay stops each shape of flood: `python -m benchmarks.flood_shapes`."""

import argparse
import tempfile
from pathlib import Path

from inline.columns import columns
from inline.lab.traffic.kinds import FLOOD_KINDS
from tests.replay.floods import Scored, shipped_rules

HEADINGS = ("Kind", "Attacks", "Filtered, ms", "Stopped after 1 s", "Honest lost", "Of", "Named as")


def measure(kind, seeds, rate, seconds):
    """The worst of the seeds, which take each family in turn."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [
            Scored(
                Path(folder),
                kind,
                shipped_rules(),
                seed=seed,
                version=(4, 6)[seed % 2],
                rate=rate,
                seconds=seconds,
            )
            for seed in seeds
        ]
    names = {attack.to_json()["vector"] for run in runs for attack in run.summary.attacks}
    return (
        kind.value,
        "/".join(str(len(run.summary.attacks)) for run in runs),
        round(1000 * max(run.filtered_after() for run in runs)),
        min(run.stopped(since=1) for run in runs),
        sum(run.honest_lost for run in runs),
        sum(run.honest for run in runs),
        "; ".join(sorted(names)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=FLOOD_KINDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rate", type=int, default=30_000)
    parser.add_argument("--seconds", type=int, default=10)
    given = parser.parse_args()
    rows = [
        measure(kind, given.seeds, given.rate, given.seconds) for kind in FLOOD_KINDS if kind in given.kinds
    ]
    print(*columns(HEADINGS, rows), sep="\n")
