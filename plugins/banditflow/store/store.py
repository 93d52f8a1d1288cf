"""An experiment's store, opened."""

from banditflow.experiment import Experiment
from banditflow.store.ledger import FileJournal, Ledger
from banditflow.store.location import Location
from banditflow.store.outputs import Outputs
from banditflow.store.records import Role
from banditflow.times import Clock, now


class Files:
    """The store without its ledger: all that a job may see."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.root = Location.of(url)
        self.outputs = Outputs(self.root)

    def name_of(self, url: str) -> str:
        """A place as it is recorded: relative if it lies in the store, so that the store can be moved."""
        return url.removeprefix(f"{self._url}/")

    def locate(self, name: str) -> Location:
        return Location.of(name) if name.startswith("/") or "://" in name else self.root / name


class Store(Files):
    def __init__(self, experiment: Experiment, clock: Clock = now) -> None:
        super().__init__(experiment.store)
        self.experiment, self.clock = experiment, clock
        self.cache = self.root / "cache"
        self.ledger = Ledger(experiment.name, FileJournal(self.root / "ledger"), self.cache / "ledger", clock)
        self.decision_logs = tuple(map(self.name_of, experiment.logs.decisions)) or ("decisions",)
        self.reward_logs = tuple(map(self.name_of, experiment.logs.rewards)) or ("rewards",)

    def append_logs(self, role: Role, name: str, lines: bytes) -> None:
        """Deliver a server's lines as the file YYYY/MM/DD/HH/.... Delivering them twice does no harm."""
        places = self.reward_logs if role == "rewards" else self.decision_logs
        (self.locate(places[0]) / name).replace(lines)
