"""The Prometheus endpoint.

prometheus-client writes the text, but its HTTP server is not used. That starts a thread for each
connection and sets no timeout, so idle connections could take all the daemon's threads and descriptors.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from inline.errors import InlineError
from inline.metrics import METRICS, MetricSample
from inline.rules.values import Endpoint

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_CLIENTS = 32
MAX_REQUEST_BYTES = 8192
PATIENCE_SECONDS = 10

Gather = Callable[[], Awaitable[list[MetricSample]]]
Family = CounterMetricFamily | GaugeMetricFamily


class _Snapshot(Collector):
    def __init__(self, samples: Iterable[MetricSample]) -> None:
        self._samples = samples

    def collect(self) -> Iterator[Family]:
        families: dict[str, Family] = {}
        for name, labels, value in sorted(self._samples):
            if name not in families:
                metric = METRICS[name]
                family = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
                families[name] = family(name, metric.meaning, labels=metric.labels)
            families[name].add_metric(labels, value)
        return iter(families.values())


def exposition(samples: Iterable[MetricSample]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(samples))
    return generate_latest(registry)


class _Endpoint:
    """Just enough HTTP for a scrape, with a cap on everything that a client controls."""

    def __init__(self, gather: Gather) -> None:
        self._gather = gather
        self._clients: list[asyncio.StreamWriter] = []

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.append(writer)
        if len(self._clients) > MAX_CLIENTS:
            # The oldest goes, so that idle connections cannot lock Prometheus out.
            self._clients.pop(0).transport.abort()
        faults = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.suppress(*faults):
            async with asyncio.timeout(PATIENCE_SECONDS):
                writer.write(await self._response(await reader.readuntil(b"\r\n\r\n")))
                writer.close()
                await writer.wait_closed()
        if writer in self._clients:
            self._clients.remove(writer)
        if not writer.is_closing() or writer.transport.get_write_buffer_size():
            writer.transport.abort()

    async def _response(self, request: bytes) -> bytes:
        method, _, rest = request.partition(b" ")
        if method not in (b"GET", b"HEAD"):
            status, body = HTTPStatus.METHOD_NOT_ALLOWED, b"Use GET.\n"
        elif rest.partition(b" ")[0].partition(b"?")[0] not in (b"/", b"/metrics"):
            status, body = HTTPStatus.NOT_FOUND, b"The metrics are at /metrics.\n"
        else:
            status, body = HTTPStatus.OK, exposition(await self._gather())
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {CONTENT_TYPE}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)


def listen_for_scrapes(listen: Endpoint) -> socket.socket:
    try:
        return socket.create_server(listen, family=socket.AF_INET6 if ":" in listen.host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "this host has no such address"
        raise InlineError(f"metrics.listen: cannot listen on {listen}: {cause}") from None


@contextlib.asynccontextmanager
async def serving_metrics(listen: Endpoint, gather: Gather) -> AsyncIterator[None]:
    serve, listener = _Endpoint(gather).serve, listen_for_scrapes(listen)
    with contextlib.closing(await asyncio.start_server(serve, sock=listener, limit=MAX_REQUEST_BYTES)):
        yield
