"""Which rules are in force: reloading, and undoing what nobody confirmed.

A reload holds `Reloader.changing` throughout, and goes from what is likeliest to refuse to what cannot:

1. The file is read and checked. A fault, or a change that needs a restart, ends it with nothing touched.
2. The web layer takes the new rules. It may refuse over a port or a page.
3. Workers are started for new queues, so that a queue is bound before any rule points at it.
4. The new chains replace the old. Their counters start again, so they are read before and after.
5. Workers left without a queue stop, and the others take the new rules and keep their tables.
6. The decisions take the new static lists, and the receivers of notifications are replaced.

If a step fails, steps 2 to 6 run again with the old rules. So they do when a trial (`--confirm`) runs out.
`Supervisor._apply` holds the order of the layers, and `Dataplane.apply` that of steps 3 to 5.
"""

import asyncio
import hashlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from inline.daemon.systemd import Notifier
from inline.engine.guards import guards_in
from inline.errors import BadInputError, InlineError
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules, parse_rules, read_rules_text
from inline.rules.load import check_hosts
from inline.rules.values import IPNetwork

VERSION_DIGITS = 12
MAX_LOGGED_WARNINGS = 20

RELOADS = counter("inline_reloads_total", "Reloads that were applied, failed, or were undone.", "result")
RELOAD_GOOD = gauge("inline_last_reload_successful", "0 from a failed or undone reload until a good one.")
RULES_INFO = gauge("inline_rules_info", "Always 1; the label is the version of the rules.", "version")
RULES_TIME = gauge("inline_rules_loaded_timestamp_seconds", "When the rules in force were read.")
UNCONFIRMED = gauge("inline_rules_unconfirmed", "1 while the rules wait for `inline confirm`.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Overrides:
    """What the command line said. It holds across reloads."""

    servers: tuple[IPNetwork, ...] = ()
    report_only: bool = False


@dataclass(frozen=True)
class LoadedRules:
    """One reading of the rules file, as `inline run` uses it."""

    rules: Rules
    file: Path
    version: str  # the start of the text's SHA-256, so equal files have equal versions across a fleet
    read_at: float
    text: str

    def warnings(self) -> list[str]:
        return [f"{self.file}: {warning}" for warning in self.rules.all_warnings()]


def load_rules_file(file: Path, overrides: Overrides) -> LoadedRules:
    text = read_rules_text(file)
    rules = parse_rules(text, str(file))
    if overrides.servers:
        is_unchecked = not rules.gateway.servers
        rules = rules.with_servers(overrides.servers)
        if is_unchecked:
            check_hosts(rules, str(file))
    if overrides.report_only:
        # Failing closed would drop packets under overload, and the flag promises that all pass.
        rules = rules.reporting_only().but(gateway=rules.gateway.but(fail_open=True))
    if guards_in(rules) and not rules.gateway.servers:
        raise BadInputError(
            f"{file}: gateway.servers: is required; list what to protect there, or run with --server NETWORK"
        )
    version = hashlib.sha256(text.encode()).hexdigest()[:VERSION_DIGITS]
    return LoadedRules(rules, file.absolute(), version, time.time(), text)


class ApplyRules(Protocol):
    async def __call__(self, rules: Rules, *, going_back: bool) -> None: ...


class RulesTrial(NamedTuple):
    fallback: LoadedRules | None  # None if the daemon itself is on trial
    deadline: float


class Reloader:
    def __init__(
        self,
        loaded: LoadedRules,
        overrides: Overrides,
        apply: ApplyRules,
        notifier: Notifier,
    ) -> None:
        self.loaded = loaded
        self.changing = asyncio.Lock()  # held by whoever changes the rules or the chains
        self._file = loaded.file
        self._overrides = overrides
        self._apply = apply
        self._notifier = notifier
        self._trial: RulesTrial | None = None
        self._error: str | None = None
        self._results = {"applied": 0, "failed": 0, "undone": 0}

    def start_trial(self, seconds: float, fallback: LoadedRules | None) -> None:
        """A second trial keeps the first one's fallback: the last rules known to be good."""
        self._trial = RulesTrial(
            self._trial.fallback if self._trial else fallback, time.monotonic() + seconds
        )
        log.warning("this will be undone in %g s, unless `inline confirm` follows", seconds)

    async def reload(self, file: str | None = None, confirm: float | None = None) -> dict[str, Any]:
        async with self.changing:
            before = self.loaded
            self._notifier.reloading()
            try:
                await self._switch_to(await self._read(Path(file) if file else before.file))
            except InlineError as error:
                self._count("failed", str(error))
                for line in str(error).splitlines():
                    log.error("reload failed, so rules %s stay: %s", before.version, line)
                raise
            finally:
                self.announce()
            self._count("applied", None)
            log.info("reloaded %s: rules %s", self.loaded.file, self.loaded.version)
            if confirm:
                self.start_trial(confirm, before)
            return {**self.status(), "previous_version": before.version, "warnings": self.log_warnings()}

    async def confirm(self) -> dict[str, Any]:
        async with self.changing:
            if not self._trial:
                why = f": {self._error}" if self._error else ""
                raise InlineError(f"nothing is waiting to be confirmed{why}")
            self._trial = None
            log.info("rules %s are confirmed", self.loaded.version)
            return self.status()

    async def end_overdue_trial(self) -> bool:
        """Undo a trial whose time is up. True means that the daemon itself was on trial, and must stop."""
        if not self._is_overdue():
            return False
        async with self.changing:
            if not (self._trial and self._is_overdue()):
                return False
            tried, fallback = self.loaded, self._trial.fallback
            if fallback is None:
                return True
            await self._apply(fallback.rules, going_back=True)
            self.loaded, self._trial = fallback, None
            undone = f"rules {tried.version} were not confirmed in time, so {fallback.version} are back"
            self._count("undone", undone)
            log.warning("%s; %s is as you left it, so mend it before the next start", undone, tried.file)
            self.announce()
            return False

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    async def in_force(self) -> dict[str, Any]:
        """The rules, for a command that must judge as the daemon does, whatever the file says by now."""
        servers = [str(network) for network in self._overrides.servers]
        return {"text": self.loaded.text, "servers": servers, "report_only": self._overrides.report_only}

    def announce(self) -> None:
        self._notifier.ready(f"rules {self.loaded.version}")

    def status(self) -> dict[str, Any]:
        left = max(0.0, round(self._trial.deadline - time.monotonic(), 1)) if self._trial else None
        return {
            "file": str(self.loaded.file),
            "version": self.loaded.version,
            "loaded": self.loaded.read_at,
            "last_reload_error": self._error,
            "confirm_within_seconds": left,
        }

    def metrics(self) -> list[MetricSample]:
        return [
            *(RELOADS.sample(count, result) for result, count in self._results.items()),
            RELOAD_GOOD.sample(self._error is None),
            RULES_INFO.sample(1, self.loaded.version),
            RULES_TIME.sample(self.loaded.read_at),
            UNCONFIRMED.sample(self._trial is not None),
        ]

    async def _read(self, file: Path) -> LoadedRules:
        loaded = await asyncio.to_thread(load_rules_file, file, self._overrides)
        if keys := self.loaded.rules.keys_needing_restart(loaded.rules):
            raise InlineError(
                "\n".join(f"{file}: {key}: changing it needs a restart; nothing was applied" for key in keys)
            )
        return loaded

    async def _switch_to(self, loaded: LoadedRules) -> None:
        try:
            await self._apply(loaded.rules, going_back=False)
        except Exception:
            await self._apply(self.loaded.rules, going_back=True)
            raise
        self.loaded = loaded

    def _is_overdue(self) -> bool:
        return self._trial is not None and time.monotonic() >= self._trial.deadline

    def _count(self, result: str, error: str | None) -> None:
        self._results[result] += 1
        self._error = error

    def log_warnings(self) -> list[str]:
        """Returns them all, but logs only the first few, so that they crowd out no other line."""
        warnings = self.loaded.warnings()
        if self.loaded.file != self._file:
            warnings.append(f"Inline was started with {self._file}, which a restart would read again")
        for warning in warnings[:MAX_LOGGED_WARNINGS]:
            log.warning("%s", warning)
        if len(warnings) > MAX_LOGGED_WARNINGS:
            log.warning(
                "and %d more warnings, which `inline check` lists", len(warnings) - MAX_LOGGED_WARNINGS
            )
        return warnings
