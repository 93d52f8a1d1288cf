"""A softmax regression over the actions, for problems in which exactly one action is right.

Evidence for one action is then evidence against all the others, which a regression per action cannot use.
`paid` is always the reward, scaled to run from 0 to 1.
"""

import numpy as np
from scipy.optimize import minimize

from banditflow.features.arrays import Floats, Indices, Matrix

SOFTMAX_SHARE = 0.5  # of a score, if the softmax is used at all
MAX_ROWS, MAX_ACTIONS, MIN_ROWS = 20_000, 100, 200
LEAST_EXPLAINED = 0.02  # of the rewards' variance
PENALTY = 0.02
LABEL_NOISE = 0.002  # the chance that a reward is wrong, which bounds the gradient of one row
STEPS = 25
HELD_EVERY = 4
STANDARD_ERRORS = 2


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of every row. SciPy's is slower on small batches."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def may_suit(paid: Floats, actions: int) -> bool:
    """Whether rewards are all or nothing, and frequent enough for one action in every context to pay."""
    is_binary = np.mean((paid < 0.1) | (paid > 0.9)) > 0.9
    is_frequent = paid.mean() * actions > 0.5
    return bool(2 <= actions <= MAX_ACTIONS and len(paid) >= MIN_ROWS and is_binary and is_frequent)


def fit_softmax(
    inputs: Matrix, heads: Indices, paid: Floats, sample_weight: Floats, predicted: Floats
) -> Floats | None:
    """Return (heads, inputs + 1) weights, the intercept last; None unless they clearly help in validation.

    `predicted` is the regression's leave-one-out prediction of `paid`.
    """
    inputs, count = np.pad(inputs, ((0, 0), (0, 1)), constant_values=1), heads.max() + 1
    # Preconditioning: along these axes the loss curves about equally, so that few steps are needed.
    eigenvalues, axes = np.linalg.eigh((inputs.T @ inputs).astype(float))
    lengths = (0.2 * eigenvalues.clip(0) / count + 3 * PENALTY) ** -0.5
    rotated, penalties = inputs @ (axes * lengths).astype(np.float32), PENALTY * lengths[:, None] ** 2
    held = np.arange(len(paid)) % HELD_EVERY == 0
    start = np.zeros((len(lengths), count))
    weights = _minimise(start, rotated[~held], heads[~held], paid[~held], sample_weight[~held], penalties)
    chances = softmax(rotated[held] @ weights)[np.arange(held.sum()), heads[held]]
    root = np.sqrt(sample_weight[held])
    change, residual = root * (chances - predicted[held]), root * (paid[held] - predicted[held])
    noise = STANDARD_ERRORS * np.sqrt(change**2 @ residual**2)
    if change @ residual <= max(noise, SOFTMAX_SHARE / 2 * (change @ change)):
        return None
    return np.asarray((axes * lengths) @ _minimise(weights, rotated, heads, paid, sample_weight, penalties)).T


def _minimise(
    start: Floats, inputs: Matrix, heads: Indices, paid: Floats, sample_weight: Floats, penalties: Floats
) -> Floats:
    """Return (inputs, heads) weights with a low penalised log loss of whether the taken action paid."""
    taken = np.arange(len(heads)), heads

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(start.shape)
        chances = softmax(inputs @ weights.astype(np.float32))
        is_right = (1 - 2 * LABEL_NOISE) * chances[taken].astype(float)
        pays = LABEL_NOISE + is_right
        pull = sample_weight * is_right * (paid - pays) / (pays * (1 - pays))
        chances[taken] -= 1  # in place, `chances` becomes the gradient by logit
        chances *= pull[:, None].astype(np.float32)
        loss = -sample_weight @ (paid * np.log(pays) + (1 - paid) * np.log1p(-pays))
        return loss + (penalties * weights**2).sum() / 2, (inputs.T @ chances + penalties * weights).ravel()

    options = {"maxiter": STEPS, "maxcor": 5}
    result = minimize(loss_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(result.x.reshape(start.shape))
