"""How long each of Inline's own failures is felt: `python -m benchmarks.gaps [WORD...]`, as root."""

import itertools
import sys
import time

from inline.lab.network import Lab
from netns import faults
from netns.probes import PERIOD

ROUNDS = 3
CLOSED, SHORT_QUEUE = {"fail_open": False}, {"queue_length": 128}
MISHAPS = {
    "worker killed": (faults.kill_dns_worker, {}),
    "worker killed, closed": (faults.kill_dns_worker, CLOSED),
    "worker stopped": (faults.stop_dns_worker, {}),
    "daemon killed and restarted": (faults.kill_and_restart_daemon, {}),
    "daemon killed and restarted, closed": (faults.kill_and_restart_daemon, CLOSED),
    "queue overflowing": (faults.overflow_queue, SHORT_QUEUE),
    "queue overflowing, closed": (faults.overflow_queue, SHORT_QUEUE | CLOSED),
    "ruleset flushed": (faults.flush_ruleset, {}),
    "100 reloads": (faults.reload_often, {}),
    "bad reload": (faults.reload_bad_rules, {}),
}


def gaps(mishap, settings, delay):
    """Seconds of lost lookups, of unfiltered flood, and of the transfer's longest pause."""
    with Lab() as lab:
        scene = faults.Scene(lab, **settings)
        faults.wait_for_spare(scene.inline)
        time.sleep(delay)  # so that the rounds meet the daemon's one-second checks at different moments
        start, end = scene.suffer(mishap)
        arrivals = [at for at in scene.transfer.arrivals if start <= at <= end]
        assert scene.transfer.completes() and not scene.firewalled.answered
        return (
            scene.honest.outcomes(start, end).count(False) * PERIOD,
            scene.flood.outcomes(start, end).count(True) * PERIOD,
            max(later - earlier for earlier, later in itertools.pairwise(arrivals)),
        )


def main(words):
    print(f"Worst of {ROUNDS}, in seconds{'':18} lookups lost  flood passed  transfer paused")
    for name, (mishap, settings) in MISHAPS.items():
        if not words or any(word in name for word in words):
            rounds = [gaps(mishap, settings, delay=number / ROUNDS) for number in range(ROUNDS)]
            lost, passed, pause = map(max, zip(*rounds, strict=True))
            print(f"{name:40} {lost:12.3f} {passed:13.3f} {pause:16.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
