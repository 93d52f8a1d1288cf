"""The Learning tab's buttons. A button only fills in the trigger form, and Airflow does the rest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from banditflow.errors import BanditflowError
from banditflow.messages.message import model_name
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.steps import rollback
from banditflow.steps.options import UNIFORM
from banditflow.store.ledger.records import BASELINE


@dataclass(frozen=True)
class TriggerableDag:
    """A DAG that follows the trigger form, and that the reader may trigger."""

    dag_id: str
    is_paused: bool
    has_other_tasks: bool  # not banditflow's; a run starts them too


@dataclass(frozen=True)
class Button:
    """A change to what is served, with the words that ask for confirmation."""

    label: str
    question: str
    effect: str
    form: dict[str, str]


def buttons(summary: ExperimentSummary) -> Iterator[Button]:
    """Yield the changes that can be made now. A rollback's form names both models, as its question does."""
    state, serving = summary.state, summary.serving
    if not state.length or summary.condition.name == "retired":
        return
    live = state.numbered(model_name(serving.live))
    if serving.live in serving.models:
        target = _rollback_target(summary)
        yield Button(
            "Roll back",
            f"Roll back from {live} to {state.numbered(model_name(target))}?",
            f"{live}, any canary and the models built on them are not served again, unless you force one.",
            {"action": "rollback", "rollback_from": str(serving.live), "model_id": target or UNIFORM},
        )
    if serving.canary:
        yield Button(
            "End the canary",
            f"Roll back the canary {state.numbered(serving.canary.model_id)}?",
            f"All traffic goes to {live}. The canary and the models built on it are not served again.",
            {"action": "rollback", "rollback_from": serving.canary.model_id},
        )
    if serving.frozen:
        effect = f"A model that passes the gate may replace {live} again."
        yield Button("Unfreeze", f"Unfreeze {live}?", effect, {"action": "unfreeze"})
    else:
        effect = "Training goes on, but only a rollback changes what is served until you unfreeze."
        yield Button("Freeze", f"Freeze {live}?", effect, {"action": "freeze"})


def _rollback_target(summary: ExperimentSummary) -> str | None:
    """Return the model before the live one; or else the baseline rule, or None for uniform choices."""
    for is_whole in (False, True):  # the whole state takes longer to read
        with suppress(BanditflowError):  # this state has no earlier model, or cannot be read
            state = summary.store.ledger.whole_state() if is_whole else summary.state
            if not isinstance(planned := rollback.plan(state, None, None), str):
                return planned.target
    return BASELINE if summary.store.experiment.baseline else None
