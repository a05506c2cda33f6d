"""The Prometheus endpoint.

prometheus-client writes the text, but its HTTP server is not used. That starts a thread for each
connection and sets no timeout, so idle connections could take all the daemon's threads and descriptors.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from inline.daemon.http_server import GetRequest, Response, listen_on, serve_http
from inline.metrics import METRICS, MetricSample
from inline.rules.values import Endpoint

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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


@contextlib.asynccontextmanager
async def serving_metrics(listen: Endpoint, gather: Gather) -> AsyncIterator[None]:
    async def respond(request: GetRequest) -> Response:
        if request.path not in ("/", "/metrics"):
            return Response(b"The metrics are at /metrics.\n", HTTPStatus.NOT_FOUND)
        return Response(exposition(await gather()), content_type=CONTENT_TYPE)

    with contextlib.closing(await serve_http(listen_on(listen, "metrics.listen"), respond)):
        yield
