"""What `/metrics` reports."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_STRUCTURES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("atomjit_requests", "Requests finished", ["route", "status"], registry=registry)
        self.errors = Counter(
            "atomjit_errors", "Refusals, and failed entries of batches", ["status"], registry=registry
        )
        self.latency = Histogram(
            "atomjit_request_seconds", "From headers to reply", ["route"], buckets=_SECONDS, registry=registry
        )
        self.queue_depth = Gauge("atomjit_queue_depth", "Requests accepted and not yet answered", registry=registry)
        self.batch_size = Histogram(
            "atomjit_batch_size", "Structures evaluated together", ["model"], buckets=_STRUCTURES, registry=registry
        )
        self.dropped = Counter("atomjit_dropped_structures", "Left out because the client had gone", registry=registry)

    def watch_compilations(self, counts: Callable[[], Mapping[str, int]]) -> None:
        self.registry.register(_Compilations(counts))


class _Compilations(Collector):
    def __init__(self, counts: Callable[[], Mapping[str, int]]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("atomjit_compilations", "Sizes compiled or read from the cache", labels=["model"])
        for model, count in self._counts().items():
            family.add_metric([model], count)
        yield family
