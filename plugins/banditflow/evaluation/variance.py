"""Means and their variances, from rows that may be correlated within a unit, or from sums in the ledger."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from banditflow.features.arrays import Floats, Indices


def moments(terms: Floats, counts: Floats) -> tuple[float, float]:
    """Return the weighted mean and variance."""
    shares = counts / counts.sum()
    mean = float(shares @ terms)
    return mean, float(shares @ (terms - mean) ** 2)


def variance_of_mean(terms: Floats, counts: Floats, units: Floats | Indices | None = None) -> float:
    """Return the jackknife variance over units, or that of independent rows if that is larger.

    A row whose unit is NaN stands for `counts` independent rows.
    """
    rows, (mean, variance) = counts.sum(), moments(terms, counts)
    independent = variance / max(rows - 1, 1)
    if units is None or not (has_unit := ~np.isnan(units)).any():
        return float(independent)
    unit = np.unique(units[has_unit], return_inverse=True)[1]
    residuals, sizes = (np.bincount(unit, values[has_unit]) for values in (counts * (terms - mean), counts))
    without_unit = counts[~has_unit] @ (terms[~has_unit] - mean) ** 2 / rows**2
    return float(max(independent, ((residuals / np.maximum(rows - sizes, 1)) ** 2).sum() + without_unit))


def clusters_of(units: Floats) -> Indices:
    """Number the units from 0. A row whose unit is NaN is a cluster by itself."""
    return np.unique(np.where(np.isnan(units), -1 - np.arange(len(units)), units), return_inverse=True)[1]


def variance_of_weighted_sum(
    weights: Floats, residuals: Floats, clusters: Indices, residual_variance: Floats | float
) -> float:
    """Return the cluster-robust variance of `weights @ residuals`, or the homoskedastic one if it is larger.

    That floor is needed since heavily weighted rows may all lack a rare reward by chance.
    """
    robust = (np.bincount(clusters, weights * residuals) ** 2).sum()
    return float(max(robust, (weights**2 * residual_variance).sum()))


def variance_of_groups(terms: Floats, counts: Floats, groups: Floats | None) -> float:
    """Return what skipping row groups adds to the variance of the terms' weighted mean.

    `groups` has for each row the number of its group, and the chance that the group was read. The groups
    are a systematic sample, so only the differences between successive ones count, less their rows' noise.
    """
    if groups is None or not (is_sampled := groups[:, 1] < 1).any():
        return 0
    shares = counts / counts.sum()
    residuals, shares = (terms - shares @ terms)[is_sampled], shares[is_sampled]
    _, first_row, group = np.unique(groups[is_sampled, 0], return_index=True, return_inverse=True)
    if not (freedom := len(first_row) - 1):
        return 0
    totals, skipped = np.bincount(group, shares * residuals), 1 - groups[is_sampled, 1][first_row]
    sizes = np.bincount(group, shares)
    means = np.divide(totals, sizes, out=np.zeros_like(totals), where=sizes != 0)
    noise = np.bincount(group, (shares * (residuals - means[group])) ** 2)
    excess = (np.diff(totals) ** 2 - noise[1:] - noise[:-1]) / 2
    variance = (skipped[1:] + skipped[:-1]) / 2 @ excess * (freedom + 1) / freedom
    return float(max(variance, 0) * small_sample_factor(freedom))


def mean_and_error(values: Floats, weights: Floats, groups: Floats) -> tuple[float, float]:
    """Return the importance-weighted mean of a sample's rows, and its standard error."""
    shares = weights / weights.sum()
    mean = shares @ values
    variance = variance_of_weighted_sum(shares, values - mean, np.arange(len(values)), 0)
    return float(mean), float((variance + variance_of_groups(values, weights, groups)) ** 0.5)


def small_sample_factor(freedom: int) -> float:
    """Return about the factor by which Student's t raises a variance with so few degrees of freedom."""
    return 1 + 4 / freedom


def combined_z_score(z_scores: Sequence[float]) -> float:
    """Combine independent z-scores by Stouffer's method, so that a noisy one cannot drown a clear one."""
    return float(sum(z_scores) / max(len(z_scores), 1) ** 0.5)


class Totals(NamedTuple):
    """The count, sum and sum of squares of some decisions' rewards, or of a metric."""

    rows: float
    total: float
    squares: float

    @classmethod
    def from_moments(cls, rows: float, mean: float, variance: float) -> Self:
        """Return the totals of so many rows with this mean and variance."""
        return cls(rows, rows * mean, rows * (mean**2 + variance))

    @classmethod
    def pooled(cls, totals: Sequence["Totals"]) -> Self:
        """Return the sum of these totals."""
        return cls(*map(sum, zip(*totals, strict=True)))

    @property
    def mean(self) -> float:
        return self.total / self.rows

    @property
    def variance(self) -> float:
        return max(self.squares / self.rows - self.mean**2, 0)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return float((self.variance / self.rows) ** 0.5)

    @property
    def events(self) -> float:
        """How many values were not 0, if all were of one size. Values of unequal size count as fewer."""
        return self.total**2 / (self.squares or 1)

    @property
    def event_rate(self) -> float:
        return self.events / self.rows
