"""What the Learning page says of models, trials and actions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import zip_longest
from typing import Any

from banditflow.evaluation.rulings import sentence_of
from banditflow.formatting import pluralize
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.jobs.train.spec import TrainResult
from banditflow.learners.explain import Explanation
from banditflow.messages.message import text_of
from banditflow.monitoring.summary import LISTED
from banditflow.schema import MAX_ACTIONS
from banditflow.steps import evaluate, train, trial_states
from banditflow.store.ledger.records import Choice, Join, Model
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.reading import scan
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME

ACTION_WINDOWS, ACTION_ROWS = 6, 100_000  # at either, no older window is read


@dataclass
class Actions:
    """The newest windows' decisions, by action."""

    windows: int = 0
    taken: Counter[str] = field(default_factory=Counter)
    earned: dict[str, float] = field(default_factory=dict)
    until: datetime | None = None

    @property
    def listed(self) -> list[tuple[str, int]]:
        """The commonest actions, with their counts."""
        return self.taken.most_common(MAX_ACTIONS)


def actions(store: Store, state: State) -> Actions:
    """Count the newest decisions by action. It reads rows, since the ledger keeps only the commonest."""
    totals = Actions(taken=Counter(dict.fromkeys(map(str, store.experiment.actions or ()), 0)))
    for segment in reversed(state.usable_with_rows(ALL_TIME)[-ACTION_WINDOWS:]):
        for batch in scan(store, [source_of(segment).row_range()], ["action", "reward"]):
            sums = batch.group_by("action").aggregate([("reward", "count"), ("reward", "sum")])
            for row in sums.to_pylist():
                totals.taken[name := row["action"]] += row["reward_count"]
                totals.earned[name] = totals.earned.get(name, 0) + row["reward_sum"]
        totals.until = totals.until or segment.end
        totals.windows += 1
        if totals.taken.total() >= ACTION_ROWS:
            break
    return totals


def trials(store: Store, state: State) -> tuple[list[dict[str, Any]], Choice | None]:
    """Return the trials of the latest cycle, with earlier ones that took part in it, and its choice."""
    if not state.trials:
        return [], None
    cycle = next(reversed(state.trials.values())).cycle
    choice, newest = state.choices.get(cycle), next(reversed(state.choices.values()), None)
    if choice and newest and newest.cycle not in {trial.cycle for trial in state.trials.values()}:
        choice = newest  # of a cycle in which nothing had to be trained
    rewards = choice.rewards if choice else {}
    return [
        trial_states.describe(store, state, trial)
        | {"winner": bool(choice and choice.winner == trial.id), "reward": rewards.get(trial.id)}
        for trial in state.trials.values()
        if trial.cycle == cycle or trial.id in rewards or trial.state == "paused"
    ], choice


def lineage(state: State) -> list[Model]:
    """Return the live model and its nearest ancestors."""
    line: list[Model] = []
    model_id = state.serving.live
    while model_id in state.models and len(line) < LISTED:
        line.append(state.models[model_id])
        model_id = line[-1].parent
    return line


def about(store: Store, manifest: Manifest) -> list[str]:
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


def places(windows: Sequence[Join]) -> list[tuple[int, float]]:
    """Return how often each place of the slates was filled, and its mean reward."""
    by_place = zip_longest(*(join.profile.places for join in windows if join.profile), fillvalue=(0, 0))
    totals = (map(sum, zip(*place, strict=True)) for place in by_place)
    return [(filled, earned / filled) for filled, earned in totals]


def explanation(store: Store, state: State) -> Explanation | None:
    """Return the live model's explanation, as its training stored it."""
    manifest = state.serving.live in state.models and store.outputs.find(str(state.serving.live))
    return TrainResult.model_validate(manifest.result).explanation if manifest else None
