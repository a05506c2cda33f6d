"""Just enough HTTP for the metrics and the live page, with a cap on everything that a client controls."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple

from inline.errors import InlineError
from inline.rules.values import Endpoint

MAX_CLIENTS = 32
MAX_REQUEST_BYTES = 16384  # a browser sends the cookies of every other port of localhost
PATIENCE_SECONDS = 10
HOST = re.compile(r"\r\nhost:[ \t]*([^\s]*)", re.IGNORECASE)
HEADERS = "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nX-Frame-Options: DENY\r\n"


class GetRequest(NamedTuple):
    host: str
    path: str
    query: str


class Response(NamedTuple):
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    content_type: str = "text/plain; charset=utf-8"


Respond = Callable[[GetRequest], Awaitable[Response]]


class _Clients:
    def __init__(self, respond: Respond) -> None:
        self._respond = respond
        self._clients: list[asyncio.StreamWriter] = []

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.append(writer)
        if len(self._clients) > MAX_CLIENTS:
            # The oldest goes, so that idle connections cannot lock others out.
            self._clients.pop(0).transport.abort()
        faults = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.suppress(*faults):
            async with asyncio.timeout(PATIENCE_SECONDS):
                request = await reader.readuntil(b"\r\n\r\n")
                writer.write(await self._response(request.decode(errors="replace")))
                writer.close()
                await writer.wait_closed()
        if writer in self._clients:
            self._clients.remove(writer)
        if not writer.is_closing() or writer.transport.get_write_buffer_size():
            writer.transport.abort()

    async def _response(self, request: str) -> bytes:
        method, _, rest = request.partition(" ")
        path, _, query = rest.partition(" ")[0].partition("?")
        if method in ("GET", "HEAD"):
            host = HOST.search(request)
            body, status, content_type = await self._respond(GetRequest(host[1] if host else "", path, query))
        else:
            body, status, content_type = Response(b"Use GET.\n", HTTPStatus.METHOD_NOT_ALLOWED)
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\n{HEADERS}"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == "HEAD" else body)


def listen_on(listen: Endpoint, key: str) -> socket.socket:
    """`key` is where the rules give the address."""
    try:
        return socket.create_server(listen, family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "this host has no such address"
        raise InlineError(f"{key}: cannot listen on {listen}: {cause}") from None


async def serve_http(listener: socket.socket, respond: Respond) -> asyncio.Server:
    return await asyncio.start_server(_Clients(respond).serve, sock=listener, limit=MAX_REQUEST_BYTES)
