"""Compare logged decisions with uniform choices, by their logged probabilities."""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from banditflow.config.experiment import Experiment
from banditflow.evaluation.estimators import expected_square_weight, untried_part
from banditflow.features.arrays import Floats, Indices
from banditflow.learners.base import Contexts
from banditflow.learners.share_limits import evenly
from banditflow.monitoring.lift.sums import Terms
from banditflow.monitoring.lift.window_rows import WindowRows
from banditflow.store.rows import Places

COLUMNS = ("actions", "action", "action_prob", "action_probs", "slate", "slate_rewards", "random_actions")
ROUNDING = 1e-3  # a weight this near to 1 is that of a uniform choice whose probability was rounded


def with_weights(experiment: Experiment, batch: pa.Table) -> pa.Table:
    """Drop the holdout's rows, and replace COLUMNS by each row's `weight`, `square` and `unsupported`."""
    batch = batch.filter(pc.invert(batch["holdout"]))
    weights = _weights(experiment, batch) if len(batch) else np.zeros((3, 0))
    kept = {name: batch[name] for name in batch.column_names if name not in COLUMNS}
    return pa.table(kept | dict(zip(("weight", "square", "unsupported"), weights, strict=True)))


def terms_of(rows: WindowRows) -> Terms:
    """Return the terms of rows that were read `with_weights`."""
    reward, weight, square = map(rows.numbers, ("reward", "weight", "square"))
    differs = bool((weight != 1).any())
    covariates = rows.covariates(np.arange(len(reward)), reward) if differs else np.zeros((3, len(reward)))
    # Features may add only noise to the prediction, and the regression over buckets then ignores them.
    errors = (reward - covariates[1], reward - covariates[1] - covariates[2])
    noise = min(float(error @ error) for error in errors) / max(len(reward), 1)
    zeros = np.zeros(len(reward))
    return Terms(
        bucket=rows.buckets,
        reward=reward,
        held=zeros,
        contrast=1 - weight,
        covariates=covariates,
        null_contrast=zeros,
        square=square,
        unsupported=rows.numbers("unsupported"),
        variance=noise * np.maximum(square - 1, 0),
        count=1 / rows.share,
    )


def slate_weights(places: Places, menu_sizes: Indices) -> Floats:
    """Return how much likelier each slate would be if every place were filled uniformly from its menu."""
    remaining = np.maximum(menu_sizes[places.rows] - places.places, 1)
    return np.exp(-np.bincount(places.rows, np.log(remaining * places.probability)))


def _weights(experiment: Experiment, batch: pa.Table) -> Floats:
    """Return each row's weight, the weight's expected square, and the unsupported probability."""

    @cache
    def uniform(menu: str, drawn: int | None) -> dict[str, float]:
        """Return the uniform policy over a menu, or over the first `drawn` (random) items of a shortlist."""
        actions = tuple(from_json(menu))[:drawn]
        shares = evenly(Contexts([{}], [actions], [None]), experiment.max_share)[0]
        return dict(zip(actions, shares.tolist(), strict=True))

    shortlists = batch["random_actions"] if "random_actions" in batch.column_names else pa.nulls(len(batch))
    policies = list(map(uniform, batch["actions"].to_pylist(), shortlists.to_pylist()))
    chances = [
        policy.get(action, 0) for policy, action in zip(policies, batch["action"].to_pylist(), strict=True)
    ]
    weight = np.array(chances) / batch["action_prob"].to_numpy()
    square, unsupported = _expected(policies, batch["action_probs"].combine_chunks())
    if "slate" in batch.column_names and batch["slate"].null_count < len(batch):
        places, is_slate = Places.of(batch), batch["slate"].is_valid().to_numpy()
        items = zip(places.rows.tolist(), places.actions, strict=True)
        is_possible = np.bincount(places.rows, [action not in policies[row] for row, action in items]) == 0
        of_slate = is_possible * slate_weights(places, np.array(list(map(len, policies))))
        weight = np.where(is_slate, of_slate, weight)
        square **= np.bincount(places.rows)  # as if each place were as uneven as the first
        if experiment.catalogue and experiment.catalogue.max_per:
            unsupported[is_slate] = 1  # the logs do not say which items the limit left for each place
    weight[np.abs(weight - 1) < ROUNDING] = 1
    square = np.where(np.isnan(square), weight**2, square)
    return np.array([weight, np.where(np.abs(square - 1) < ROUNDING, 1, square), unsupported])


def _expected(policies: list[dict[str, float]], logged: pa.ListArray) -> tuple[Floats, Floats]:
    """Return each weight's expected square, NaN without logged probabilities; and the unsupported share."""
    lengths: Indices = pc.list_value_length(logged).fill_null(0).to_numpy()
    square, unsupported = np.full(len(policies), np.nan), np.zeros(len(policies))
    starts, probabilities = lengths.cumsum() - lengths, logged.flatten().to_numpy()
    groups: dict[int, list[int]] = {}
    for row in np.flatnonzero(lengths).tolist():
        groups.setdefault(id(policies[row]), []).append(row)
    for rows in groups.values():
        uniform = np.array(list(policies[rows[0]].values()))
        served = probabilities[starts[rows, None] + np.arange(len(uniform))]
        square[rows] = expected_square_weight(uniform, served)
        unsupported[rows] = untried_part(uniform, served).sum(axis=1)
    return square, unsupported
