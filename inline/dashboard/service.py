"""Serves the live page from the supervisor.

It shows what the supervisor knows already, and runs no program. Pages are made in a thread. That, and
whatever a request can make the workers do, is paced however many ask.
"""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import parse_qs

from inline.attacks.page import attack_page
from inline.attacks.record import Json
from inline.cli._why_lines import why_lines
from inline.daemon.attacks import AttackService
from inline.daemon.http_server import GetRequest, Response, listen_on, serve_http
from inline.daemon.status import Status
from inline.dashboard.page import LISTED, Traffic, live_page
from inline.errors import BadInputError, InlineError
from inline.rules import Rules
from inline.rules.values import Endpoint

HTML = "text/html; charset=utf-8"
PAGE_SECONDS = 0.4  # for so long, everybody gets the same page
QUESTION_SECONDS = 0.5  # between one `why`, or one attack's report, and the next
WORKER_SECONDS = 1  # the page is not kept waiting for longer
SERVICES_PER_SECOND = 1000
# Any other name may be a stranger's, pointed at loopback so that the stranger's script can read the page.
# The port is free, since a tunnel may change it.
OWN_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE | re.ASCII)

log = logging.getLogger(__name__)


class Dashboard:
    def __init__(self, rules: Callable[[], Rules], status: Status, attacks: AttackService) -> None:
        self._rules = rules
        self._status = status
        self._attacks = attacks
        self._listen: Endpoint | None = None
        self._server: asyncio.Server | None = None
        self._problem: str | None = None
        self._traffic = Traffic()
        self._page, self._page_until = b"", 0.0
        self._services: Json | None = None
        self._services_until = self._next_question = 0.0
        self._making, self._asking = asyncio.Lock(), asyncio.Lock()

    async def tick(self) -> None:
        """Follow the rules in force. A port that is taken is tried again, and stops nothing else."""
        table = self._rules().dashboard
        if (listen := table.listen if table else None) != self._listen:
            self.close()
            self._listen = listen
        if listen is None:
            return
        self._traffic.add(self._status.rates(), time.time())
        try:
            self._server = self._server or await serve_http(
                listen_on(listen, "dashboard.listen"), self._respond
            )
            self._problem = None
        except InlineError as error:
            if str(error) != self._problem:
                log.warning("%s; Inline goes on without its live page", error)
            self._problem = str(error)

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def status(self) -> Json | None:
        return {"url": f"http://{self._listen}/", "problem": self._problem} if self._listen else None

    async def _respond(self, request: GetRequest) -> Response:
        if not OWN_HOST.fullmatch(request.host):
            return Response(b"Ask for this page as localhost or 127.0.0.1.\n", HTTPStatus.FORBIDDEN)
        if request.path == "/":
            return Response(await self._live_page(), content_type=HTML)
        async with self._asking:
            await asyncio.sleep(self._next_question - time.monotonic())
            try:
                return await self._answer(request)
            except BadInputError as error:
                return Response(f"{error}\n".encode(), HTTPStatus.BAD_REQUEST)
            finally:
                self._next_question = time.monotonic() + QUESTION_SECONDS

    async def _live_page(self) -> bytes:
        async with self._making:
            if time.monotonic() >= self._page_until:
                await self._refresh_services()
                ended = [each for each in self._attacks.recent() if each.ended is not None]
                history = [
                    each.to_json() for each in sorted(ended, key=lambda each: -each.last_seen)[:LISTED]
                ]
                facts = self._status.snapshot(), self._services, history, self._traffic.copy(), time.time()
                self._page = (await asyncio.to_thread(live_page, *facts)).encode()
                self._page_until = time.monotonic() + PAGE_SECONDS
            return self._page

    async def _refresh_services(self) -> None:
        """The worker looks at every service, so the more it has, the less often it is asked."""
        if time.monotonic() >= self._services_until:
            self._services = await self._status.health(LISTED, WORKER_SECONDS)
            count = self._services["count"] if self._services else 0
            self._services_until = time.monotonic() + count / SERVICES_PER_SECOND

    async def _answer(self, request: GetRequest) -> Response:
        if request.path == "/why":
            address = parse_qs(request.query).get("address", [""])[0].strip()
            return Response("\n".join(why_lines(await self._status.why(address), time.time())).encode())
        for attack in self._attacks.recent():
            if request.path == f"/attacks/{attack.id}":
                page = await asyncio.to_thread(attack_page, attack.to_json(with_timeline=True))
                return Response(page.encode(), content_type=HTML)
        return Response(b"There is no such page. The live page is at /.\n", HTTPStatus.NOT_FOUND)
