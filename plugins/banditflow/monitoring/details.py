"""Read the figures of an experiment's summary that the ledger does not hold."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime

from banditflow.jobs.evaluate.judgement import Judgement
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.jobs.train.spec import TrainResult
from banditflow.learners.explain import Explanation
from banditflow.monitoring.parts import KnownParts
from banditflow.schema import MAX_ACTIONS
from banditflow.store.catalogues import Catalogue, logged_menu_features
from banditflow.store.ledger.state import State
from banditflow.store.reading import scan
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME

ACTION_WINDOWS, ACTION_ROWS = 6, 100_000  # reading stops at either
TITLE_COLUMNS = ("title", "name")


@dataclass
class ActionTotals:
    """Recent decisions and their rewards, by action."""

    counts: Counter[str] = field(default_factory=Counter)
    rewards: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # empty if not known yet
    until: datetime | None = None

    @property
    def commonest(self) -> list[tuple[str, int]]:
        """The commonest actions, with their counts."""
        return self.counts.most_common(MAX_ACTIONS)


def read_action_totals(store: Store, state: State, known: KnownParts) -> ActionTotals:
    """Count the newest decisions by action; if possible, those whose whole reward is known."""
    usable = state.usable_with_rows(ALL_TIME)
    complete = [window for window in usable if known.is_complete(window.join.id)]
    windows = (complete or usable)[::-1][:ACTION_WINDOWS]
    totals = ActionTotals(Counter(dict.fromkeys(store.experiment.action_names, 0)))
    totals.until = windows[0].end if windows else None
    ranges = known.ranges(source_of(window).row_range() for window in windows)
    for batch in scan(store, ranges, ["action", "reward"]):
        for row in batch.group_by("action").aggregate([("reward", "count"), ("reward", "sum")]).to_pylist():
            totals.counts[row["action"]] += row["reward_count"]
            if complete:
                totals.rewards[row["action"]] += row["reward_sum"]
        if totals.counts.total() >= ACTION_ROWS:
            break
    return totals


def read_titles(store: Store, ids: Collection[str]) -> dict[str, str]:
    """Return the titles of these items, as far as the catalogue's stored version has any."""
    if not (store.experiment.catalogue and ids and (version := Catalogue(store).last_good())):
        return {}
    [items] = logged_menu_features(store, [version], [tuple(ids)])
    by_id = {}
    for item_id, features in zip(ids, items or (), strict=False):
        columns = {name.lower(): value for name, value in dict(features).items()}
        if title := next(filter(None, map(columns.get, TITLE_COLUMNS)), None):
            by_id[item_id] = str(title)
    return by_id


def read_explanation(store: Store, state: State) -> Explanation | None:
    """Return the live model's explanation, as its training stored it."""
    manifest = state.serving.live in state.models and store.outputs.find(str(state.serving.live))
    return TrainResult.model_validate(manifest.result).explanation if manifest else None


def read_judgements(store: Store, evaluation_id: str) -> dict[str, Judgement]:
    """Return an evaluation's figures by model, or none if its files have been pruned."""
    if not (manifest := store.outputs.find(evaluation_id)):
        return {}
    result = EvaluateResult.model_validate(manifest.result)
    return {judgement.model_id: judgement for judgement in (result.canary, result.candidate) if judgement}
