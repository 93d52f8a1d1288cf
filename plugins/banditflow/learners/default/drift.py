"""How both reward models allow for time, without dropping old rows.

Every period has a base rate, and an action's reward depends on the action's age. A second fit to the recent
residuals corrects the rest, if that predicts the newest rows better. Such a correction leaves alone what the
recent rows do not contradict, such as why an action is avoided.
"""

from collections.abc import Callable

import numpy as np

from banditflow.features.arrays import Floats, Indices, Mask, Matrix

SINGLE_PERIODS, MERGED_PERIODS = 20, 12  # base rates: for the newest periods, and for groups of older ones
MIN_ROWS, MAX_SHARE = 100, 0.7  # the rows that a correction learns: at least so many, at most this share
STANDARD_ERRORS = 3
MIN_NOISE = 0.2  # so that a period with hardly a reward cannot outweigh all others
MIN_DRIFT = 0.2  # of the spread of the predictions. Less may be misfit that a better policy reveals.


class TimeInputs:
    """The regression inputs that say when each row was decided."""

    def __init__(self, periods: Indices | None, actions: Indices) -> None:
        """`periods` rises with time, and `actions` numbers each row's action. Both are (rows,)."""
        numbers = np.unique(np.zeros_like(actions) if periods is None else periods, return_inverse=True)[1]
        count = int(numbers.max()) + 1
        self.periods_ago = ago = count - 1 - numbers
        merged = np.geomspace(SINGLE_PERIODS, max(count, SINGLE_PERIODS), MERGED_PERIODS)
        groups = np.minimum(ago, SINGLE_PERIODS) + merged.searchsorted(ago)
        self.groups = np.unique(groups, return_inverse=True)[1]  # of rows with one base rate; the newest is 0
        self.width = 2 + int(self.groups.max())  # of `matrix`
        self._first_taken = np.zeros(actions.max() + 1)  # by action, in periods ago
        np.maximum.at(self._first_taken, actions, ago)
        ages = np.log1p(self._first_taken[actions] - ago)
        # Centred within the period, or a trend in the base rate would be taken for ageing.
        mean_ages = np.bincount(ago, ages) / np.bincount(ago)
        self._ages, self._newest_mean_age = ages - mean_ages[ago], mean_ages[0]

    def matrix(self, rows: Indices) -> Matrix:
        """Return (rows, width): the action's age, and then the one-hot base rate, the newest first."""
        columns = np.zeros((len(rows), self.width), np.float32)
        columns[:, 0] = self._ages[rows]
        columns[np.arange(len(rows)), 1 + self.groups[rows]] = 1
        return columns

    def noise(self, rewards: Floats, weights: Floats) -> Floats:
        """Return, for each row, the relative variance of the rewards that share its base rate."""
        groups, totals = self.groups, np.bincount(self.groups, weights)
        squares = weights * (rewards - (np.bincount(groups, weights * rewards) / totals)[groups]) ** 2
        relative = np.bincount(groups, squares) / (squares.sum() / totals.sum() or 1)
        return np.asarray(((relative + MIN_ROWS) / (totals + MIN_ROWS)).clip(MIN_NOISE)[groups])

    def next_ages(self) -> Floats:
        """Return each action's age in the coming period, and last that of a new action."""
        return np.asarray(np.log1p(np.append(self._first_taken + 1, 0)) - self._newest_mean_age)


def drifted_rows(
    periods_ago: Indices,
    predicted: Floats,
    target: Floats,
    weights: Floats,
    tested: Mask,
    fit_correction: Callable[[Mask, Floats], Floats],
) -> Mask | None:
    """Return the newest 1, 2, 4, ... periods' rows for which a correction helps most, if one clearly helps.

    `fit_correction` takes some rows and their residuals, and predicts those residuals. For the `tested` rows,
    its predictions and `predicted` must be out of sample.
    """
    if not tested.any():
        return None
    residual = _beyond_base_rates(periods_ago, predicted, target, weights)
    best, best_gain, min_size = None, 0.0, MIN_DRIFT * predicted[tested].std()
    for periods in 2 ** np.arange(int(periods_ago.max()).bit_length()):
        recent = periods_ago < periods
        if not MIN_ROWS <= recent.sum() <= MAX_SHARE * len(recent) or not tested[recent].any():
            continue
        change = fit_correction(recent, (target - predicted)[recent])[tested[recent]]
        weight = weights[recent & tested]
        agreement = weight * change * residual[recent & tested]
        if agreement.sum() <= STANDARD_ERRORS * np.linalg.norm(agreement):
            continue
        gain = agreement.sum() ** 2 / (weight * change @ change)  # the fall in the squared error
        if min(change.var(), gain / weight.sum()) > min_size**2 and gain > best_gain:
            best, best_gain = recent, gain
    return best


def _beyond_base_rates(periods: Indices, predicted: Floats, target: Floats, weights: Floats) -> Floats:
    """Return the residuals that no base rate explains, whether it adds to the rewards or scales them."""

    def sums(values: Floats) -> Floats:
        return np.asarray(np.bincount(periods, weights * values), float)

    rows, above_min = np.bincount(periods, weights).clip(1e-12), target - target.min()
    factors = sums(above_min) / rows / (np.average(above_min, weights=weights) or 1)
    predicted, target = (part - (sums(part) / rows)[periods] for part in (predicted, target))
    slopes = sums(predicted * target) / (sums(predicted**2) + 1e-12)
    return np.asarray(target - slopes.clip(0, factors.clip(1))[periods] * predicted)
