"""An experiment's store, opened."""

from functools import cached_property

from banditflow.errors import ConfigError
from banditflow.experiment import Experiment
from banditflow.store.dynamodb import DynamoJournal, require_one_ledger
from banditflow.store.firehose import MAX_RECORD_BYTES, put_lines
from banditflow.store.journal import FileJournal
from banditflow.store.ledger import Ledger
from banditflow.store.location import Location
from banditflow.store.outputs import Outputs
from banditflow.store.records import Role
from banditflow.store.session import Session
from banditflow.times import Clock, now


class Files:
    """The store without its ledger: all that a job may see."""

    def __init__(self, url: str, session: Session | None = None) -> None:
        self._url, self.session = url, session or Session()
        self.root = Location.of(url, self.session)
        self.outputs = Outputs(self.root)

    def name_of(self, url: str) -> str:
        """A place as it is recorded: relative if it lies in the store, so that the store can be moved."""
        return url.removeprefix(f"{self._url}/")

    def locate(self, name: str) -> Location:
        return Location.of(name, self.session) if name.startswith("/") or "://" in name else self.root / name

    def is_paused(self, trial_id: str) -> bool:
        """A remote job cannot know. Its task cancels it instead."""
        return False


class Store(Files):
    def __init__(self, experiment: Experiment, clock: Clock = now, session: Session | None = None) -> None:
        super().__init__(experiment.store, session or Session(experiment.aws.region))
        if self.root.is_local and (parts := experiment.aws.parts_needing_s3):
            raise ConfigError(
                f"store is {self.root}, out of reach for {', '.join(parts)}. Give s3://bucket/prefix."
            )
        self.experiment, self.clock = experiment, clock
        self.cache = self.root / "cache"
        self.decision_logs = tuple(map(self.name_of, experiment.logs.decisions)) or ("decisions",)
        self.reward_logs = tuple(map(self.name_of, experiment.logs.rewards)) or ("rewards",)

    @cached_property
    def ledger(self) -> Ledger:
        name, folder, dynamodb = self.experiment.name, self.root / "ledger", self.experiment.aws.dynamodb
        journal = (
            DynamoJournal(self.session, dynamodb.table, name, folder) if dynamodb else FileJournal(folder)
        )
        if dynamodb or not self.root.is_local:
            require_one_ledger(folder, dynamodb.table if dynamodb else None, journal)
        return Ledger(name, journal, self.root, self.clock)

    def is_paused(self, trial_id: str) -> bool:
        trial = self.ledger.state().trials.get(trial_id)
        return bool(trial and trial.state == "paused")

    def names(self, name: str) -> bool:
        """Whether a place lies in one that the experiment's file names. A form may name any other."""
        named = (self.root, *map(self.locate, (*self.decision_logs, *self.reward_logs)))
        return any(f"{self.locate(name)}/".startswith(f"{each}/") for each in named)

    def written_logs(self, role: Role) -> Location:
        """Where a server's lines go."""
        return self.locate((self.reward_logs if role == "rewards" else self.decision_logs)[0])

    def append_logs(self, role: Role, name: str, lines: bytes, under: Location | None = None) -> None:
        """Deliver a server's lines as the file YYYY/MM/DD/HH/.... Delivering them twice does no harm."""
        if streams := self.experiment.aws.firehose:
            stream = (role == "rewards" and streams.rewards) or streams.decisions
            each = lines.splitlines(keepends=True)
            put_lines(self.session, stream, (line for line in each if len(line) <= MAX_RECORD_BYTES))
            lines = b"".join(line for line in each if len(line) > MAX_RECORD_BYTES)
        if lines:
            (self.written_logs(role) / name).replace(lines, under)
