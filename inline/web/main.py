"""The web process. It binds its ports, gives up every privilege, and serves until its supervisor goes.

Everything is imported first, because the installation may be unreadable to the account that it becomes.
"""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import pwd
import resource
import socket
import sys
import time

from inline.child import Parent
from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision, DecisionType
from inline.decisions.prefix import Prefix
from inline.errors import InlineError
from inline.kernel import privileges
from inline.rules.values import Endpoint
from inline.tasks import readable, until_next
from inline.web.clients import trusted_proxies
from inline.web.gate.admin import Admin
from inline.web.gate.answers import GateAnswer, GateReason, text
from inline.web.gate.http_server import MAX_CONNECTIONS, HttpRequest, Listener, Reply
from inline.web.gate.state import GateState
from inline.web.gate.verdict import Gate
from inline.web.logs.follow import LineCutter
from inline.web.logs.rules import LogRules, RuleMatch
from inline.web.messages import (
    BEAT_SECONDS,
    IDLE_AFTER_SECONDS,
    IDLE_BEAT_SECONDS,
    MAX_ITEMS,
    MESSAGE_SECONDS,
    Configure,
    FloodReport,
    Listen,
    MirrorDecisions,
)
from inline.web.setup import Setup

LOG_CHUNK_BYTES = 16 << 10
LOG_SLICE_SECONDS = 0.004  # of work on the log, after which requests get their turn
SWITCH_SECONDS = 0.0002  # how long a thread may keep the event loop waiting, each time that it wakes
MANY_DECISIONS = 500
SPARE_FILES = 256
UNTRUSTED = text(403, "this address is not in http.trusted_proxies")


class Handlers:
    """All that is made from the rules. Making it is slow and changes nothing, so a thread may do it."""

    def __init__(self, setup: Setup, state: GateState) -> None:
        self.setup = setup
        self.proxies = trusted_proxies(setup.http)
        self.gate, self.admin = Gate(setup, state), Admin(setup, state)
        self.log_rules = LogRules(setup.rules, setup.http, state.index, state.rule_hits, state.pending.counts)


class WebProcess:
    def __init__(self, setup: Setup) -> None:
        self._state = GateState(DecisionIndex(setup.rules), setup.http.max_table_size)
        self._pending = self._state.pending
        self._had_work = asyncio.Event()
        self._gate_port = _bind(setup.http.listen, "http.listen")
        self._admin_port = setup.http.admin_listen and _bind(setup.http.admin_listen, "http.admin_listen")
        self._use(Handlers(setup, self._state))

    async def receive_commands(self, parent: Parent) -> None:
        while True:
            await readable(parent.fileno())
            for ticket, command in parent.receive():
                match command:
                    case MirrorDecisions(added, removed):
                        self._mirror(added, removed)
                    case Configure(setup):
                        self._use(await asyncio.to_thread(self._prepare, setup))
                    case Listen():
                        self._listen()
                parent.answer(ticket)
                await asyncio.sleep(0)

    async def run_rules_on(self, pipe: int) -> None:
        reader, cutter = asyncio.StreamReader(), LineCutter()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb", 0)
        )
        due = 0.0
        while chunk := await reader.read(LOG_CHUNK_BYTES):
            rules, now = self._handlers.log_rules, time.time()
            self._had_work.set()
            for line, client in rules.read(cutter.whole_lines(chunk)):
                if rules.patterns.is_quick_on(line.text):
                    found = rules.patterns.found_in(line.text)
                else:
                    found = await asyncio.to_thread(rules.patterns.found_in, line.text)
                for match in rules.count(found, line, client, now) if found else ():
                    self._note(match, now)
                if time.monotonic() >= due:
                    await asyncio.sleep(0)
                    due = time.monotonic() + LOG_SLICE_SECONDS
            await asyncio.sleep(0)

    async def send_messages(self, parent: Parent) -> None:
        due = idle_at = 0.0
        while True:
            if time.monotonic() < idle_at or self._pending.is_urgent:
                await asyncio.sleep(MESSAGE_SECONDS)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._had_work.wait(), until_next(IDLE_BEAT_SECONDS))
            if self._had_work.is_set():
                self._had_work.clear()
                idle_at = time.monotonic() + IDLE_AFTER_SECONDS
            is_due = time.monotonic() >= due
            if parent.flush() and (is_due or self._pending.is_urgent):
                tables = self._state.tables()
                for name, table in tables.items():
                    self._pending.counts[name], table.evictions = table.evictions, 0
                sizes = {name: len(table) for name, table in tables.items()}
                message = self._pending.take() | {"tables": sizes}
                if is_due:
                    due = time.monotonic() + BEAT_SECONDS
                    floods = self._state.floods.reports(time.time())[:MAX_ITEMS]
                    message["floods"] = [
                        [getattr(each, name) for name in FloodReport._fields] for each in floods
                    ]
                parent.beat(message)

    def _prepare(self, setup: bytes) -> Handlers:
        return Handlers(pickle.loads(setup), self._state)

    def _use(self, handlers: Handlers) -> None:
        self._handlers, setup = handlers, handlers.setup
        self._state.index.use_lists_of(setup.lists)
        self._pending.wants_reports, self._pending.report_only = setup.wants_reports, setup.report_only
        gc.freeze()  # a collection that walked all this would keep requests waiting

    def _note(self, match: RuleMatch, now: float) -> None:
        self._pending.counts["rule_matches"] += 1
        if match.fired:
            penalty, request = match.rule.penalty, (match.line.host, *match.line.request())
            self._pending.request_ban(penalty, match.client, request, now)
            if DecisionType(penalty.decision).refuses:
                self._state.note_offender(match.client, request[-1], penalty.seconds, now)

    def _mirror(self, added: list[Decision], removed: list[Decision]) -> None:
        for decision in removed:
            self._state.index.remove(decision)
        for decision in added:
            self._state.index.add(decision)
            # The decision now does the refusing, and the client starts afresh when it ends.
            if decision.type.refuses and self._state.failures:
                self._state.failures.forget(decision.subject)
        if len(added) >= MANY_DECISIONS:
            gc.freeze()

    def _listen(self) -> None:
        room = min(MAX_CONNECTIONS, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES) // 2)
        Listener(self._gate_port, self._ask_gate, self._admit, room).listen()
        if self._admin_port:
            Listener(self._admin_port, self._ask_admin, self._admit, room, reads_bodies=True).listen()

    def _ask_gate(self, request: HttpRequest) -> Reply:
        self._had_work.set()
        return self._handlers.gate.answer(request, time.time())

    def _ask_admin(self, request: HttpRequest) -> Reply:
        self._had_work.set()
        return self._handlers.admin.answer(request, time.time())

    def _admit(self, peer: str) -> GateAnswer | None:
        if self._handlers.proxies.covers(Prefix.parse(peer.partition("%")[0])):
            return None
        self._had_work.set()
        self._pending.counts[GateReason.UNTRUSTED_PEER] += 1
        return UNTRUSTED


def _bind(endpoint: Endpoint, key: str) -> socket.socket:
    """Not yet listening, so nginx is refused at once until the decisions have arrived."""
    try:
        bound = socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # In a restart, the old process answers until the new one does. Only the same user can share a port.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        bound.bind(endpoint)
    except OSError as error:
        raise InlineError(f"{key}: cannot listen on {endpoint}: {error.strerror}") from None
    return bound


def _default_user() -> str:
    """The package makes an account for this process."""
    try:
        return pwd.getpwnam("inline").pw_name
    except KeyError:
        return "nobody"


def _give_up_privileges(user: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4 * MAX_CONNECTIONS), most))
    if os.geteuid() == 0:
        try:
            account = pwd.getpwnam(user)
            os.setgroups([])
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
        except (KeyError, ValueError):
            raise InlineError(f"http.user: this host has no account named {user!r}") from None
        except OSError as error:
            raise InlineError(f"http.user: cannot become {user}: {error.strerror}") from None
    privileges.keep_only()
    privileges.die_with_parent()
    os.chdir("/")


async def _serve(parent: Parent) -> None:
    ticket, first = parent.wait_for_command()
    setup = pickle.loads(first.setup)
    try:
        process = WebProcess(setup)
        _give_up_privileges(setup.http.user or _default_user())
    except InlineError as error:
        parent.refuse(ticket, str(error))
        return
    parent.answer(ticket)
    del first, setup  # or a reload would never free them
    log_pipe = sys.stdin.fileno()
    jobs = [process.receive_commands(parent), process.send_messages(parent), process.run_rules_on(log_pipe)]
    done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def main() -> None:
    privileges.name_process("inline-web")
    logging.basicConfig(format="%(message)s")
    sys.setswitchinterval(SWITCH_SECONDS)
    with contextlib.suppress(ConnectionError):
        asyncio.run(_serve(Parent()))


if __name__ == "__main__":
    main()
