"""Render the Learning page, the page of one result and the list of experiments, as HTML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Self

from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from banditflow.formatting import format_number, pluralize
from banditflow.monitoring.lift.result import is_all_uniform
from banditflow.monitoring.summary import CONDITIONS, ExperimentSummary
from banditflow.report import charts, facts, history
from banditflow.steps import trial_states
from banditflow.store import approvals
from banditflow.store.ledger.records import BASELINE
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import show_duration, show_time


def _name_of(state: State, model_id: str | None) -> str:
    """Return what the pages call a model."""
    if model_id == BASELINE:
        return "the application's rule"
    return state.numbered(model_id) if model_id else "random actions"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals |= {"name_of": _name_of, "is_all_uniform": is_all_uniform}
_TEMPLATES.filters |= {
    "duration": show_duration,
    "time": lambda moment: show_time(moment.replace(microsecond=0)) if moment else "",
    "figure": lambda value: format_number(value) if isinstance(value, int | float) else "",
    "gain": partial(format_number, signed=True),
    "signed": "{:+z,.1%}".format,
    "percent": lambda share: "<1%" if 0 < share < 0.005 else f"{share:.0%}",
    "condition": lambda name: "OK" if name == "ok" else name.title(),
    "count": "{:,}".format,
    "of": pluralize,
    "who": lambda change: str(change.by or change.owner),
    "describe": approvals.describe,
    "sentence": lambda text: text[:1].upper() + text[1:],
}


@dataclass(frozen=True)
class ListEntry:
    """One line of a list of experiments. An experiment that cannot be opened has no summary."""

    name: str
    link: str
    sentence: str  # the worst finding, or why it cannot be opened
    summary: ExperimentSummary | None = None

    @classmethod
    def of(cls, store: Store, link: str) -> Self:
        """Check an experiment, and return its line."""
        summary = ExperimentSummary(store)
        return cls(store.experiment.name, link, summary.headline, summary)

    @property
    def condition(self) -> str:
        return self.summary.condition.name if self.summary else "unknown"

    @property
    def rank(self) -> tuple[int, str]:
        """The key that sorts the worst first."""
        return CONDITIONS.index(self.condition), self.name


@dataclass(frozen=True)
class Navigation:
    """The links around a page in Airflow. They are relative to the page."""

    results: str = ""  # the address of a join's, model's or evaluation's page, with {} for its id
    others: Sequence[ListEntry] = ()  # the DAG's experiments, if it has several
    back: str = ""


def render(store: Store, plotly_url: str | None = None, navigation: Navigation | None = None) -> str:
    """Render the Learning page. With no address to load it from, Plotly goes into the page."""
    summary = ExperimentSummary(store)
    state, windows = summary.state, summary.joins
    figures: dict[str, Any] = {}
    if windows:
        figures = {
            "reward": charts.reward(state, windows, history.changes(state)),
            "shares": charts.action_shares(windows),
            "health": charts.join_health(windows),
            "delays": charts.delays(windows),
        }
    trials, choice = facts.trials(store, state)
    return _TEMPLATES.get_template("page.html").render(
        state=state,
        navigation=navigation or Navigation(),
        experiment=store.experiment,
        summary=summary,
        live_periods=history.live_periods(store, state),
        evaluations=history.evaluations(store, state),
        lineage=facts.lineage(state),
        trials=trials,
        choice=choice,
        actions=facts.actions(store, state),
        explanation=facts.explanation(store, state),
        places=facts.places(windows),
        late=sum(join.lines("rewards_late") for join in windows),
        used=sum(join.lines("rewards_used") for join in windows),
        keys={name: figure.pop("keys") for name, figure in figures.items()},
        figures=figures,
        plotly_url=plotly_url,
        plotly=get_plotlyjs() if figures and not plotly_url else None,
    )


def result(store: Store, output: str, back: str) -> str | None:
    """Render one join, model, trial or evaluation; None if the store does not have it."""
    state, kind = store.ledger.state(), re.fullmatch(r"(join|model|evaluation)-[0-9a-f]{16}", output)
    manifest, trial = kind and store.outputs.find(output), state.trials.get(output)
    if not (manifest or trial):
        return None
    return _TEMPLATES.get_template("result.html").render(
        state=state,
        experiment=store.experiment,
        output=output,
        back=back,
        about=facts.about(store, manifest) if manifest else [],
        counts=manifest and manifest.result.get("counts"),
        trial=trial and trial_states.details(store, trial),
        files=[store.root / manifest.path(name) for name in manifest.files] if manifest else [],
    )


def overview(entries: Sequence[ListEntry], now: datetime, note: str = "") -> str:
    """Render the list of experiments."""
    return _TEMPLATES.get_template("overview.html").render(entries=entries, now=now, note=note)


def notice(text: str, others: Sequence[ListEntry] = ()) -> str:
    """Render a page that only says why there is nothing to show."""
    return _TEMPLATES.get_template("notice.html").render(notice=text, entries=others)
