"""What a server does between requests: follow the ledger, and ship the spool."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from prometheus_client import Counter

from banditflow.errors import BanditflowError, ConfigError
from banditflow.serving.decider import Decider
from banditflow.serving.last_good import LastGood
from banditflow.serving.metrics import Metrics, measure
from banditflow.serving.spool import Spool
from banditflow.store.machine import LAST_GOOD, StoreGoneError
from banditflow.store.store import Store

log = logging.getLogger(__name__)
FOLLOW_SECONDS = 1.0
STOP_SECONDS = 5
CHECK_SECONDS = 15


class BackgroundWork:
    """The periodic tasks of one experiment's server."""

    def __init__(self, store: Store, decider: Decider, spool: Spool, metrics: Metrics) -> None:
        self._store, self._decider, self._spool, self._metrics = store, decider, spool, metrics
        self._last_good = LastGood(spool.folder / LAST_GOOD)
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._tasks: list[tuple[PeriodicTask, float]] = []
        # Lines must reach the store within the grace, or their window is joined twice.
        experiment = store.experiment
        flush = max(min(experiment.serving.flush, experiment.rewards.grace / 2).total_seconds(), 0.25)
        self._shipping = self._every(flush, spool.ship, "Log lines stay in the spool", metrics.ship_failures)
        self._every(0.5, self._measure, "The spool cannot be measured", metrics.ship_failures)
        self._every(FOLLOW_SECONDS, self._follow, "The last good model stays in service")
        if experiment.catalogue:
            self._every(FOLLOW_SECONDS, self._follow_catalogue, "The last good catalogue stays in use")

    def load(self) -> None:
        """Load what the ledger says, or else what was last served from this machine."""
        try:
            self._follow()
        except Exception as error:
            if isinstance(error, ConfigError) or not (serving := self._last_good.load()):
                raise
            log.error("Starting with the last good model, revision %s: %s", serving.revision, error)
            self._decider.load(serving, self._last_good.outputs)
            self._metrics.load_failures.inc()
        try:
            self._follow_catalogue()
        except Exception as error:
            if not self._decider.items:
                if not (items := self._last_good.load_items()):
                    raise
                self._decider.use_items(items)
            log.error("Starting with the last good catalogue: %s", error)
            self._metrics.load_failures.inc()
        self._measure()

    def start(self) -> None:
        """Run each task in a thread of its own, so that a store which hangs holds up nothing else."""
        for task, seconds in self._tasks:
            self._threads.append(threading.Thread(target=self._repeat, args=(task, seconds), daemon=True))
            self._threads[-1].start()

    def watch(self) -> None:
        """Also keep the metrics of the experiment's condition fresh. Call this before `start`."""
        store = Store(self._store.experiment, self._store.clock, self._store.session)  # not shared by threads
        self._every(CHECK_SECONDS, partial(measure, store, self._metrics), "It cannot be judged").attempt()

    def stop(self) -> None:
        """Ship what is left. If the store is away, it stays in the spool for the next process."""
        self._stopping.set()
        self._shipping.attempt()
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may call this from any
                thread.join(STOP_SECONDS)

    def _every(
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

    def _follow(self) -> None:
        try:
            self._spool.known_store.require_same_id()
            served, current = self._last_good.load(), self._decider.refresh()
            # An emptied bucket or an old copy of the store must not take the last good model out of service.
            if served and served.revision > (revision := current.revision if current else 0):
                raise StoreGoneError(
                    f"{self._store.root} is at revision {revision}, "
                    f"but this machine has served {served.revision}"
                )
        except Exception:
            self._metrics.stale.set(1)
            raise
        self._metrics.stale.set(0)
        self._metrics.revision.set(self._decider.serving.revision)
        self._last_good.save(self._decider.serving, self._store.outputs)

    def _follow_catalogue(self) -> None:
        if self._store.experiment.catalogue:  # whose versions are written to the store
            self._spool.known_store.require_same_id()
        self._decider.follow_catalogue()
        if self._decider.items:
            self._last_good.save_items(self._decider.items)

    def _measure(self) -> None:
        self._metrics.revision.set(self._decider.serving.revision)
        self._metrics.spool_bytes.set(self._spool.measure())
        self._metrics.spool_limit.set(self._spool.limit)


class PeriodicTask:
    """Work that is repeated. Serving must outlast any fault of the store, so a failure is only reported."""

    def __init__(self, work: Callable[[], None], consequence: str, failures: Counter) -> None:
        self._work, self._consequence, self._failures = work, consequence, failures
        self._reported: str | None = None

    def attempt(self) -> None:
        """Do the work once. Count a failure, and log it unless it is the same as the last."""
        try:
            self._work()
        except Exception as error:
            self._failures.inc()
            if str(error) != self._reported:
                log.error("%s: %s", self._consequence, error, exc_info=not isinstance(error, BanditflowError))
            self._reported = str(error)
        else:
            self._reported = None
