"""Tests of whether logged actions were drawn afresh, with the probabilities that were logged.

Each gives the logarithm of an e-value. If the actions were so drawn, whatever the probabilities depended on,
an e-value exceeds x with a chance of at most 1 / x.
"""

from math import lgamma

import numpy as np

from banditflow.features.arrays import Floats, Indices, Mask

LOG_E_THRESHOLD = np.log(10_000)  # the log e-value above which a test rejects
KEPT_SHARES = np.array([0.1, 0.5, 0.95])  # of repeat visits that might keep their action
PRIOR_ROWS = 2  # the concentration of the Dirichlet prior on a group's mix of actions


def units_repeat_actions(same: Mask, probability: Floats) -> bool:
    """Return whether units got their previous action again more often than its probability explains."""
    ratios = 1 - KEPT_SHARES[:, None] + KEPT_SHARES[:, None] * same / probability
    return bool(np.logaddexp.reduce(np.log(ratios).sum(axis=1)) - np.log(len(KEPT_SHARES)) > LOG_E_THRESHOLD)


def predictability(actions: Indices, probability: Floats, overall: Floats) -> tuple[float, float]:
    """Measure how much better a group's mix of actions predicts its rows than their probabilities do.

    Return the log e-value, which is the log loss that the mix saves, and the log loss without the mix. That
    is the lower of the losses of the probabilities and of the `overall` shares of the actions, so that no
    group stands out where the probabilities are wrong in every row.
    """
    counts, prior = np.bincount(actions, minlength=len(overall)), PRIOR_ROWS * overall
    taken = counts > 0
    # The Dirichlet-multinomial likelihood of the group's actions.
    log_likelihood = sum(map(lgamma, counts[taken] + prior[taken])) - sum(map(lgamma, prior[taken]))
    log_likelihood += lgamma(PRIOR_ROWS) - lgamma(PRIOR_ROWS + len(actions))
    loss = -max(np.log(probability).sum(), counts[taken] @ np.log(overall[taken]))
    return float(log_likelihood + loss), float(loss)
