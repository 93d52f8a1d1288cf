"""Score two models on samples of whole windows, for the checks on a refit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from pydantic_core import from_json

from banditflow.evaluation.backtest import MAX_WEIGHT, Backtest, Fall, Gain, WeightedSample
from banditflow.evaluation.outliers import Range, winsorize
from banditflow.evaluation.variance import clusters_of
from banditflow.features.arrays import Floats, Indices
from banditflow.jobs.evaluate.judgement import unit_numbers
from banditflow.learners.base import Contexts
from banditflow.learners.items import SlateRules
from banditflow.learners.policy import Policy
from banditflow.learners.shortlist import disagreement
from banditflow.store.catalogues import logged_menu_features
from banditflow.store.reading import SCANNED_OF_WINDOW
from banditflow.store.rows import Places, RowRange, Rows
from banditflow.store.sampling import shares_within, systematic
from banditflow.store.spill import decoded_on_demand

READ_ROWS = 50_000  # of a window
MIN_SCORED_ROWS, MAX_SCORED_ROWS = 300, 800  # of a window
SHORTLISTED_ROWS = 30  # of a window, for which a model shortlists again
SCORED_CELLS = 100_000  # rows times the actions on a menu
Pair = tuple[Policy, Policy]  # a model and its rival


class SuspectRefit(BaseModel):
    """A model that went live as a refit, after which the reward fell."""

    model_id: str
    replaced: str
    served: RowRange  # the first window that it mostly served
    fall: Fall
    with_descendants: tuple[str, ...]  # the models to take out if it did worse


@dataclass(frozen=True)
class Backtester:
    """Compares two models on a sample of each of some windows."""

    read: Callable[..., Rows]
    usual: Range | None  # of the rewards, if some are outliers
    cap: float | None

    def backtest(self, ranges: Sequence[RowRange], pair: Pair) -> Backtest | None:
        """Return the first model's gain over the second in each range; None if no row has a probability."""
        windows, total = [], 0
        for row_range in ranges:
            if rows := self.read([row_range], READ_ROWS, min_scanned=SCANNED_OF_WINDOW).having("action_prob"):
                windows.append(Gain.of(self._weighted_sample(rows, pair)))
                total += len(rows)
        return Backtest(rows=total, windows=windows) if windows else None

    def _weighted_sample(self, rows: Rows, pair: Pair) -> WeightedSample:
        clip = winsorize(rows.numbers("reward"), self.usual, cap=self.cap)
        inclusion = _inclusion_probabilities(rows, clip(rows.numbers("reward")))
        taken = systematic(inclusion, start=0.5)
        sample, counts = rows.where(taken), rows.counts[taken] / inclusion[taken]
        cluster, scale = clusters_of(unit_numbers(sample)), clip.factors(sample.numbers("reward"))
        scored = [_weights(group, pair, row) for group, row in _groups_by_width(sample)]
        row, place, weight, reward, moved, unsupported = map(np.concatenate, zip(*scored, strict=True))
        if sample.are_shortlisted.any():  # the logged menus lack what another model would have shortlisted
            differ = _shortlist_disagreement(sample.where(sample.are_shortlisted), pair)
            moved, unsupported = np.maximum(moved, differ), np.maximum(unsupported, differ)
        return WeightedSample(
            weight, reward * scale[row], counts[row], place, cluster[row], moved, unsupported
        )


def _inclusion_probabilities(rows: Rows, reward: Floats) -> Floats:
    """Return each row's probability of being sampled, in proportion to the most it can add to an estimate."""
    menu_size = len(from_json(rows.table["actions"][-1].as_py()))
    sample_size = int(np.clip(SCORED_CELLS // menu_size, MIN_SCORED_ROWS, MAX_SCORED_ROWS))
    if len(rows) <= sample_size:
        return np.ones(len(rows))
    deviation = np.abs(reward - np.average(reward, weights=rows.counts))
    size = rows.counts * (deviation + (np.average(deviation, weights=rows.counts) or 1))
    weight = np.minimum(1 / rows.numbers("action_prob"), MAX_WEIGHT)
    return shares_within(sample_size, np.ones(len(rows)), size * weight)


def _shortlist_disagreement(rows: Rows, pair: Pair) -> float:
    """Return how far the models disagree on what to shortlist, among the random items of these rows."""
    logged = rows.table.select(["actions", "random_actions", "catalogue_version"]).to_pydict()
    menus, counts, versions = logged.values()
    drawn = [tuple(from_json(menu)[: max(count, 1)]) for menu, count in zip(menus, counts, strict=True)]
    if not (features := next(filter(None, logged_menu_features(rows.files, versions, drawn)), None)):
        return 0
    observations = decoded_on_demand(rows.table["observation"], rows.spill)
    return disagreement(*pair, observations[:: len(rows) // SHORTLISTED_ROWS + 1], features.items)


def _groups_by_width(rows: Rows) -> Iterator[tuple[Rows, Indices]]:
    """Yield groups of rows with menus of like length, each with its rows' numbers."""
    numbered = replace(rows, table=rows.table.append_column("row", [np.arange(len(rows))]))
    for group in numbered.by_width():
        yield group, group.table["row"].to_numpy()


def _weights(rows: Rows, pair: Pair, row_numbers: Indices) -> tuple[NDArray[Any], ...]:
    """Return for each place its row, position, weight, reward, and moved and unsupported probability."""
    examples = rows.examples()
    if rows.are_slates.any():
        places = Places.of(rows.table)
        row, place, logged, reward = places.rows, places.places, places.probability, places.reward
        (first, probability), (rival_first, rival_probability) = (
            _slate_probabilities(model, examples.contexts, places) for model in pair
        )
    else:
        row, logged, reward = np.arange(len(rows)), examples.probability, examples.reward
        first, rival_first = (model.probabilities(examples.contexts) for model in pair)
        place = np.zeros_like(row)
        probability, rival_probability = first[row, examples.chosen], rival_first[row, examples.chosen]
    served = rows.served(first.shape[1])
    unsupported = np.maximum(first - MAX_WEIGHT * np.where(np.isnan(served), rival_first, served), 0)
    weight = np.minimum(probability / logged, MAX_WEIGHT) - np.minimum(rival_probability / logged, MAX_WEIGHT)
    moved = np.maximum(first - rival_first, 0)
    return row_numbers[row], place, weight, reward, moved.sum(axis=1)[row], unsupported.sum(axis=1)[row]


def _slate_probabilities(model: Policy, contexts: Contexts, places: Places) -> tuple[Floats, Floats]:
    """Return a model's distribution for the first place, and its chance of each logged item in turn."""
    taken = zip(places.rows.tolist(), places.actions, strict=True)
    columns = np.array([contexts.actions[row].index(action) for row, action in taken])
    probabilities_over = model.probabilities_over(contexts)
    rules, probabilities = SlateRules.of(contexts.eligible, contexts.action_features), np.empty(len(columns))
    first, chosen = probabilities_over(rules.eligible), list[Indices]()
    for place in range(places.places.max() + 1):
        at_place, remaining = places.places == place, rules.after(chosen)
        rows, taken_columns = places.rows[at_place], columns[at_place]
        # Refill the menus that shorter slates have used up, since a model cannot score an empty one.
        refill = rules.eligible & ~remaining.any(axis=1, keepdims=True)
        offered = probabilities_over(remaining | refill) if place else first
        probabilities[at_place] = offered[rows, taken_columns]
        chosen.append(np.zeros(len(contexts), np.intp))
        chosen[-1][rows] = taken_columns
    return first, probabilities
