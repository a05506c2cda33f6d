"""Just enough HTTP/1.1 to answer a proxy.

Banjax's nginx config copies the visitor's method, raw URL and Content-Length, and sends no body. General
servers refuse such requests or wait for the body, which lets a visitor choose to make the gate fail.

The connections have an epoll of their own, which the event loop watches as one descriptor. asyncio's
transports cost too much for each request, and would make visitors wait behind a crowd of new connections.
"""

import asyncio
import select
import socket
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from http import HTTPStatus
from typing import Any, final

import h11

from inline.web.gate.answers import GateAnswer, text

MAX_HEAD_BYTES = 256 << 10  # several times what nginx accepts from a visitor
MAX_BODY_BYTES = 4096
MAX_CONNECTIONS = 8192
LINGER_SECONDS = 5
BACKLOG = 4096
EVENTS_IN_A_TURN = 256
READ_BYTES = 16 << 10
FRAMING = ("content-length", "transfer-encoding")
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


@final
class HttpRequest:
    """Text is Latin-1, one character to a byte."""

    def __init__(self, method: str, target: str, version: str, headers: dict[str, str]) -> None:
        self.method = method
        self.target = target
        self.version = version
        self.headers = headers  # by lower-case name
        self.body = ""


Reply = GateAnswer | Coroutine[Any, Any, GateAnswer]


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
        bound: socket.socket,
        handle: Callable[[HttpRequest], Reply],
        admit: Callable[[str], GateAnswer | None],
        room: int,
        *,
        reads_bodies: bool = False,
    ) -> None:
        self.handle = handle
        self.reads_bodies = reads_bodies
        # By descriptor, the longest idle first.
        self.connections: OrderedDict[int, _Connection] = OrderedDict()
        self.waiting: set[asyncio.Task[None]] = set()
        self.poll = select.epoll()
        self._bound, self._admit, self._room = bound, admit, room

    def listen(self) -> None:
        self._bound.setblocking(False)
        self._bound.listen(BACKLOG)
        self.poll.register(self._bound, select.EPOLLIN)
        asyncio.get_running_loop().add_reader(self.poll, self._serve)

    def _serve(self) -> None:
        ready = [descriptor for descriptor, _ in self.poll.poll(0, EVENTS_IN_A_TURN)]
        connections = [self.connections[each] for each in ready if each in self.connections]
        for connection in connections:
            connection.receive()
        # Each answer wakes nginx, which may take this core and its caches, so all are made first.
        for connection in connections:
            connection.send()
        if len(connections) < len(ready):
            with suppress(OSError):  # nobody else is waiting
                for _ in range(EVENTS_IN_A_TURN):
                    self._accept()

    def _accept(self) -> None:
        accepted, peer = self._bound.accept()
        if len(self.connections) >= self._room:
            next(iter(self.connections.values())).close()
        connection = _Connection(self, accepted)
        if refusal := self._admit(peer[0]):
            # Strangers are given little time, so that they cannot use up the connections.
            connection.finish(refusal, linger=0.2)
            connection.send()


class _Connection:
    def __init__(self, listener: Listener, accepted: socket.socket) -> None:
        self._listener = listener
        self._socket, self._descriptor = accepted, accepted.fileno()
        self._received, self._unsent = "", b""
        self._wanted = select.EPOLLIN
        self._has_last_request = False
        self._linger: float | None = None  # set with the last answer
        accepted.setblocking(False)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.poll.register(accepted, self._wanted)
        listener.connections[self._descriptor] = self

    def receive(self) -> None:
        if self._unsent:  # a peer that reads no answers gets no more requests read
            return
        try:
            received = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            received = b""
        if not received:
            self.close()
        elif not self._has_last_request:
            self._listener.connections.move_to_end(self._descriptor)
            self._received += received.decode("latin-1")
            while self._received and not self._has_last_request and (request := self._next_request()):
                self._answer(request)

    def send(self) -> None:
        if not self._unsent:
            return None
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
            if self._linger and not self._unsent:
                self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            return self.close()
        if self._linger == 0 and not self._unsent:
            return self.close()
        return self._wait_for(select.EPOLLOUT if self._unsent else select.EPOLLIN)

    def finish(self, answer: GateAnswer, method: str = "", linger: float = LINGER_SECONDS) -> None:
        """Closing with input unread would reset the connection, and the answer could be lost."""
        self._has_last_request, self._received, self._linger = True, "", linger
        self._unsent += _encoded(answer, method, "Connection: close\r\n")
        if linger:
            asyncio.get_running_loop().call_later(linger, self.close)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            del self._listener.connections[self._descriptor]
            self._socket.close()

    def _wait_for(self, wanted: int) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._listener.poll.modify(self._descriptor, wanted)

    def _next_request(self) -> HttpRequest | None:
        head, blank_line, rest = self._received.partition("\r\n\r\n")
        if len(head) > MAX_HEAD_BYTES:
            self.finish(text(431, "the request's headers are too large"))
        elif blank_line and not (request := parse_head(head)):
            self.finish(text(400, "not an HTTP/1 request"))
        elif blank_line and request:
            if self._listener.reads_bodies:
                return self._with_body(request, rest)
            self._received = rest
            return request
        return None

    def _with_body(self, request: HttpRequest, rest: str) -> HttpRequest | None:
        """Only the admin routes take a body. It is short, so each new piece has it read from its start."""
        framing = [f"{name}: {value}" for name, value in request.headers.items() if name in FRAMING]
        message = "\r\n".join(["POST / HTTP/1.0", *framing, "", rest[:MAX_BODY_BYTES]])
        reader = h11.Connection(h11.SERVER)
        reader.receive_data(message.encode("latin-1"))
        try:
            while (event := reader.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.EndOfMessage):
                    self._received = reader.trailing_data[0].decode("latin-1") + rest[MAX_BODY_BYTES:]
                    return request
                request.body += str(getattr(event, "data", b""), "latin-1")
        except h11.RemoteProtocolError:
            self.finish(text(400, "the body must have a length, or be in whole chunks"))
            return None
        if len(rest) >= MAX_BODY_BYTES:
            self.finish(text(413, f"the body must have at most {MAX_BODY_BYTES} bytes"))
        return None

    def _answer(self, request: HttpRequest) -> None:
        reply, headers = self._listener.handle(request), request.headers
        if not isinstance(reply, GateAnswer):
            # Nothing is read meanwhile, since a client may stop sending and still want its answer.
            self._has_last_request = True
            self._wait_for(0)
            task = asyncio.create_task(self._answer_later(reply, request.method))
            self._listener.waiting.add(task)
            task.add_done_callback(self._listener.waiting.discard)
        elif headers.get("content-length", "0") != "0" or "transfer-encoding" in headers:
            # A body may or may not follow. It is the visitor's, so it must never be read as a request.
            self.finish(reply, request.method)
        elif request.version == "HTTP/1.0" or headers.get("connection") == "close":
            self.finish(reply, request.method, linger=0)
        else:
            self._unsent += _encoded(reply, request.method, "")

    async def _answer_later(self, reply: Coroutine[Any, Any, GateAnswer], method: str) -> None:
        answer = text(503, "the request could not be handled")
        try:
            answer = await reply
        finally:
            self.finish(answer, method)
            self.send()


def _encoded(answer: GateAnswer, method: str, connection: str) -> bytes:
    status, headers, body = answer.status, answer.headers, answer.body
    head = f"{STATUS_LINES[status]}{headers}{connection}Content-Length: {len(body)}\r\n\r\n".encode("latin-1")
    return head if method == "HEAD" else head + body
