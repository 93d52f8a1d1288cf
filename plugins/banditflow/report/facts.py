"""What the Learning page says of models, trials and actions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from banditflow.errors import DataError
from banditflow.formatting import pluralize
from banditflow.jobs.train.spec import TrainResult
from banditflow.learners.explain import Explanation
from banditflow.report.deployments import LISTED
from banditflow.schema import MAX_ACTIONS
from banditflow.steps import evaluate, train, trial_states
from banditflow.store.ledger.records import Choice, Join, Model
from banditflow.store.ledger.state import State
from banditflow.store.outputs import Manifest
from banditflow.store.reading import read_actions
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
    fault: str = ""

    @property
    def listed(self) -> list[tuple[str, int]]:
        return self.taken.most_common(MAX_ACTIONS)


def actions(store: Store, state: State) -> Actions:
    """From the rows, since the ledger keeps only each window's commonest."""
    found = Actions(taken=Counter(dict.fromkeys(map(str, store.experiment.actions or ()), 0)))
    for segment in [each for each in reversed(state.usable(ALL_TIME)) if each.join.rows][:ACTION_WINDOWS]:
        try:
            for batch in read_actions(store, source_of(segment).part()):
                sums = batch.group_by("action").aggregate([("reward", "count"), ("reward", "sum")])
                for each in sums.to_pylist():
                    found.taken[name := each["action"]] += each["reward_count"]
                    found.earned[name] = found.earned.get(name, 0) + each["reward_sum"]
        except DataError as error:
            return Actions(fault=str(error))
        found.windows += 1
        if found.taken.total() >= ACTION_ROWS:
            break
    return found


def trials(store: Store, state: State) -> tuple[list[dict[str, Any]], Choice | None]:
    """The latest cycle. A candidate that had learned the data already took part with its earlier trial."""
    if not state.trials:
        return [], None
    cycle = next(reversed(state.trials.values())).cycle
    choice, newest = state.choices.get(cycle), next(reversed(state.choices.values()), None)
    if choice and newest and newest.cycle not in {each.cycle for each in state.trials.values()}:
        choice = newest  # of a cycle in which nothing had to be trained
    rewards = choice.rewards if choice else {}
    return [
        trial_states.describe(store, state, each)
        | {"winner": bool(choice and choice.winner == each.id), "reward": rewards.get(each.id)}
        for each in state.trials.values()
        if each.cycle == cycle or each.id in rewards or each.state == "paused"
    ], choice


def lineage(state: State) -> list[Model]:
    """The live model and its nearest ancestors."""
    line: list[Model] = []
    model_id = state.serving.live
    while model_id in state.models and len(line) < LISTED:
        line.append(state.models[model_id])
        model_id = line[-1].parent
    return line


def about(store: Store, manifest: Manifest) -> list[str]:
    """A join, model or evaluation in words."""
    if manifest.id.startswith("model"):
        return [
            train.describe(store.ledger.model(manifest.id)),
            *train.readings(manifest),
            *train.notes(manifest),
        ]
    if manifest.id.startswith("evaluation"):
        return [manifest.result["sentence"], *evaluate.figures(manifest)]
    totals = "{}, {matched:,} with a reward; reward sum {reward_sum:,.10g}.".format(
        pluralize(manifest.result["rows"], "row"), **manifest.result
    )
    join = next((each.join for each in store.ledger.state().timeline if each.join.id == manifest.id), None)
    return [f"{join.span}: {totals}", *join.problems.values()] if join else [totals]


def places(windows: Sequence[Join]) -> list[tuple[int, float]]:
    """For each place of the slates, how often it was filled, and its mean reward."""
    by_place = zip_longest(*(join.profile.places for join in windows if join.profile), fillvalue=(0, 0))
    totals = (map(sum, zip(*each, strict=True)) for each in by_place)
    return [(filled, earned / filled) for filled, earned in totals]


def explanation(store: Store, state: State) -> Explanation | None:
    """The live model's, as its training left it."""
    manifest = state.serving.live in state.models and store.outputs.find(str(state.serving.live))
    return TrainResult.model_validate(manifest.result).explanation if manifest else None
