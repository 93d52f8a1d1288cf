"""An experiment's store: its outputs, logs and ledger."""

from typing import Protocol

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, RetiredError
from banditflow.logs.locations import LogLocations
from banditflow.runtime import cached_property
from banditflow.storage.location import StoreFolder
from banditflow.storage.session import Session
from banditflow.store.erased import ErasedLineFilter
from banditflow.store.ledger.dynamodb import DynamoJournal, require_one_ledger
from banditflow.store.ledger.journal import FileJournal
from banditflow.store.ledger.ledger import Ledger
from banditflow.store.outputs import Outputs
from banditflow.times import Clock, now, show_times_in

DELETED = "ledger/deleted"  # all that is left of a deleted store. It holds the experiment's name.


class Memory(Protocol):
    """Keeps a few texts about a store outside it, by which to notice that it is lost."""

    holder: str  # who remembers, for messages

    def read(self, key: str) -> str | None:
        """Return what was written under this key."""

    def write(self, key: str, value: str) -> None:
        """Keep a text under this key."""


class StoreFiles(StoreFolder):
    """The store without its ledger: all that a job may see."""

    def __init__(self, url: str, session: Session | None = None) -> None:
        super().__init__(url, session)
        self.outputs = Outputs(self.root)

    def is_paused(self, trial_id: str) -> bool:
        """Return False, since a remote job cannot see the ledger. Its task cancels it instead."""
        return False


class Store(StoreFiles):
    """The store of one experiment, with its settings, clock, logs and ledger."""

    memory: Memory | None = None  # in place of this machine's files
    sees_catalogue = True  # false on a machine that is not meant to have the catalogue's file

    def __init__(self, experiment: Experiment, clock: Clock = now, session: Session | None = None) -> None:
        super().__init__(experiment.store, session or Session(experiment.aws.region))
        require_reachable(experiment)
        self.experiment, self.clock = experiment, clock
        show_times_in(experiment.timezone)  # in this thread, until another store is opened
        self.logs = LogLocations(self, experiment, clock, ErasedLineFilter(self.root))

    @cached_property
    def ledger(self) -> Ledger:
        name, folder, dynamodb = self.experiment.name, self.root / "ledger", self.experiment.aws.dynamodb
        self.require_not_deleted()
        journal = (
            DynamoJournal(self.session, dynamodb.table, name, folder) if dynamodb else FileJournal(folder)
        )
        if dynamodb or not self.root.is_local:
            require_one_ledger(folder, dynamodb.table if dynamodb else None, journal)
        return Ledger(name, journal, self.root, self.clock)

    def require_not_deleted(self) -> None:
        """Raise RetiredError if `retire --delete-store` has deleted this store."""
        if (owner := (self.root / DELETED).read()) is None:
            return
        if (name := owner.decode()) != self.experiment.name:
            raise ConfigError(f"{self.root} was the store of {name!r}. Choose another store.")
        raise RetiredError(
            f"{name} is retired, and its store has been deleted. To start afresh, choose another store."
        )

    def numbered(self, text: object) -> str:
        """Put models' numbers in place of their ids. It does no I/O, so it is safe in error handlers."""
        is_ledger_open = "ledger" in vars(self)
        return self.ledger.numbered(str(text)) if is_ledger_open else str(text)

    def is_paused(self, trial_id: str) -> bool:
        """Return whether someone has paused this trial."""
        trial = self.ledger.state().trials.get(trial_id)
        return bool(trial and trial.state == "paused")


def require_reachable(experiment: Experiment) -> None:
    """Raise ConfigError if the experiment uses an AWS service that cannot reach its store."""
    if not experiment.store.startswith("s3://") and (services := experiment.aws.services_needing_s3):
        raise ConfigError(
            f"store is {experiment.store}, out of reach for {', '.join(services)}. Give s3://bucket/prefix."
        )
