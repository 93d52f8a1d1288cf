"""The pages as HTML."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from banditflow.formatting import format_number, pluralize
from banditflow.monitoring.lift import lift
from banditflow.monitoring.status import check_condition
from banditflow.report import charts, deployments, earnings, facts, words
from banditflow.report.overview import Line
from banditflow.steps import trial_states
from banditflow.store import approvals
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import show_duration, show_time

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals["CONDITIONS"] = words.CONDITIONS
_TEMPLATES.filters |= {
    "duration": show_duration,
    "time": lambda moment: show_time(moment.replace(microsecond=0)) if moment else "",
    "figure": lambda value: format_number(value) if isinstance(value, int | float) else "",
    "gain": partial(format_number, signed=True),
    "signed": "{:+z,.1%}".format,
    "percent": lambda share: "<1%" if 0 < share < 0.005 else f"{share:.0%}",
    "count": "{:,}".format,
    "of": pluralize,
    "who": words.who,
    "describe": approvals.describe,
    "sentence": lambda text: text[:1].upper() + text[1:],
}


@dataclass(frozen=True)
class Setting:
    """What surrounds a page in Airflow. Links are relative to the page."""

    results: str = ""  # the address of a join's, model's or evaluation's page, with {} for its id
    others: Sequence[Line] = ()  # the DAG's experiments, if it has several
    back: str = ""


def render(store: Store, plotly_url: str | None = None, setting: Setting | None = None) -> str:
    """With no address to load it from, Plotly goes into the page."""
    condition = check_condition(store)
    state = condition.state or State()
    windows, earned = earnings.windows(state), earnings.earnings(state)
    figures: dict[str, Any] = {}
    if windows:
        figures = {
            "reward": charts.reward(state, windows, deployments.changes(state), earned),
            "shares": charts.action_shares(windows),
            "health": charts.join_health(windows),
            "delays": charts.delays(windows),
        }
    counts = [join.profile.counts for join in windows if join.profile]
    trials, choice = facts.trials(store, state)
    return _TEMPLATES.get_template("page.html").render(
        **_wording(state),
        setting=setting or Setting(),
        experiment=store.experiment,
        made=store.clock(),
        state=state,
        serving=deployments.serving(store, state),
        condition=condition,
        waiting=[approval for approval in approvals.recent(state, store.clock()) if not approval.ended],
        earned=earned,
        lift=lift(store, state),
        reigns=deployments.reigns(store, state),
        by_hand=[each for each in state.deployments if each.cause not in ("gate", "start")][::-1],
        evaluations=deployments.evaluations(store, state),
        lineage=facts.lineage(state),
        trials=trials,
        choice=choice,
        actions=facts.actions(store, state),
        explanation=facts.explanation(store, state),
        places=facts.places(windows),
        late=sum(each.get("rewards_late", 0) for each in counts),
        used=sum(each.get("rewards_used", 0) for each in counts),
        keys={name: figure.pop("keys") for name, figure in figures.items()},
        figures=figures,
        plotly_url=plotly_url,
        plotly=get_plotlyjs() if figures and not plotly_url else None,
    )


def result(store: Store, output: str, back: str) -> str | None:
    """One join, model or evaluation, if the store has it. A trial has a page before it has a model."""
    state, kind = store.ledger.state(), re.fullmatch(r"(join|model|evaluation)-[0-9a-f]{16}", output)
    manifest, trial = kind and store.outputs.find(output), state.trials.get(output)
    if not (manifest or trial):
        return None
    return _TEMPLATES.get_template("result.html").render(
        **_wording(state),
        experiment=store.experiment,
        output=output,
        back=back,
        about=facts.about(store, manifest) if manifest else [],
        counts=manifest and manifest.result.get("counts"),
        trial=trial and trial_states.details(store, trial),
        files=[store.root / manifest.path(name) for name in manifest.files] if manifest else [],
    )


def overview(lines: Sequence[Line], made: datetime, note: str = "") -> str:
    return _TEMPLATES.get_template("overview.html").render(lines=lines, made=made, note=note)


def notice(text: str, others: Sequence[Line] = ()) -> str:
    return _TEMPLATES.get_template("notice.html").render(notice=text, lines=others)


def _wording(state: State) -> dict[str, Any]:
    return {"name_of": partial(words.name_of, state), "said": partial(words.said, state)}
