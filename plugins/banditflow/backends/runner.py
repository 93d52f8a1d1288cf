"""What a step asks of whoever runs it. A command passes a LocalRunner, and an operator a TaskRunner."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from banditflow.jobs.spec import AnyPlan, Spec
from banditflow.logs.time_scan import Scanner
from banditflow.store.ledger.records import Evaluation, Join, Model
from banditflow.store.outputs import Manifest

StepRecord = Join | Model | Evaluation
Item = TypeVar("Item")


class Runner(Protocol):
    """A task may defer inside `run`. Its step then starts over, so all before it must be safe to repeat."""

    @property
    def owner(self) -> str:
        """Names the request in the ledger."""

    @property
    def trains_remotely(self) -> bool: ...

    def plan_once(self, kind: type[AnyPlan], plan: Callable[[], Sequence[AnyPlan]]) -> Sequence[AnyPlan]:
        """The plans of an earlier try, though the ledger has moved on; else those that `plan` gives."""

    def in_turn(self, items: Sequence[Item]) -> Iterator[Item]:
        """The items that no earlier try got through."""

    def run(self, spec: Spec) -> Manifest:
        """The spec's output: found if it exists, else made."""

    def run_all(self, specs: Sequence[Spec]) -> Iterator[Manifest]:
        """Their outputs in order. Remote jobs run side by side, and a task defers only before the first."""

    def scanner(self, key: str) -> Scanner | None:
        """What reads new log files elsewhere, if anything does. `key` tells a step's listings apart."""

    def log(self, line: str, *, warning: bool = False) -> None:
        """Tell the person a result."""

    def on_recorded(self, records: Sequence[StepRecord]) -> None:
        """These are in the ledger now, even if the step goes on to fail."""
