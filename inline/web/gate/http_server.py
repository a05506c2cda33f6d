"""Just enough HTTP/1.1 to answer a proxy.

Banjax's nginx config copies the visitor's method, raw URL and Content-Length, and sends no body. General
servers refuse such requests or wait for the body, which lets a visitor choose to make the gate fail.
"""

import asyncio
import re
import socket
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any, NamedTuple, cast

from inline.web.gate.answers import Answer, text

MAX_HEAD_BYTES = 256 << 10  # several times what nginx accepts from a visitor
MAX_BODY_BYTES = 4096
MAX_CONNECTIONS = 8192
LINGER_SECONDS = 5
BACKLOG = 4096
ACCEPTS_IN_A_TURN = 64
CHUNK_SIZE = re.compile(r"([0-9A-Fa-f]{1,8})(?:;[^\r]*)?\r\n")
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class HttpRequest(NamedTuple):
    """Text is Latin-1, one character to a byte."""

    method: str
    target: str
    version: str
    headers: dict[str, str]  # by lower-case name
    body: bytes = b""


Reply = Answer | Coroutine[Any, Any, Answer]


def parse_head(head: str) -> HttpRequest | None:
    first, *lines = head.split("\r\n")
    method, _, rest = first.partition(" ")
    target, _, version = rest.rpartition(" ")
    if not version.startswith("HTTP/1."):
        return None
    headers: dict[str, str] = {}
    # nginx writes the headers that it sets before any that it copies, so the first one counts.
    for line in reversed(lines):
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip(" \t")
    if len(headers) < len(lines) and "cookie" in headers:
        headers["cookie"] = ";".join(
            line[len("cookie:") :] for line in lines if line.lower().startswith("cookie:")
        )
    return HttpRequest(method, target, version, headers)


class Listener:
    """`admit` gives the refusal for a peer's address, or None. The longest idle makes room for a newcomer."""

    def __init__(
        self,
        handle: Callable[[HttpRequest], Reply],
        admit: Callable[[str], Answer | None],
        room: int,
        *,
        reads_bodies: bool = False,
    ) -> None:
        self.handle = handle
        self.admit = admit
        self.reads_bodies = reads_bodies
        self.room = room  # for so many connections
        self.connections: OrderedDict[asyncio.Transport, None] = OrderedDict()  # the longest idle first
        self.waiting: set[asyncio.Task[None]] = set()
        # One for all connections; asyncio would otherwise map and unmap memory for every read.
        self.buffer = memoryview(bytearray(64 << 10))

    async def serve(self, bound: socket.socket) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        # asyncio takes its backlog for the number to accept before it answers anyone, too.
        server = await loop.create_server(lambda: _Connection(self), sock=bound, backlog=ACCEPTS_IN_A_TURN)
        bound.listen(BACKLOG)
        return server


class _Connection(asyncio.BufferedProtocol):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._received = ""
        self._finished = self._is_waiting = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        connections = self._listener.connections
        connections[self._transport] = None
        if len(connections) > self._listener.room:
            connections.popitem(last=False)[0].abort()
        peer = transport.get_extra_info("peername")
        if not peer:
            self._transport.abort()
        elif refusal := self._listener.admit(peer[0]):
            # Strangers are given little time, so that they cannot use up the connections.
            self._finish(refusal, linger=0.2)

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.connections.pop(self._transport, None)

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def eof_received(self) -> bool:
        """A client may stop sending while its answer is still being made."""
        return self._is_waiting

    def get_buffer(self, hint: int) -> memoryview:
        return self._listener.buffer

    def buffer_updated(self, size: int) -> None:
        if not self._finished:
            self._listener.connections.move_to_end(self._transport)
            self._received += str(self._listener.buffer[:size], "latin-1")
        while self._received and not self._finished and (request := self._next_request()):
            self._answer(request)

    def _next_request(self) -> HttpRequest | None:
        head, blank_line, rest = self._received.partition("\r\n\r\n")
        if len(head) > MAX_HEAD_BYTES:
            self._finish(text(431, "the request's headers are too large"))
        elif blank_line and not (request := parse_head(head)):
            self._finish(text(400, "not an HTTP/1 request"))
        elif blank_line and request:
            if self._listener.reads_bodies:
                return self._with_body(request, rest)
            self._received = rest
            return request
        return None

    def _with_body(self, request: HttpRequest, rest: str) -> HttpRequest | None:
        if request.headers.get("transfer-encoding", "").lower() == "chunked":
            return self._with_chunks(request, rest)
        length = request.headers.get("content-length", "0")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_BODY_BYTES):
            self._finish(text(413, f"the body must have a length, of at most {MAX_BODY_BYTES} bytes"))
        elif len(rest) >= int(length):
            self._received = rest[int(length) :]
            return request._replace(body=rest[: int(length)].encode("latin-1"))
        return None

    def _with_chunks(self, request: HttpRequest, rest: str) -> HttpRequest | None:
        body, at = "", 0
        while len(rest) <= 2 * MAX_BODY_BYTES and (chunk := CHUNK_SIZE.match(rest, at)):
            if not (size := int(chunk[1], 16)):
                return request._replace(body=body.encode("latin-1"))  # and the connection is then closed
            body += rest[chunk.end() : chunk.end() + size]
            at = chunk.end() + size + len("\r\n")
        if len(rest) > 2 * MAX_BODY_BYTES or "\n" in rest[at:]:
            self._finish(
                text(400, f"the body must be in whole chunks, of at most {MAX_BODY_BYTES} bytes in all")
            )
        return None

    def _answer(self, request: HttpRequest) -> None:
        reply, headers = self._listener.handle(request), request.headers
        if not isinstance(reply, Answer):
            self._finished = self._is_waiting = True
            task = asyncio.create_task(self._answer_later(reply, request.method))
            self._listener.waiting.add(task)
            task.add_done_callback(self._listener.waiting.discard)
        elif headers.get("content-length", "0") != "0" or "transfer-encoding" in headers:
            # A body may or may not follow. It is the visitor's, so it must never be read as a request.
            self._finish(reply, request.method)
        elif request.version == "HTTP/1.0" or headers.get("connection") == "close":
            self._finish(reply, request.method, linger=0)
        else:
            self._transport.write(_encoded(reply, request.method, ""))

    async def _answer_later(self, reply: Coroutine[Any, Any, Answer], method: str) -> None:
        answer = text(503, "the request could not be handled")
        try:
            answer = await reply
        finally:
            self._is_waiting = False
            self._finish(answer, method)

    def _finish(self, answer: Answer, method: str = "", linger: float = LINGER_SECONDS) -> None:
        """Closing with input unread would reset the connection, and the answer could be lost."""
        self._finished, self._received = True, ""
        if self._transport.is_closing():
            return
        self._transport.write(_encoded(answer, method, "Connection: close\r\n"))
        if not linger:
            self._transport.close()
            return
        asyncio.get_running_loop().call_later(linger, self._transport.abort)
        try:
            self._transport.write_eof()
        except OSError:
            self._transport.abort()


def _encoded(answer: Answer, method: str, connection: str) -> bytes:
    status, headers, body, _ = answer
    head = f"{STATUS_LINES[status]}{headers}{connection}Content-Length: {len(body)}\r\n\r\n".encode("latin-1")
    return head if method == "HEAD" else head + body
