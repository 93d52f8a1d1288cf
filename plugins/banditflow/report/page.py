"""Render the Learning page, the page of one result and the list of experiments, as HTML."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from itertools import zip_longest

from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from banditflow.evaluation.rulings import sentence_of
from banditflow.formatting import format_number, pluralize
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.messages.message import model_name, text_of
from banditflow.monitoring.lift.result import is_all_uniform
from banditflow.monitoring.summary import LISTED, ExperimentSummary
from banditflow.report import charts
from banditflow.report.buttons import TriggerableDag, buttons
from banditflow.report.entries import ListEntry
from banditflow.report.evaluations import latest_evaluations
from banditflow.report.names import ActionNames
from banditflow.steps import evaluate, train, trial_states
from banditflow.storage.digests import DIGEST
from banditflow.store.ledger.records import Join, Model
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, show_duration, show_time

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals |= {"model_name": model_name, "is_all_uniform": is_all_uniform, "LISTED": LISTED}
_TEMPLATES.filters |= {
    "duration": show_duration,
    "time": lambda moment: show_time(moment.replace(microsecond=0)) if moment else "",
    "number": lambda value: format_number(value) if isinstance(value, int | float) else "",
    "gain": partial(format_number, signed=True),
    "signed": "{:+z,.1%}".format,
    "percent": lambda share: "<1%" if 0 < share < 0.005 else f"{share:.0%}",
    "count": "{:,}".format,
    "pluralize": pluralize,
    "who": lambda change: str(change.by or change.owner),
    "person": lambda change: change.by and change.by.kind == "run" and change.by.person,
    "upper_first": lambda text: text[:1].upper() + text[1:],
}


@dataclass(frozen=True)
class Navigation:
    """The links around a page in Airflow. They are relative to the page."""

    airflow: str = ""  # the address of Airflow's home page; empty in a file, which does not update itself
    results: str = ""  # the address of a join's, model's or evaluation's page, with {} for its id
    others: Sequence[ListEntry] = ()  # the DAG's experiments, if it has several
    back: str = ""
    dag: TriggerableDag | None = None  # for the buttons


def render(store: Store, plotly_url: str | None = None, navigation: Navigation | None = None) -> str:
    """Render the Learning page. With no address to load it from, Plotly goes into the page."""
    summary, navigation = ExperimentSummary(store), navigation or Navigation()
    state, windows, names = summary.state, summary.joins, ActionNames(summary.titles)
    trials, choice = ([], None) if "trials" in summary.unreadable else summary.latest_cycle
    figures = charts.figures(summary, names) if windows else {}
    return _TEMPLATES.get_template("page.html").render(
        state=state,
        navigation=navigation,
        experiment=store.experiment,
        summary=summary,
        entry=ListEntry.of(summary),
        buttons=list(map(asdict, buttons(summary))) if navigation.dag else [],
        evaluations=list(latest_evaluations(summary)),
        lineage=_lineage(state),
        trials=[trial_states.describe(store, state, trial) for trial in trials],
        choice=choice,
        names=names,
        places=_places(windows),
        late=sum(join.lines("rewards_late") for join in windows),
        used=sum(join.lines("rewards_used") for join in windows),
        legends={name: figure.pop("legend") for name, figure in figures.items()},
        figures=figures,
        plotly_url=plotly_url,
        plotly=get_plotlyjs() if figures and not plotly_url else None,
    )


def result(store: Store, output: str, back: str) -> str | None:
    """Render one join, model, trial or evaluation; None if the store does not have it."""
    state, kind = store.ledger.state(), re.fullmatch(f"(join|model|evaluation)-{DIGEST}", output)
    manifest, trial = kind and store.outputs.find(output), state.trials.get(output)
    if not (manifest or trial):
        return None
    return _TEMPLATES.get_template("result.html").render(
        state=state,
        experiment=store.experiment,
        output=output,
        back=back,
        about=_describe_output(store, manifest) if manifest else [],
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


def _lineage(state: State) -> list[Model]:
    """Return the live model and its nearest ancestors."""
    models: list[Model] = []
    model_id = state.serving.live
    while model_id in state.models and len(models) < LISTED:
        models.append(state.models[model_id])
        model_id = models[-1].parent
    return models


def _places(windows: Sequence[Join]) -> list[tuple[int, float]]:
    """Return how often each place of the slates was filled, and its mean reward."""
    by_place = zip_longest(*(join.profile.places for join in windows if join.profile), fillvalue=(0, 0))
    totals = (map(sum, zip(*place, strict=True)) for place in by_place)
    return [(filled, earned / filled) for filled, earned in totals]


def _describe_output(store: Store, manifest: Manifest) -> list[str]:
    """Write the paragraphs on a join, model or evaluation."""
    if manifest.id.startswith("model"):
        return [
            train.describe(store.ledger.model(manifest.id)),
            *train.readings(manifest),
            *train.notes(manifest),
        ]
    if manifest.id.startswith("evaluation"):
        rulings = EvaluateResult.model_validate(manifest.result).rulings
        return [sentence_of(rulings) if rulings else manifest.result["sentence"], *evaluate.figures(manifest)]
    totals = "{}, {matched:,} with a reward; reward sum {reward_sum:,.10g}.".format(
        pluralize(manifest.result["rows"], "row"), **manifest.result
    )
    for join in store.ledger.state().windows(ALL_TIME):
        if join.id == manifest.id:
            return [f"{join.span}: {totals}", *(text_of(join.messages_of(check)) for check in join.problems)]
    return [totals]
