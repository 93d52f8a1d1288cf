"""The ledger's entries, and the state of an experiment that results from applying them in order."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from itertools import takewhile
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field

from banditflow.formatting import with_model_numbers
from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.format import FORMAT, Record
from banditflow.store.ledger.records import (
    BASELINE,
    LOGS,
    Alert,
    Choice,
    Deployment,
    Erasure,
    Evaluation,
    Exclusion,
    Finding,
    Import,
    Job,
    Join,
    Learned,
    Model,
    Pruning,
    Serving,
    Trial,
)
from banditflow.times import EPOCH, Instant, Span

KEPT_WINDOWS = 1000
KEPT_RECORDS = 200
_Record = TypeVar("_Record")


Event = Annotated[
    Job
    | Join
    | Import
    | Model
    | Trial
    | Choice
    | Evaluation
    | Approval
    | Deployment
    | Exclusion
    | Alert
    | Erasure
    | Pruning,
    Field(discriminator="kind"),
]


class Entry(Record):
    """One entry of the ledger, as it is stored."""

    format: int = FORMAT
    experiment: str
    at: Instant
    token: str  # lets a writer recognise its own entry after a retried write
    event: Event


class Segment(Span):
    """A stretch of time, and the newest join that covers it."""

    join: Join
    since: int  # the ledger entry from which its rows have been these
    metrics_since: int = 0  # and the entry from which its metrics have been these


class State(BaseModel):
    """What the ledger's entries add up to. Collections are oldest first, and `trim` drops their old part."""

    length: int = 0
    timeline: list[Segment] = []
    imports: dict[str, Import] = {}
    models: dict[str, Model] = {}
    numbers: dict[str, int] = {}  # of every model and trial there has been, counted from 1
    trials: dict[str, Trial] = {}
    choices: dict[str, Choice] = {}  # by cycle
    evaluations: dict[str, Evaluation] = {}
    approvals: dict[str, Approval] = {}
    deployments: list[Deployment] = []
    went_live: Deployment | None = None  # the last that changed the live model, however long ago
    jobs: dict[str, Job] = {}
    excluded: list[Exclusion] = []
    alerts: dict[str, Alert] = {}
    findings: dict[str, Finding] = {}  # those that have been announced, and have not cleared
    erasures: dict[str, Erasure] = {}
    pruned_before: Instant = EPOCH  # the rows of earlier windows are deleted
    rolled_back: set[str] = set()  # with their descendants
    past_canaries: list[str] = []
    trimmed_before: Instant = EPOCH  # the timeline is whole from here on
    trimmed_since: int = 0  # the newest `since` among the segments trimmed away

    @property
    def serving(self) -> Serving:
        """What the newest deployment serves."""
        return self.deployments[-1].serving if self.deployments else Serving()

    @property
    def live_period(self) -> list[Deployment]:
        """The deployments that have served the live model since it last went live, newest first."""
        live = self.serving.live
        return list(takewhile(lambda change: change.serving.live == live, reversed(self.deployments)))

    @property
    def freeze(self) -> Deployment | None:
        """The deployment that froze the experiment, while it is frozen."""
        freezes = (change for change in reversed(self.deployments) if change.cause == "freeze")
        return next(freezes, None) if self.serving.frozen else None

    @property
    def retirement(self) -> Deployment | None:
        """The deployment that retired the experiment, unless it has been unfrozen since."""
        return freeze if (freeze := self.freeze) and freeze.retired else None

    def numbered(self, text: str) -> str:
        """Return the text with each model's number, such as #12, in place of its id."""
        return with_model_numbers(text, self.numbers)

    def model_id(self, named: str | int) -> str:
        """Return the id that a number such as #12 or 12 stands for. Anything else is returned as text."""
        wanted = number_in(named)
        return next((key for key, number in self.numbers.items() if number == wanted), str(named))

    def segments(self, span: Span) -> list[Segment]:
        """Return the segments of the timeline that overlap this span."""
        first, last = self._overlapping(span)
        return self.timeline[first:last]

    def usable(self, span: Span) -> list[Segment]:
        """Return what may be learned from and judged on: joined, healthy, not excluded and not pruned."""
        return [
            piece
            for segment in self.segments(span)
            if not segment.join.failed_checks and segment.join.end > self.pruned_before
            for piece in segment.within(span.start, span.end).without(self.excluded)
        ]

    def windows(self, span: Span) -> list[Join]:
        """Return each join that still covers some of this span, oldest first."""
        return list({segment.join.id: segment.join for segment in self.segments(span)}.values())

    def usable_with_rows(self, span: Span) -> list[Segment]:
        """Return the usable segments whose join has decisions."""
        return [segment for segment in self.usable(span) if segment.join.rows]

    def usable_imports(self, span: Span) -> list[Import]:
        """Return the stretches of imported history that lie in `span` and are not excluded."""
        return [
            piece
            for imported in self.imports.values()
            if imported.overlaps(span)
            for piece in imported.within(span.start, span.end).without(self.excluded)
        ]

    def exclusion_in(self, learned: Learned) -> Exclusion | None:
        """Return an exclusion that overlaps these rows. Exclusions apply only to logs and imports."""
        applies = learned.dataset == LOGS or learned.dataset in self.imports
        return next(filter(learned.overlaps, self.excluded), None) if applies else None

    def learned_erased(self, model: Model) -> bool:
        """Return whether the model learned from units that have been erased since."""
        return any(erasure.touches(model) for erasure in self.erasures.values())

    def rollback_targets(self) -> list[str]:
        """Return the earlier live models, or the baseline, that may still be served, the latest first."""
        servable = {BASELINE, *(model.id for model in self.models.values() if not self.learned_erased(model))}
        allowed = servable - self.rolled_back - {self.serving.live}
        once_live = dict.fromkeys(change.serving.live for change in reversed(self.deployments))
        return [model_id for model_id in once_live if model_id and model_id in allowed]

    def newest_first(self) -> list[Model]:
        """Return the models by the age of their data, so that a backfill's models do not come first."""
        return sorted(self.models.values(), key=lambda model: model.learned_until)[::-1]

    def apply(self, event: Event) -> None:
        """Fold the next entry's event into this state."""
        self.length += 1
        match event:
            case Job():
                self.jobs[event.name] = event
            case Join():
                self._overlay(event)
            case Import():
                self.imports = {
                    key: old for key, old in self.imports.items() if old.checksum != event.checksum
                }
                if not event.removed:
                    self.imports[event.id] = event
            case Model():
                self.models.pop(event.id, None)  # so that it moves to the end
                self.models[event.id] = event
                self.numbers.setdefault(event.id, len(self.numbers) + 1)
                if event.parent in self.rolled_back and event.id != self.serving.live:
                    self.rolled_back.add(event.id)
            case Trial():
                if (old := self.trials.get(event.id)) and old.cycle != event.cycle:
                    del self.trials[event.id]
                self.trials[event.id] = event
                self.numbers.setdefault(event.id, len(self.numbers) + 1)
            case Choice():
                self.choices[event.cycle] = event
            case Evaluation():
                self.evaluations[event.id] = event
            case Approval():
                self.approvals[event.id] = event
            case Deployment():
                if (canary := self.serving.canary) and canary.model_id not in event.serving.shares:
                    self.past_canaries.append(canary.model_id)
                if event.serving.live != self.serving.live:
                    self.went_live = event
                self.rolled_back.update(event.rolled_back)
                self.rolled_back -= {event.serving.live}
                self.deployments.append(event)
            case Exclusion():
                self.excluded = [piece for span in self.excluded for piece in span.without([event])]
                if not event.lifted:
                    self.excluded.append(event)
            case Erasure():
                self.erasures[event.id] = event
            case Pruning():
                self.pruned_before = max(self.pruned_before, event.before)
                pruned = set(event.models)
                self.models = {key: model for key, model in self.models.items() if key not in pruned}
            case Alert():
                if event.id not in self.alerts:
                    self.findings.pop(event.finding.key, None)
                    if not event.cleared:
                        self.findings[event.finding.key] = event.finding
                self.alerts[event.id] = event

    def trim(self) -> None:
        """Forget what a routine run does not need, so that reading the state does not slow with age."""
        filled = [segment for segment in self.timeline if segment.join.rows and not segment.join.open_metrics]
        if len(filled) > KEPT_WINDOWS:
            self.trimmed_before = max(self.trimmed_before, filled[-KEPT_WINDOWS].start)
        old = bisect_right(self.timeline, self.trimmed_before, key=lambda segment: segment.end)
        self.trimmed_since = max([self.trimmed_since, *(segment.since for segment in self.timeline[:old])])
        del self.timeline[:old]
        needed = {*self.serving.shares, *(model.id for model in self.newest_first()[:10])}
        self.models = _recent(self.models, needed)
        self.evaluations = _recent(self.evaluations)
        self.approvals = _recent(self.approvals)
        self.jobs = _recent(self.jobs)
        paused = {trial.id for trial in self.trials.values() if trial.state == "paused"}
        self.trials = _recent(self.trials, paused)
        self.choices = _recent(self.choices)
        self.alerts = _recent(self.alerts)
        del self.deployments[:-KEPT_RECORDS], self.past_canaries[:-KEPT_RECORDS]

    def mutable_copy(self) -> "State":
        """Return a copy that can be folded further while readers keep this state."""
        return self.model_copy(
            update={name: value.copy() for name, value in self if isinstance(value, list | dict | set)}
        )

    def _overlapping(self, span: Span) -> tuple[int, int]:
        return (
            bisect_right(self.timeline, span.start, key=lambda segment: segment.end),
            bisect_left(self.timeline, span.end, key=lambda segment: segment.start),
        )

    def _overlay(self, join: Join) -> None:
        """Put a join into the timeline, over whatever covered its span."""
        first, last = self._overlapping(join)
        covered = self.timeline[first:last]
        # New files that change no row leave the models that learned these rows valid.
        same_rows = [(old.span, old.join.span, old.join.rows_digest) for old in covered] == [
            (join.span, join.span, join.rows_digest)
        ]
        same_metrics = same_rows and covered[0].join.metrics == join.metrics
        added = Segment(
            start=join.start,
            end=join.end,
            join=join,
            since=covered[0].since if same_rows else self.length,
            metrics_since=covered[0].metrics_since if same_metrics else self.length,
        )
        remains = [piece for old in covered for piece in old.without([join])]
        self.timeline[first:last] = sorted([*remains, added], key=lambda segment: segment.start)


def number_in(named: str | int) -> int | None:
    """Return the number in a name such as #12 or 12, or None."""
    match = re.fullmatch(r"#?([0-9]{1,12})", str(named).strip())
    return int(match[1]) if match else None


def _recent(records: dict[str, _Record], needed: Collection[str | None] = ()) -> dict[str, _Record]:
    first = len(records) - KEPT_RECORDS
    return {
        key: record for index, (key, record) in enumerate(records.items()) if index >= first or key in needed
    }
