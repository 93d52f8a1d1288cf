"""Draw actions and slates from probabilities. A server and a batch both draw here, a column at a time."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from banditflow.config.experiment import Experiment
from banditflow.features.arrays import Floats, Mask
from banditflow.learners.items import SlateRules
from banditflow.serving import slates
from banditflow.serving.resolved_request import ResolvedRequest
from banditflow.storage.digests import holdout_numbers, uniforms
from banditflow.store.ledger.records import BASELINE

# Probabilities are rounded so that a retry logs the same line: their last bits depend on the batch.
DECIMALS = 11
CATALOGUE_DECIMALS = 8  # fewer, since a catalogue's menus are long
_Place = dict[str, Any]  # one position of a slate, as it is logged
ModelIds = Sequence[str | None]


class PlannedRows(NamedTuple):
    """What a batch with share limits has already fixed for some of its requests."""

    joint: Floats  # the probabilities, by row, model and action
    allowed: Mask  # the actions that each row may be drawn from
    timestamp: float

    def take(self, rows: list[int]) -> "PlannedRows":
        """Return these rows."""
        return PlannedRows(self.joint[rows], self.allowed[rows], self.timestamp)


class Choices(NamedTuple):
    """What was drawn for some requests. Every list has an entry for each request."""

    columns: list[int]  # the action's position in the menu
    probabilities: list[list[float]]  # of the menu's actions, perhaps with padding
    model_ids: list[str | None]
    slates: list[list[_Place] | None]

    @classmethod
    def blank(cls, count: int) -> Self:
        """Return so many choices of no action, to be filled by `put`."""
        nothing: list[Any] = [None]
        return cls([0] * count, [nothing] * count, [None] * count, [None] * count)

    def put(self, rows: Sequence[int], choices: "Choices") -> None:
        """Replace these rows by `choices`."""
        pairs: Iterable[Any] = zip(self, choices, strict=True)
        for target, values in pairs:
            for row, value in zip(rows, values, strict=True):
                target[row] = value


class ActionSampler:
    """Draws for one experiment. A draw is seeded by its `event_id`, so a retry gets the same answer."""

    def __init__(self, experiment: Experiment) -> None:
        self._name = experiment.name
        self._holdout = experiment.holdout_share
        self._has_catalogue = bool(experiment.catalogue)
        self._decimals = CATALOGUE_DECIMALS if experiment.catalogue else DECIMALS

    def holdout_rows(self, unit_ids: Sequence[int | str | None]) -> list[int]:
        """Return the rows whose units are in the holdout."""
        if not self._holdout:
            return []
        rows = [row for row, unit_id in enumerate(unit_ids) if unit_id is not None]
        numbers = holdout_numbers(self._name, (unit_ids[row] for row in rows))
        return [row for row, number in zip(rows, numbers, strict=True) if number < self._holdout]

    def actions(
        self, joint: Floats, model_ids: ModelIds, event_ids: Sequence[str], allowed: Mask | None = None
    ) -> Choices:
        """Draw an action for each row of `joint`, which is (rows, models, actions).

        A model and an action are drawn at once, so that the logged mixture is the distribution sampled from.
        With `allowed`, an earlier draw has already narrowed each row to these actions.
        """
        rounded = joint.round(self._decimals)
        weights = rounded if allowed is None else joint * allowed[:, None]
        mixtures = rounded[:, 0] if len(model_ids) == 1 else rounded.sum(axis=1)
        mixtures = mixtures.round(self._decimals) if self._has_catalogue else mixtures
        draws = uniforms(self._name, event_ids)
        if len(draws) == 1:
            model, column = divmod(_pick_one(weights.ravel().tolist(), draws[0]), joint.shape[2])
            return Choices([column], mixtures.tolist(), [model_ids[model]], [None])
        cells = slates.pick(weights.reshape(len(draws), -1), np.array(draws))
        models, columns = np.divmod(cells, joint.shape[2])
        drawn_ids = [model_ids[model] for model in models.tolist()]
        return Choices(columns.tolist(), mixtures.tolist(), drawn_ids, [None] * len(draws))

    def shortlist_model_and_seed(
        self, event_id: str, shares: Mapping[str | None, float]
    ) -> tuple[str | None, int]:
        """Draw the model that makes a decision's shortlist, and the seed for its random items."""
        draw, seed = uniforms(self._name, [f"{event_id}\nmodel", f"{event_id}\nshortlist"])
        return list(shares)[_pick_one(shares.values(), draw)], int(seed * 2**48)

    def slate_draws(self, event_ids: Sequence[str], slots: int) -> Floats:
        """Return the uniform numbers that `slates.fill` takes."""
        keys = (f"{event_id}\n{number}" for event_id in event_ids for number in range(slots + 1))
        return np.array(uniforms(self._name, keys)).reshape(len(event_ids), -1)

    def slate_choices(
        self, filled: slates.Slates, model_ids: ModelIds, requests: Sequence[ResolvedRequest]
    ) -> Choices:
        """Return filled slates as choices. `model_ids` has the model of every policy that could fill one."""
        policies, columns, place_probs, order_probs, first_probs, lengths = (
            array.round(self._decimals).tolist() for array in filled
        )
        first_columns = [row[0] for row in columns]
        for places, probabilities, column in zip(place_probs, first_probs, first_columns, strict=True):
            places[0] = probabilities[column]  # so that it equals the line's action_prob exactly
        logged = list(map(_slate, requests, lengths, columns, place_probs, order_probs))
        return Choices(first_columns, first_probs, [model_ids[policy] for policy in policies], logged)


def _pick_one(weights: Iterable[float], draw: float) -> int:
    """Return what `slates.pick` would for one row, without the fixed cost of its NumPy calls."""
    cumulative = list(accumulate(weights))
    return bisect_right(cumulative, draw * cumulative[-1])


def baseline_choices(requests: Sequence[ResolvedRequest]) -> Choices:
    """Return the choices for units in the holdout, which always get the baseline actions."""
    choices = Choices([], [], [BASELINE] * len(requests), [])
    for request in requests:
        rules = SlateRules.of(np.ones((1, len(request.menu)), bool), [request.catalogue_features])
        columns: list[int] = []
        for column in map(request.names.index, request.baseline):
            if len(columns) < request.slots and rules.after([np.array([n]) for n in columns])[0, column]:
                columns.append(column)
        choices.columns.append(columns[0])
        choices.probabilities.append([float(column == columns[0]) for column in range(len(request.menu))])
        choices.slates.append(_slate(request, len(columns), columns, [1.0] * len(columns), []))
    return choices


def _slate(
    request: ResolvedRequest,
    length: int,
    columns: list[int],
    place_probs: list[float],
    order_probs: list[float],
) -> list[_Place] | None:
    """Return the first `length` places as they are logged. One place is logged as a single action."""
    if length == 1:
        return None
    places: list[_Place] = [
        {"action": request.menu[column], "action_prob": probability}
        for column, probability in zip(columns[:length], place_probs, strict=False)
    ]
    for place, order in zip(places[:-1], order_probs, strict=False):
        place["order_prob"] = order
    return places
