"""The error of a sample that read only some row groups of its windows. See docs/sampling.md."""

import numpy as np

from banditflow.features.arrays import Floats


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
    return float(max(variance, 0) * (1 + 4 / freedom))  # about what Student's t adds for so few groups
