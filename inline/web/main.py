"""The web process. It binds its ports, gives up every privilege, and serves until its supervisor goes.

Everything is imported first, because the installation may be unreadable to the account that it becomes.
"""

import asyncio
import contextlib
import json
import logging
import os
import pwd
import resource
import socket
import sys
import time

from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision
from inline.decisions.prefix import Prefix, Ranges
from inline.errors import InlineError
from inline.kernel import privileges
from inline.rules.values import Endpoint
from inline.web.gate.admin import Admin
from inline.web.gate.answers import Answer, Reason, text
from inline.web.gate.http_server import MAX_CONNECTIONS, Listener
from inline.web.gate.state import GateState
from inline.web.gate.verdict import Gate
from inline.web.logs.follow import LineCutter
from inline.web.logs.rules import LogRules
from inline.web.messages import MAX_TEXT
from inline.web.setup import Setup
from inline.web.web_socket import BEAT_SECONDS, MESSAGE_SECONDS, read_command

# About a millisecond of work, after which requests get their turn.
LOG_SLICE_BYTES = 16 << 10
UNTRUSTED = text(403, "this address is not in http.trusted_proxies")


class WebProcess:
    def __init__(self, setup: Setup) -> None:
        self._state = GateState(DecisionIndex(setup.rules), setup.http.max_table_size)
        self._pending = self._state.pending
        self._edition = 0
        self._gate_port = _bind(setup.http.listen, "http.listen")
        self._admin_port = setup.http.admin_listen and _bind(setup.http.admin_listen, "http.admin_listen")
        self._apply(setup)

    async def obey(self, reader: asyncio.StreamReader) -> None:
        while True:
            match await read_command(reader):
                case "decisions", added, removed:
                    self._mirror(added, removed)
                case "setup", setup:
                    self._apply(setup)
                    self._edition += 1
                case ("listen",):
                    await self._listen()
                    self._edition += 1
            await asyncio.sleep(0)

    async def run_rules_on(self, pipe: int) -> None:
        reader, cutter = asyncio.StreamReader(), LineCutter()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(pipe, "rb", 0)
        )
        while chunk := await reader.read(LOG_SLICE_BYTES):
            now = time.time()
            for match in self._log_rules.run(cutter.whole_lines(chunk), now):
                self._pending.counts["rule_matches"] += 1
                if match.fired:
                    request = match.line.host, *match.line.request()
                    self._pending.request_ban(match.rule.penalty, match.client, request, now)
            await asyncio.sleep(0)

    async def speak(self, writer: asyncio.StreamWriter) -> None:
        told, due = 0, 0.0
        while True:
            await asyncio.sleep(MESSAGE_SECONDS)
            if self._pending.is_urgent or told != self._edition or time.monotonic() >= due:
                told, due = self._edition, time.monotonic() + BEAT_SECONDS
                tables = self._state.tables()
                for name, table in tables.items():
                    self._pending.counts[name], table.evictions = table.evictions, 0
                sizes = {name: len(table) for name, table in tables.items()}
                await _send(writer, **self._pending.take(), edition=told, tables=sizes)

    def _apply(self, setup: Setup) -> None:
        state = self._state
        state.index.apply(setup.rules)
        self._pending.wants_reports, self._pending.report_only = setup.wants_reports, setup.report_only
        self._proxies = Ranges(map(Prefix.of, setup.http.trusted_proxies))
        self._gate, self._admin = Gate(setup, state), Admin(setup, state)
        self._log_rules = LogRules(setup.http, state.index, state.rule_hits, self._pending.counts)

    def _mirror(self, added: list[Decision], removed: list[Decision]) -> None:
        for decision in removed:
            self._state.index.remove(decision)
        for decision in added:
            self._state.index.add(decision)
            # The decision now does the refusing, and the client starts afresh when it ends.
            if decision.type.refuses and self._state.failures:
                self._state.failures.forget(decision.subject)

    async def _listen(self) -> None:
        gate = Listener(lambda request: self._gate.answer(request, time.time()), self._admit)
        self._servers = [await gate.serve(self._gate_port)]
        if self._admin_port:
            admin = Listener(
                lambda request: self._admin.answer(request, time.time()), self._admit, reads_bodies=True
            )
            self._servers.append(await admin.serve(self._admin_port))

    def _admit(self, peer: str) -> Answer | None:
        if self._proxies.covers(Prefix.parse(peer.partition("%")[0])):
            return None
        self._pending.counts[Reason.UNTRUSTED_PEER] += 1
        return UNTRUSTED


def _bind(endpoint: Endpoint, key: str) -> socket.socket:
    """Not yet listening, so nginx is refused at once until the decisions have arrived."""
    try:
        bound = socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(endpoint)
    except OSError as error:
        raise InlineError(f"{key}: cannot listen on {endpoint}: {error.strerror}") from None
    return bound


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


async def _send(writer: asyncio.StreamWriter, **message: object) -> None:
    writer.write(json.dumps(message).encode() + b"\n")
    await writer.drain()


async def _serve(link: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    _, setup = await read_command(reader)
    try:
        process = WebProcess(setup)
        _give_up_privileges(setup.http.user)
    except InlineError as error:
        await _send(writer, error=str(error)[:MAX_TEXT])
        await reader.read()
        return
    jobs = [process.obey(reader), process.speak(writer), process.run_rules_on(sys.stdin.fileno())]
    done, _ = await asyncio.wait(map(asyncio.create_task, jobs), return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


def main() -> None:
    privileges.name_process("inline-web")
    logging.basicConfig(format="%(message)s")
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))


if __name__ == "__main__":
    main()
