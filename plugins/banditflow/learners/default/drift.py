"""How the reward models allow for time. They drop no row: a lasting change of the world is the monitor's.

Each period has its own base rate, each action's worth depends on its age, and a
second fit to the recent residuals corrects the rest if that predicts the newest rows better. A correction
leaves alone what recent rows do not contradict, such as why an action is avoided.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Matrix

SINGLE_PERIODS, MERGED_PERIODS = 20, 12  # with a base rate each: the newest, and groups of older ones
MIN_ROWS, MOST_RECENT = 100, 0.7  # that a correction learns; and as a share of all
STANDARD_ERRORS = 3
LEAST_DRIFT = 0.2  # of the spread of the predictions. Less may be a rough fit, seen under a better policy.
Mask = NDArray[np.bool_]


class Timeline:
    """Inputs that describe when each row was decided."""

    def __init__(self, periods: Indices | None, actions: Indices) -> None:
        """`periods` rises with time. `actions` numbers each row's action."""
        numbers = np.unique(0 * actions if periods is None else periods, return_inverse=True)[1]
        count = int(numbers.max()) + 1
        self.periods_ago = ago = count - 1 - numbers
        merged = np.geomspace(SINGLE_PERIODS, max(count, SINGLE_PERIODS), MERGED_PERIODS)
        groups = np.minimum(ago, SINGLE_PERIODS) + merged.searchsorted(ago)
        self.levels = np.unique(groups, return_inverse=True)[1]  # the newest is 0
        self._first = np.zeros(actions.max() + 1)
        np.maximum.at(self._first, actions, ago)
        ages = np.log1p(self._first[actions] - ago)
        # Against the other actions of the period, or a trend in the base rate would pass for ageing.
        usual = np.bincount(ago, ages) / np.bincount(ago)
        self.ages, self._usual_age = ages - usual[ago], usual[0]

    def shared(self, rows: Indices) -> Matrix:
        """Return the action's age, and then a column for each base rate, the newest first."""
        columns = np.zeros((len(rows), self.levels.max() + 2), np.float32)
        columns[:, 0], columns[np.arange(len(rows)), 1 + self.levels[rows]] = self.ages[rows], 1
        return columns

    def next_ages(self) -> Floats:
        """Return each action's age in the coming period, and last that of a new one."""
        return np.asarray(np.log1p(np.append(self._first + 1, 0)) - self._usual_age)


def drifted_rows(
    periods_ago: Indices,
    predicted: Floats,
    target: Floats,
    tested: Mask,
    correction: Callable[[Mask, Floats], Floats],
) -> Mask | None:
    """Return the recent rows whose residuals a second fit predicts best, if it clearly does.

    `correction` fits some rows' residuals, and predicts for those rows. Its predictions and `predicted` need
    only hold for the `tested` rows, and must not rest on their own rewards.
    """
    if not tested.any():
        return None
    residual = _unexplained(periods_ago, predicted, target)
    best, most, least_size = None, 0.0, LEAST_DRIFT * predicted[tested].std()
    for periods in 2 ** np.arange(int(periods_ago.max()).bit_length()):
        recent = periods_ago < periods
        if not MIN_ROWS <= recent.sum() <= MOST_RECENT * len(recent) or not tested[recent].any():
            continue
        change = correction(recent, (target - predicted)[recent])[tested[recent]]
        terms = change * residual[recent & tested]
        if terms.sum() <= STANDARD_ERRORS * np.linalg.norm(terms):
            continue
        gain = terms.sum() ** 2 / (change @ change)
        if min(change.var(), gain / len(change)) > least_size**2 and gain > most:
            best, most = recent, gain
    return best


def _unexplained(periods: Indices, predicted: Floats, target: Floats) -> Floats:
    """Return the residuals that no base rate explains, whether it adds to the rewards or scales them."""
    rows, above_least = np.bincount(periods).clip(1), target - target.min()
    factors = np.bincount(periods, above_least) / rows / (above_least.mean() or 1)
    predicted, target = (part - (np.bincount(periods, part) / rows)[periods] for part in (predicted, target))
    slopes = np.bincount(periods, predicted * target) / (np.bincount(periods, predicted**2) + 1e-12)
    return np.asarray(target - slopes.clip(0, factors.clip(1))[periods] * predicted)
