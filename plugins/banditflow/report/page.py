"""Render the Learning page, the page of one result and the list of experiments, as HTML."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar

from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs
from pydantic import ValidationError

from banditflow.errors import BanditflowError
from banditflow.formatting import format_number, pluralize
from banditflow.monitoring.lift.result import is_all_uniform
from banditflow.monitoring.summary import CONDITIONS, ExperimentSummary
from banditflow.report import charts, facts, history
from banditflow.report.buttons import Trigger, buttons
from banditflow.report.names import ActionNames, name_of, titles
from banditflow.steps import trial_states
from banditflow.store.store import Store
from banditflow.times import show_duration, show_time

_Result = TypeVar("_Result")
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals |= {"name_of": name_of, "is_all_uniform": is_all_uniform}
_TEMPLATES.filters |= {
    "duration": show_duration,
    "time": lambda moment: show_time(moment.replace(microsecond=0)) if moment else "",
    "figure": lambda value: format_number(value) if isinstance(value, int | float) else "",
    "gain": partial(format_number, signed=True),
    "signed": "{:+z,.1%}".format,
    "percent": lambda share: "<1%" if 0 < share < 0.005 else f"{share:.0%}",
    "count": "{:,}".format,
    "of": pluralize,
    "who": lambda change: str(change.by or change.owner),
    "person": lambda change: change.by and change.by.kind == "run" and change.by.person,
    "sentence": lambda text: text[:1].upper() + text[1:],
}


@dataclass(frozen=True)
class ListEntry:
    """One line of a list of experiments. An experiment that cannot be opened has no summary."""

    name: str
    link: str
    sentence: str  # the worst finding, or why it cannot be opened
    summary: ExperimentSummary | None = None
    is_broken: bool = False  # its file is, so that its runs fail

    @classmethod
    def of(cls, store: Store, link: str) -> Self:
        """Check an experiment, and return its line."""
        summary = ExperimentSummary(store)
        return cls(store.experiment.name, link, summary.headline, summary)

    @property
    def condition(self) -> str:
        return self.summary.condition.name if self.summary else "unknown"

    @property
    def label(self) -> str:
        """The condition in a word or two."""
        if self.summary and self.summary.condition.is_store_missing:
            return "Store missing"
        return "Broken file" if self.is_broken else "OK" if self.condition == "ok" else self.condition.title()

    @property
    def tone(self) -> str:
        """The condition whose colour the line has."""
        if self.condition == "waiting" and self.summary and self.summary.condition.is_store_missing:
            return "unknown"
        return "alarm" if self.is_broken else self.condition

    @property
    def rank(self) -> tuple[int, str]:
        """The key that sorts the worst first."""
        return CONDITIONS.index(self.condition), self.name


@dataclass(frozen=True)
class Navigation:
    """The links around a page in Airflow. They are relative to the page."""

    airflow: str = ""  # the address of Airflow's home page; empty in a file, which does not update itself
    results: str = ""  # the address of a join's, model's or evaluation's page, with {} for its id
    others: Sequence[ListEntry] = ()  # the DAG's experiments, if it has several
    back: str = ""
    trigger: Trigger | None = None


class _Faults(dict[str, str]):
    """Why sections of the page are incomplete. A damaged file marks its section, and spares the others."""

    def read(self, section: str, read: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """Return the function's result, or None after noting its fault."""
        try:
            return read(*arguments)
        except (BanditflowError, OSError) as error:
            self.setdefault(section, str(error))
        except ValidationError as error:
            self.setdefault(section, f"A stored {error.title} is damaged. Restore the store from a backup.")
        return None


def render(store: Store, plotly_url: str | None = None, navigation: Navigation | None = None) -> str:
    """Render the Learning page. With no address to load it from, Plotly goes into the page."""
    summary, faults, navigation = ExperimentSummary(store), _Faults(), navigation or Navigation()
    state, windows = summary.state, summary.joins
    actions = faults.read("actions", facts.actions, store, state) or facts.Actions()
    explanation = faults.read("why", facts.explanation, store, state)
    trials, choice = faults.read("trials", facts.trials, store, state) or ([], None)
    ids = {*charts.commonest_actions(windows), *dict(actions.listed)}
    ids.update(*(audience.actions for audience in (explanation.audiences if explanation else ())))
    names = ActionNames(ids, faults.read("actions", titles, store, ids) or {})

    def judgements_for(section: str) -> history.JudgementsOf:
        return lambda output: faults.read(section, history.read_judgements, store, output) or {}

    figures: dict[str, Any] = {}
    if windows:
        figures = {
            "reward": charts.reward(state, windows, history.changes(state)),
            "shares": charts.action_shares(windows, names),
            "health": charts.join_health(windows),
            "delays": charts.delays(windows),
        }
    return _TEMPLATES.get_template("page.html").render(
        state=state,
        navigation=navigation,
        experiment=store.experiment,
        summary=summary,
        entry=ListEntry(store.experiment.name, "", summary.headline, summary),
        buttons=list(map(asdict, buttons(summary))) if navigation.trigger else [],
        faults=faults,
        live_periods=history.live_periods(state, judgements_for("reigns")),
        evaluations=history.evaluations(state, judgements_for("evaluations")),
        lineage=facts.lineage(state),
        trials=trials,
        choice=choice,
        actions=actions,
        names=names,
        explanation=explanation,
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


def overview(
    entries: Sequence[ListEntry], now: datetime, note: str = "", navigation: Navigation | None = None
) -> str:
    """Render the list of experiments."""
    template = _TEMPLATES.get_template("overview.html")
    return template.render(entries=entries, now=now, note=note, navigation=navigation)


def unopened(entry: ListEntry, navigation: Navigation) -> str:
    """Render the page of an experiment that cannot be opened."""
    return _TEMPLATES.get_template("notice.html").render(entry=entry, navigation=navigation)


def notice(text: str, sign_in: str = "") -> str:
    """Render a page that only says why there is nothing to show. `sign_in` is an address to link to."""
    template = _TEMPLATES.get_template("notice.html")
    return template.render(notice=text, sign_in=sign_in, navigation=Navigation())
