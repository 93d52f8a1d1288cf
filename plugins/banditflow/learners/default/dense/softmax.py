"""A softmax regression over the actions, for problems in which exactly one action is right.

Evidence for one action is then evidence against all the others, which a regression per action cannot use.
`rewards` are always scaled to run from 0 to 1.
"""

import numpy as np
from scipy.optimize import minimize

from banditflow.features.arrays import Floats, Indices, Matrix
from banditflow.learners.default.reward_model import STANDARD_ERRORS

SOFTMAX_SHARE = 0.5  # of a score, if the softmax is used at all
MAX_ROWS, MAX_ACTIONS, MIN_ROWS = 20_000, 100, 200
MIN_EXPLAINED = 0.02  # of the rewards' variance
PENALTY = 0.02
LABEL_NOISE = 0.002  # the chance that a reward is wrong, which bounds the gradient of one row
STEPS = 25
VALIDATION_EVERY = 4


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of every row. SciPy's is slower on small batches."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def may_suit(rewards: Floats, actions: int) -> bool:
    """Whether rewards are all or nothing, and frequent enough for one action in every context to pay."""
    is_binary = np.mean((rewards < 0.1) | (rewards > 0.9)) > 0.9
    is_frequent = rewards.mean() * actions > 0.5
    return bool(2 <= actions <= MAX_ACTIONS and len(rewards) >= MIN_ROWS and is_binary and is_frequent)


def fit_softmax(
    inputs: Matrix, heads: Indices, rewards: Floats, sample_weight: Floats, predicted: Floats
) -> Floats | None:
    """Return (heads, inputs + 1) weights, the intercept last; None unless they clearly help in validation.

    `predicted` is the regression's leave-one-out prediction of `rewards`.
    """
    inputs, count = np.pad(inputs, ((0, 0), (0, 1)), constant_values=1), heads.max() + 1
    # Preconditioning: along these axes the loss curves about equally, so that few steps are needed.
    eigenvalues, axes = np.linalg.eigh((inputs.T @ inputs).astype(float))
    lengths = (0.2 * eigenvalues.clip(0) / count + 3 * PENALTY) ** -0.5
    rotated, penalties = inputs @ (axes * lengths).astype(np.float32), PENALTY * lengths[:, None] ** 2
    validation = np.arange(len(rewards)) % VALIDATION_EVERY == 0
    columns = rotated, heads, rewards, sample_weight
    weights = _minimise(np.zeros((len(lengths), count)), penalties, *(part[~validation] for part in columns))
    probs = softmax(rotated[validation] @ weights)[np.arange(validation.sum()), heads[validation]]
    root, baseline = np.sqrt(sample_weight[validation]), predicted[validation]
    change, residual = root * (probs - baseline), root * (rewards[validation] - baseline)
    noise = STANDARD_ERRORS * np.sqrt(change**2 @ residual**2)
    if change @ residual <= max(noise, SOFTMAX_SHARE / 2 * (change @ change)):
        return None
    return np.asarray((axes * lengths) @ _minimise(weights, penalties, *columns)).T


def _minimise(
    start: Floats, penalties: Floats, inputs: Matrix, heads: Indices, rewards: Floats, sample_weight: Floats
) -> Floats:
    """Return (inputs, heads) weights with a low penalised log loss of whether the taken action was right."""
    taken = np.arange(len(heads)), heads

    def loss_and_gradient(flat: Floats) -> tuple[float, Floats]:
        weights = flat.reshape(start.shape)
        probs = softmax(inputs @ weights.astype(np.float32))
        is_right = (1 - 2 * LABEL_NOISE) * probs[taken].astype(float)
        expected = LABEL_NOISE + is_right
        slopes = sample_weight * is_right * (rewards - expected) / (expected * (1 - expected))
        probs[taken] -= 1  # in place, `probs` becomes the gradient by logit
        probs *= slopes[:, None].astype(np.float32)
        loss = -sample_weight @ (rewards * np.log(expected) + (1 - rewards) * np.log1p(-expected))
        return loss + (penalties * weights**2).sum() / 2, (inputs.T @ probs + penalties * weights).ravel()

    options = {"maxiter": STEPS, "maxcor": 5}
    result = minimize(loss_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(result.x.reshape(start.shape))
