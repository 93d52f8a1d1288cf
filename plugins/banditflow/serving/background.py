"""A server's periodic tasks: following the ledger, shipping the spool, and keeping the last good model."""

import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import Counter
from pydantic import RootModel

from banditflow.errors import BanditflowError, ConfigError, DataError, RetiredError
from banditflow.serving.decider import Decider
from banditflow.serving.metrics import Metrics, update_condition
from banditflow.serving.spool import Spool, locked
from banditflow.serving.sticky import StickyDecider
from banditflow.storage.caches import read_cache
from banditflow.storage.location import Location
from banditflow.store.assignments.assignments import DatabaseUnavailableError
from banditflow.store.catalogue_files import LocalCopy
from banditflow.store.ledger.records import Serving
from banditflow.store.machine import LAST_GOOD, StoreGoneError
from banditflow.store.outputs import Outputs, folder_of
from banditflow.store.store import Store

log = logging.getLogger(__name__)
FOLLOW_SECONDS = 1.0
STOP_SECONDS = 5
CHECK_SECONDS = 15
ABANDONED_SECONDS = 5


class BackgroundWork:
    """The periodic tasks of one experiment's server."""

    def __init__(self, store: Store, decider: Decider, spool: Spool, metrics: Metrics) -> None:
        self._store, self._decider, self._spool, self._metrics = store, decider, spool, metrics
        self._last_good = LastGood(spool.folder / LAST_GOOD)
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._tasks: list[tuple[PeriodicTask, float]] = []
        experiment = store.experiment
        # Ship at least twice within the grace, since a late line has its window joined twice.
        flush_seconds = max(min(experiment.serving.flush, experiment.rewards.grace / 2).total_seconds(), 0.25)
        self._shipping = self._schedule(
            flush_seconds, spool.ship, "Log lines stay in the spool", metrics.ship_failures
        )
        self._schedule(0.5, self._update_gauges, "The spool cannot be measured", metrics.ship_failures)
        self._schedule(FOLLOW_SECONDS, self._follow_ledger, "The last good model stays in service")
        if experiment.catalogue:
            self._schedule(FOLLOW_SECONDS, self._follow_catalogue, "The last good catalogue stays in use")

    def load(self) -> None:
        """Load what the ledger says, or else what was last served from this machine."""
        try:
            self._follow_ledger()
        except Exception as error:
            if isinstance(error, ConfigError | RetiredError) or not (serving := self._last_good.load()):
                raise
            log.error("Starting with the last good model, revision %s: %s", serving.revision, error)
            self._decider.load(serving, self._last_good.outputs)
            self._metrics.load_failures.inc()
        try:
            self._follow_catalogue()
        except Exception as error:
            if not self._decider.items:
                config = self._store.experiment.catalogue
                if not (items := config and self._last_good.catalogue.load(config.rules)):
                    raise
                self._decider.use_items(items)
            log.error("Starting with the last good catalogue: %s", error)
            self._metrics.load_failures.inc()
        self._update_gauges()

    def start(self) -> None:
        """Run each task in a thread of its own, so that a store which hangs holds up nothing else."""
        for task, seconds in self._tasks:
            self._threads.append(threading.Thread(target=self._repeat, args=(task, seconds), daemon=True))
            self._threads[-1].start()

    def add_condition_metrics(self) -> None:
        """Keep the metrics of the experiment's condition fresh. Call this before `start`."""
        store = Store(self._store.experiment, self._store.clock, self._store.session)  # not shared
        task = self._schedule(
            CHECK_SECONDS, partial(update_condition, store, self._metrics), "No condition is known"
        )
        task.attempt()

    def add_sticky_recovery(self, sticky: StickyDecider) -> None:
        """Check that the database is this store's, and keep logging what dead processes left in it."""
        with suppress(DatabaseUnavailableError, DataError):  # requests get a 503 until it is back
            sticky.assignments.require_marker()
        self._schedule(ABANDONED_SECONDS, sticky.log_abandoned, "Units' actions cannot be read")

    def ship_pending(self) -> None:
        """Ship the spool if it has lines, even after `stop`."""
        if self._spool.measure():
            self._shipping.attempt()

    def stop(self) -> None:
        """Ship what is left. If the store is unavailable, it stays in the spool for the next process."""
        self._stopping.set()
        self._spool.keeps_files_open = False
        self._shipping.attempt()
        for thread in self._threads:
            if thread is not threading.current_thread():  # a finalizer may call this in any thread
                thread.join(STOP_SECONDS)

    def _schedule(
        self, seconds: float, work: Callable[[], None], consequence: str, failures: Counter | None = None
    ) -> "PeriodicTask":
        """Add a task for `start` to run. By default, its failures count as failures to load."""
        message = f"{self._store.experiment.name}: {consequence}"
        task = PeriodicTask(work, message, failures or self._metrics.load_failures)
        self._tasks.append((task, seconds))
        return task

    def _repeat(self, task: "PeriodicTask", seconds: float) -> None:
        while not self._stopping.wait(seconds):
            task.attempt()

    def _follow_ledger(self) -> None:
        try:
            self._spool.known_store.require_same_id()
            served = self._last_good.load()
            current = self._decider.refresh()
            revision = current.revision if current else 0
            # An emptied bucket or an old copy of the store must not take the last good model out of service.
            if served and served.revision > revision:
                raise StoreGoneError(
                    f"{self._store.root} is at revision {revision}, "
                    f"but this machine has served {served.revision}"
                )
        except Exception as error:
            self._metrics.stale.set(1)
            if isinstance(error, DataError):  # entries may be missing because someone meant to delete them
                self._store.require_not_deleted()
            raise
        self._metrics.stale.set(0)
        self._last_good.save(self._decider.serving, self._store.outputs)

    def _follow_catalogue(self) -> None:
        if self._store.experiment.catalogue:  # following it writes to the store, so check the store first
            self._spool.known_store.require_same_id()
        self._decider.follow_catalogue()
        if self._decider.items:
            self._last_good.catalogue.save(self._decider.items)

    def _update_gauges(self) -> None:
        self._metrics.revision.set(self._decider.serving.revision)
        self._metrics.spool_bytes.set(self._spool.measure())
        self._metrics.spool_limit.set(self._spool.limit)


class PeriodicTask:
    """Work that is repeated. Serving must outlast any fault of the store, so a failure is only reported."""

    def __init__(self, work: Callable[[], None], consequence: str, failures: Counter | None) -> None:
        self._work, self._consequence, self._failures = work, consequence, failures
        self._last_error: str | None = None

    def attempt(self) -> bool:
        """Do the work once, and return whether it succeeded. Count a failure, and log it if it is new."""
        try:
            self._work()
        except Exception as error:
            if self._failures:
                self._failures.inc()
            if str(error) != self._last_error:
                log.error("%s: %s", self._consequence, error, exc_info=not isinstance(error, BanditflowError))
            self._last_error = str(error)
        else:
            self._last_error = None
        return self._last_error is None


class LastGood:
    """A local copy of the deployment, its models and the catalogue, so that a restart needs no store."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._serving_file = Location.of(str(folder / "serving.json"))
        self.outputs = Outputs(Location.of(str(folder)))
        self.catalogue = LocalCopy(folder)

    def load(self) -> Serving | None:
        """Return the saved deployment, if there is one. Its models are in `outputs`."""
        return read_cache(self._serving_file, Serving.model_validate_json)

    def save(self, serving: Serving, source: Outputs) -> None:
        """Save a deployment with its models, and delete the models of earlier ones."""
        if self.load() == serving:
            return
        self.folder.mkdir(exist_ok=True)
        with locked(self.folder / "keeping.lock"):
            if (saved := self.load()) and saved.revision > serving.revision:  # another worker is ahead
                return
            for model_id in serving.models:
                if not self.outputs.find(model_id):
                    with source.fetched(model_id) as copy:
                        self.outputs.publish(model_id, copy, RootModel[dict[str, Any]]({}))
            self._serving_file.replace(serving.model_dump_json().encode())
            in_use = {self.folder / folder_of(model_id) for model_id in serving.models}
            for old in set(self.folder.glob("*/*")) - in_use:
                shutil.rmtree(old)
