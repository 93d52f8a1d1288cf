"""Prometheus metrics. Several workers share theirs through files, so that any of them can answer."""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    generate_latest,
    multiprocess,
)

from banditflow.monitoring.condition import CONDITION_CODES, check_condition
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.store.store import Store

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class Registry:
    """The metrics of one process."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._families: dict[str, Any] = {}

    def family(self, kind: Any, name: str, description: str, labels: list[str], **options: Any) -> Any:
        """Return the metric family with this name, and create it on first use."""
        if name not in self._families:
            self._families[name] = kind(
                f"banditflow_{name}", description, labels, registry=self._registry, **options
            )
        return self._families[name]

    def render(self, experiments: Collection[str] | None = None) -> bytes:
        """Return the text that Prometheus reads, for these experiments or for all."""
        registry = self._registry
        if folder := os.environ.get(SHARED_FOLDER):
            for worker in {int(path.stem.rpartition("_")[2]) for path in Path(folder).glob("gauge_live*.db")}:
                if not _is_running(worker):
                    multiprocess.mark_process_dead(worker, folder)  # type: ignore[no-untyped-call]
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry, folder)  # type: ignore[no-untyped-call]
        return generate_latest(
            registry if experiments is None else _ExperimentCollector(registry, experiments)
        )


class Metrics:
    """The metrics of one experiment. Where a process serves several, a label tells them apart."""

    def __init__(self, registry: Registry | None = None, experiment: str | None = None) -> None:
        shared, labels = registry or Registry(), ["experiment"] if experiment else []
        self.render = partial(shared.render, [experiment] if experiment else None)

        def metric(kind: Any, name: str, description: str, **options: Any) -> Any:
            family = shared.family(kind, name, description, labels, **options)
            return family.labels(experiment) if experiment else family

        counter, gauge = partial(metric, Counter), partial(metric, Gauge, multiprocess_mode="livemax")
        requests = shared.family(
            Histogram,
            "request_seconds",
            "Time to answer a request.",
            [*labels, "route", "status"],
            buckets=_SECONDS,
        )
        self.timer = partial(requests.labels, experiment) if experiment else requests.labels
        self.decisions = counter("decisions", "Decisions made and logged.")
        self.repeats = counter("repeats", "Requests that got the action which their unit holds.")
        self.rewards = counter("rewards", "Rewards and not-shown notices logged.")
        self.ignored_keys = counter("ignored_keys", "Unknown keys in requests, which were ignored.")
        self.load_failures = counter("model_load_failures", "Failures to read the ledger or load a model.")
        self.ship_failures = counter("ship_failures", "Failures to send the spool to the store.")
        self.stale = gauge("model_stale", "1 while a worker cannot follow the ledger.")
        self.file_stale = gauge("file_stale", "1 while a worker cannot load the experiment's file.")
        self.condition = gauge("condition", "0 ok, 1 waiting, 2 warning, 3 alarm.")
        self.model_age = gauge("model_age_seconds", "For how long the live model has been live.")
        self.window_reward = gauge(
            "window_reward", "The mean reward, with its parts, of the last window whose parts are all known."
        )
        self.spool_bytes = gauge("spool_bytes", "Log lines that wait for the store.")
        self.spool_limit = gauge("spool_limit_bytes", "The size at which requests are refused.")
        self.revision = gauge(
            "revision", "The oldest revision that a worker serves.", multiprocess_mode="livemin"
        )


@dataclass
class _ExperimentCollector:
    registry: CollectorRegistry
    experiments: Collection[str]

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            labelled = ((sample, sample.labels.get("experiment")) for sample in family.samples)
            family.samples = [sample for sample, experiment in labelled if experiment in self.experiments]
            yield family


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def update_condition(store: Store, metrics: Metrics) -> None:
    """Set the gauges that describe the experiment, from the ledger alone."""
    summary = ExperimentSummary(store, check_condition(store, live_checks=False))
    metrics.condition.set(CONDITION_CODES[summary.condition.name])
    if summary.condition.state:
        since = summary.live_since
        metrics.model_age.set((summary.now - since).total_seconds() if since else math.nan)
        metrics.window_reward.set(math.nan if (reward := summary.latest_reward) is None else reward)
