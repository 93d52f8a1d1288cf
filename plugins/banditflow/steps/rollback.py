"""Where a rollback leads, and which models may then no longer be served."""

from collections.abc import Collection
from datetime import datetime
from itertools import takewhile
from typing import NamedTuple

from banditflow.errors import ConfigError
from banditflow.messages.message import model_name
from banditflow.steps.options import UNIFORM
from banditflow.store.ledger.records import BASELINE
from banditflow.store.ledger.state import State


class NotLiveError(ConfigError):
    """Neither the model to roll back from nor a descendant of it is served."""


class Rollback(NamedTuple):
    """The model to go back to, and the models that may no longer be served."""

    target: str | None  # None is the uniform policy
    rolled_back: tuple[str, ...]


def plan(state: State, to: str | None, bad: str | datetime | None) -> Rollback | str:
    """Return the rollback to make, or the reason why none is needed. `state` must be the whole state.

    `bad` is the model at fault, or the time at which a person saw it live. By default it is the live one.
    """
    serving, live_history = state.serving, [deployment.serving.live for deployment in state.deployments]
    if isinstance(bad, datetime):
        # A named target holds whatever has gone live meanwhile, unless someone has just rolled it back.
        later = (change for change in state.deployments if change.at > bad)
        target_stands = to and not any(to in change.rolled_back for change in later)
        bad = None if target_stands else live_at(state, bad)
    named = None if to == UNIFORM else to
    if to and serving.shares == {named: 1}:
        return f"{named or 'The uniform policy'} is live already."

    at_fault: set[str] = set()
    is_canary = bool(serving.canary and serving.canary.model_id == bad)
    if bad and bad != (serving.live or UNIFORM):
        removals = [change for change in state.deployments if bad in change.rolled_back]
        if not to and bad in state.rolled_back and removals and removals[-1].serving.live == serving.live:
            return f"{model_name(bad)} has been rolled back already: {model_name(serving.live)} is live."
        at_fault = with_descendants(state, {bad})
        if not is_canary and (serving.live not in at_fault or bad in state.rolled_back):
            raise _not_live(state, bad)

    if to:
        target = named
    elif is_canary:
        target = serving.live
    else:
        target = _previous(state, at_fault)
    if target and target not in (*live_history, BASELINE):
        raise ConfigError(f"{target} has never been live, so it is no rollback. Deploy it instead.")
    since = takewhile(lambda model_id: model_id != target, reversed(live_history))
    served = {model_id for model_id in (*since, *serving.shares) if model_id}
    return Rollback(target, tuple(sorted(with_descendants(state, served | at_fault, spared=target))))


def live_at(state: State, moment: datetime) -> str:
    """Return the model that was live at this time."""
    earlier = [change for change in state.deployments if change.at <= moment or change.cause == "start"]
    return (earlier[-1].serving.live if earlier else None) or UNIFORM


def _not_live(state: State, bad: str) -> NotLiveError:
    live = state.serving.live
    why = "has been rolled back already" if bad in state.rolled_back else "is not live, nor is a descendant"
    return NotLiveError(
        f"Nothing was rolled back: {model_name(None if bad == UNIFORM else bad)} {why}. What is live is "
        f"{model_name(live)}. If that must go too, roll back from {live or UNIFORM}."
    )


def _previous(state: State, at_fault: Collection[str]) -> str:
    """Return the last live model that may still be served."""
    for model_id in state.rollback_targets():
        if model_id not in at_fault:
            return model_id
    live, advice = state.serving.live, ""
    if state.serving.canary:
        advice += f" To end only the canary, give `--to {live or UNIFORM}`."
    if live:
        advice += f" To serve actions at random, give `--to {UNIFORM}`."
    if advice:
        advice += ' In the trigger form, that is "Model".'
    raise ConfigError(f"No earlier model to roll back to: {model_name(live)} is live.{advice}")


def with_descendants(state: State, models: set[str], spared: str | None = None) -> set[str]:
    """Return these models and all that descend from them, except `spared` and its descendants."""
    children: dict[str | None, list[str]] = {}
    for model in state.models.values():
        children.setdefault(model.parent, []).append(model.id)
    family, to_visit = set(), list(models)
    while to_visit:
        if (model_id := to_visit.pop()) not in family and model_id != spared:
            family.add(model_id)
            to_visit += children.get(model_id, [])
    return family
