"""The counters that `/metrics` shows, in Prometheus's format."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mmproc.backends.base import Gauge as Reading
from mmproc.protocols.results import Usage

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("mmproc_responses", "Responses begun.", ["status"], registry=registry)
        self.disconnects = Counter("mmproc_disconnects", "Clients that left early.", registry=registry)
        self.in_flight = Gauge("mmproc_requests_in_flight", "Requests waiting or running.", registry=registry)
        self.first_event = self._histogram("mmproc_first_token_seconds", "From a body to its first event.")
        self.duration = self._histogram("mmproc_request_seconds", "From a body to its whole answer.")
        self._tokens = Counter("mmproc_tokens", "Tokens of finished requests.", ["kind"], registry=registry)
        for name, meaning, read in readings:
            Gauge(f"mmproc_{name}", meaning, registry=registry).set_function(read)

    def count(self, usage: Usage) -> None:
        self._tokens.labels("prompt").inc(usage.prompt_tokens)
        self._tokens.labels("cached").inc(usage.cached_tokens)
        self._tokens.labels("completion").inc(usage.completion_tokens)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)
