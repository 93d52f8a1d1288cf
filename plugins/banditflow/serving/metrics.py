"""Prometheus metrics. Several workers share theirs through files, so that any of them can answer."""

import os
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"banditflow_{name}", meaning, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"banditflow_{name}", meaning, registry=registry, multiprocess_mode="livemax")

        self.requests = Histogram(
            "banditflow_request_seconds",
            "Time to answer a request.",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.decisions = counter("decisions", "Decisions made and logged.")
        self.rewards = counter("rewards", "Rewards and not-shown notices logged.")
        self.ignored_keys = counter("ignored_keys", "Keys of requests that meant nothing.")
        self.load_failures = counter("model_load_failures", "Failures to read the ledger or load a model.")
        self.ship_failures = counter("ship_failures", "Failures to send the spool to the store.")
        self.stale = gauge("model_stale", "1 while a worker cannot follow the ledger.")
        self.spool_bytes = gauge("spool_bytes", "Log lines that wait for the store.")
        self.spool_limit = gauge("spool_limit_bytes", "The size at which requests are refused.")
        self.revision = Gauge(
            "banditflow_revision",
            "The oldest revision that a worker serves.",
            registry=registry,
            multiprocess_mode="livemin",
        )

    def render(self) -> bytes:
        if not (folder := os.environ.get(SHARED_FOLDER)):
            return generate_latest(self._registry)
        for worker in {int(path.stem.rpartition("_")[2]) for path in Path(folder).glob("gauge_live*.db")}:
            if not _is_running(worker):
                multiprocess.mark_process_dead(worker, folder)  # type: ignore[no-untyped-call]
        shared = CollectorRegistry()
        multiprocess.MultiProcessCollector(shared, folder)  # type: ignore[no-untyped-call]
        return generate_latest(shared)


def _is_running(process: int) -> bool:
    try:
        os.kill(process, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True
