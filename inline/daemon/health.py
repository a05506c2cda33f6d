"""Finds the faults that show in the daemon's own counters: lost workers, overload, damage, and a crash."""

import asyncio
import contextlib
import os
from pathlib import Path

from inline.daemon.dataplane import Dataplane
from inline.daemon.faults import Faults
from inline.decisions.service import DecisionService
from inline.units import time_text
from inline.web.service import WebService

LINGER_SECONDS = 60  # so that `status` and a scrape still show a fault that was soon mended
OVERLOAD_PACKETS = 20  # unjudged since the last check; the count is a difference, and can be off by a few
LEAST_FREE_BYTES = 64 * 1024
RUNNING_FILE = "running"


class Health:
    def __init__(self, dataplane: Dataplane, decisions: DecisionService, web: WebService) -> None:
        self._dataplane = dataplane
        self._decisions = decisions
        self._web = web
        self._counts: dict[tuple[str, str], int] = {}

    async def check(self) -> None:
        dataplane, web = self._dataplane, self._web.status()
        for slot in dataplane.pool.slots:
            passed, dropped = (
                self._growth(slot.name, fate, slot.unjudged[fate]) for fate in ("passed", "dropped")
            )
            if self._growth(slot.name, "restarts", slot.restarts.total()) or not slot.process:
                state = "has been replaced" if slot.process else "is down"
                self._report("worker_down", f"worker {slot.name} failed, and {state}", slot.name)
            elif passed + dropped >= OVERLOAD_PACKETS:
                fate = "pass unjudged" if passed else "are dropped unjudged"
                advice = "raise gateway.workers, or ask the upstream for help"
                self._report(
                    "overloaded", f"worker {slot.name} cannot keep up, so packets {fate}; {advice}", slot.name
                )
        if self._growth("", "repairs", dataplane.repairs) or not dataplane.is_intact:
            state = "they have been put back" if dataplane.is_intact else "they are not back yet"
            self._report("chains_changed", f"another program changed Inline's chains, and {state}")
        if web and self._growth("web", "restarts", web["restarts"]):
            self._report(
                "gate_down",
                "the web process failed, and " + ("has been replaced" if web["up"] else "is down"),
            )
        if fault := self._decisions.status()["kernel_fault"]:
            self._report("blocks_not_applied", f"decisions do not reach the kernel: {fault}")
        dataplane.faults.expire()

    async def check_disk(self, state_dir: Path) -> None:
        """A full disk is a fault before anything has failed to be saved on it."""
        dataplane = self._dataplane
        if cause := (
            await asyncio.to_thread(_disk_fault, state_dir)
            or dataplane.attacks.store_fault
            or dataplane.drops.store_fault
            or dataplane.pool.saved.fault
            or self._decisions.status()["store_fault"]
        ):
            dataplane.faults.report("not_saved", f"packets are judged, but not all can be saved: {cause}")
        else:
            dataplane.faults.clear("not_saved")

    def _growth(self, owner: str, name: str, count: int) -> int:
        before, self._counts[owner, name] = self._counts.get((owner, name), 0), count
        return max(0, count - before)

    def _report(self, kind: str, detail: str, subject: str = "") -> None:
        self._dataplane.faults.report(kind, detail, subject, LINGER_SECONDS)


def _disk_fault(folder: Path) -> str | None:
    try:
        disk = os.statvfs(folder)
    except OSError as error:
        return f"{folder}: {error.strerror}"
    # Some file systems count no blocks, or no files.
    has_no_room = disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES
    if has_no_room or (disk.f_files and not disk.f_favail):
        return f"the disk of {folder} is full"
    return f"the disk of {folder} is read-only" if disk.f_flag & os.ST_RDONLY else None


class RunningMark:
    """A file that only an orderly stop removes, so that the next start knows of a crash."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / RUNNING_FILE

    def set(self, faults: Faults) -> None:
        with contextlib.suppress(OSError):
            started = time_text(self._path.stat().st_mtime)
            detail = f"the daemon that started at {started} crashed or was killed; Inline is running again"
            faults.report("crashed", detail, seconds=LINGER_SECONDS)
        with contextlib.suppress(OSError):
            self._path.touch(0o600)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
