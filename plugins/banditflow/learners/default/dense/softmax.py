"""For problems in which one action is right: then what speaks for it speaks against all the others.

A regression for each action cannot know that. This is one softmax over the actions, fitted to those taken.
"""

import numpy as np
from scipy.optimize import minimize

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Matrix

SHARE = 0.5  # of a score, where it is used at all
MAX_ROWS, MAX_ACTIONS, MIN_ROWS = 20_000, 100, 200
LEAST_EXPLAINED = 0.02  # of the rewards' variance
PENALTY = 0.02
SLIP = 0.002  # the chance that a reward is wrong, which bounds the pull of one row
STEPS = 25
HELD_EVERY = 4
STANDARD_ERRORS = 2


def could_be(paid: Floats, actions: int) -> bool:
    """Rewards must be all or nothing. If one action always pays, even a blind choice earns its share."""
    is_binary = np.mean((paid < 0.1) | (paid > 0.9)) > 0.9
    return bool(
        2 <= actions <= MAX_ACTIONS and len(paid) >= MIN_ROWS and is_binary and paid.mean() * actions > 0.5
    )


def fit_rivals(inputs: Matrix, labels: Indices, paid: Floats, care: Floats, theirs: Floats) -> Floats | None:
    """A row of weights for each label, the intercept last; None unless they clearly help on held-out rows.

    `paid` runs from 0 to 1, and `theirs` is what the regressions predict of it without the row itself.
    """
    inputs, count = np.pad(inputs, ((0, 0), (0, 1)), constant_values=1), labels.max() + 1
    # Along these axes the loss curves about equally, so that few steps are needed.
    strengths, axes = np.linalg.eigh((inputs.T @ inputs).astype(float))
    lengths = (0.2 * strengths.clip(0) / count + 3 * PENALTY) ** -0.5
    turned, penalties = inputs @ (axes * lengths).astype(np.float32), PENALTY * lengths[:, None] ** 2
    held = np.arange(len(paid)) % HELD_EVERY == 0
    start = np.zeros((len(lengths), count))
    weights = _fitted(start, turned[~held], labels[~held], paid[~held], care[~held], penalties)
    ours = chances(turned[held] @ weights)[np.arange(held.sum()), labels[held]]
    change, wanted = np.sqrt(care[held]) * [ours - theirs[held], paid[held] - theirs[held]]
    chance = STANDARD_ERRORS * np.sqrt(change**2 @ wanted**2)
    if change @ wanted <= max(chance, SHARE / 2 * (change @ change)):
        return None
    return np.asarray((axes * lengths) @ _fitted(weights, turned, labels, paid, care, penalties)).T


def chances(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _fitted(
    start: Floats, inputs: Matrix, labels: Indices, paid: Floats, care: Floats, penalties: Floats
) -> Floats:
    taken = np.arange(len(labels)), labels

    def loss(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(start.shape)
        every = chances(inputs @ weights.astype(np.float32))
        own = (1 - 2 * SLIP) * every[taken].astype(float)
        pays = SLIP + own
        pull = care * own * (paid - pays) / (pays * (1 - pays))
        every[taken] -= 1
        every *= pull[:, None].astype(np.float32)
        misfit = -care @ (paid * np.log(pays) + (1 - paid) * np.log1p(-pays))
        return misfit + (penalties * weights**2).sum() / 2, (inputs.T @ every + penalties * weights).ravel()

    found = minimize(
        loss, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": STEPS, "maxcor": 5}
    )
    return np.asarray(found.x.reshape(start.shape))
