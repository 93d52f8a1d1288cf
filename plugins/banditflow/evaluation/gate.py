"""The bound that decides whether a candidate may replace the live policy. See docs/gate.md.

A paired doubly-robust difference, made safe in two ways. A change is credited only up to CAP times the
logged probability, and the worst is assumed for the rest. One imaginary worst-case row stands for the
rare event, or the rare context, that the rows lack.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from banditflow.evaluation.scores import (
    STANDARD_ERRORS,
    Block,
    DifferenceScores,
    bound,
    difference_scores,
    live_value,
    with_served,
)
from banditflow.evaluation.variance import moments, variance_of_groups, variance_of_mean
from banditflow.evaluation.window_variance import variance_of_windows
from banditflow.features.arrays import Floats

THIN_TRAFFIC_REWARDS = 1000  # traffic is thin while fewer decisions than this are rewarded
EXTRA_STAGE_ERRORS = 2.6  # after the last stage, since each further look is a chance to pass by luck
_SIZE_MULTIPLES = np.geomspace(1.2, 1e9, 400)  # the multiples of the sample size that `_more_events` tries
Verdict = Literal["promote", "reject", "not_enough_evidence"]
CanaryEnd = Literal["trails", "ran_out", "guardrail", "no_stages"]
Override = Literal["chosen_range", "chosen_split", "chosen_parent", "chosen_data"]
# What kind of candidate a verdict is on. The first three need no proof, and the others say why it does.
Basis = Literal[
    "refit",
    "first_model",
    "gate_off",
    "other_settings",
    "other_code",
    Override,
    "older_data",
    "baseline",
    "rollback",
    "required",
    "backtest",
    "guardrail",
    "withdrawal",
]
REFITS: tuple[Basis, ...] = ("refit", "withdrawal")  # a canary of these is a refit that is in doubt


class Comparison(BaseModel):
    """Candidate minus live, as shares of the live policy's value."""

    verdict: Verdict
    rows: int
    rewarded: int
    difference: float
    low: float
    high: float
    allowance: float  # the margin less the debt
    more_events: int | None = None  # about how many it would take to decide
    guessed: bool = False  # the difference's very sign rests on actions that the log seldom took
    needs_canary: bool = False  # more of the same log would not decide, though it tells the sign

    @property
    def trails(self) -> bool:
        """Whether the candidate is behind by an estimate that can be trusted."""
        return self.difference < 0 and not self.guessed


def compare_blocks(
    blocks: Sequence[Block],
    *,
    reward_range: tuple[float, float],
    allowance: float,
    earlier: Sequence[Block] = (),
    errors: float = STANDARD_ERRORS,
) -> Comparison:
    """Bound the candidate's gain over the live policy, and give the verdict.

    `reward_range` is the lowest and highest reward seen anywhere, so that it covers rare ones. The `earlier`
    rows tell only how much the gain varies by window, and where else the policies differ. The bounds lie
    `errors` standard errors out.
    """
    reward = np.concatenate([block.logged.reward for block in blocks])
    counts = np.concatenate([block.counts for block in blocks])
    rows = int(counts.sum())
    bottom, top = min(0.0, reward_range[0], reward.min()), max(reward_range[1], reward.max())
    scale = top - bottom or 1.0
    scaled = with_served([_scaled(block, bottom, scale) for block in blocks])
    scores = difference_scores(scaled)

    # Estimate the live policy's value with capped weights. The margin is a share of it, so neither a lucky
    # row nor a rare large refund may inflate it.
    earned = np.concatenate([np.minimum(block.live_weight, block.cap) for block in blocks]) * reward
    least_value = max(abs(moments(earned, counts)[0]) / scale, 1 / (rows + 1))
    scaled_earlier = with_served([_scaled(block, bottom, scale) for block in earlier])
    shared_variance = variance_of_windows(scaled, scaled_earlier)  # of what moves many rows alike
    shared_variance += variance_of_groups(scores.middle, scores.counts, scores.groups)
    unseen = _unseen_difference(scaled_earlier, rows, least_value)
    scores = replace(scores, worst=min(scores.worst, -unseen), best=max(scores.best, unseen))
    low = _bound(scores, scores.low, scores.worst, shared_variance, -errors)
    high = _bound(scores, scores.high, scores.best, shared_variance, errors)
    passes = low / least_value > -allowance
    verdict: Verdict = "promote" if passes else "reject" if high < 0 else "not_enough_evidence"

    # The rest is for reporting. Make the bounds relative to the live value, and clip them to the range that
    # the rewards allow, without understating a possible loss.
    live_mean, live_error = live_value(scaled)
    value = max(least_value, abs(live_mean + bottom / scale))
    floor = -1.0 if bottom == 0 else min(-(live_mean + live_error) / value, -allowance)
    ceiling = float(np.clip((1 - live_mean + live_error) / value, 0, 1 if bottom < top <= 0 else np.inf))
    low, high = np.clip([min(low / least_value, low / value), high / value], floor, ceiling).tolist()
    difference, error = scores.estimate()
    undecided = verdict == "not_enough_evidence"
    guessed = undecided and error > max(abs(difference), 1e-9)
    # More rows cannot decide if the pessimistic scores surely fail and the optimistic ones surely gain.
    low_at_best = bound(scores.low, scores.counts, sign=1)
    high_at_worst = bound(scores.high, scores.counts, sign=-1)
    needs_canary = low_at_best < -allowance * least_value <= 0 < high_at_worst
    reward_variance = moments(reward / scale, counts)[1]
    assumed_difference = 0.0 if guessed else difference
    return Comparison(
        verdict=verdict,
        rows=rows,
        rewarded=int(counts[reward != 0].sum()),
        difference=min(max(difference / value, low), high),
        low=low,
        high=high,
        allowance=allowance,
        more_events=_more_events(scores, assumed_difference, reward_variance, least_value, allowance)
        if undecided
        else None,
        guessed=guessed,
        needs_canary=undecided and needs_canary and not guessed,
    )


def canary_ends(
    comparison: Comparison, *, stages_left: bool, slates: bool = False, is_refit: bool = False
) -> CanaryEnd | None:
    """Return why an unproved canary is dropped, or None if it goes on.

    On thin traffic, and with slates, a canary goes on while it is ahead. The canary of a refit may not trail
    even by chance.
    """
    thin = (slates or comparison.rewarded < THIN_TRAFFIC_REWARDS) and comparison.verdict != "reject"
    standard_error = (comparison.high - comparison.low) / (2 * STANDARD_ERRORS)
    tolerance = standard_error if thin and stages_left and not is_refit else 0
    if comparison.trails and comparison.difference < -tolerance:
        return "trails"
    is_ahead = comparison.difference > 0 and not comparison.guessed
    return None if stages_left or (thin and is_ahead) else "ran_out"


def debt_after(debt: float, promoted: Comparison) -> float:
    """Return the debt after a promotion, which is charged its possible loss or repays its sure gain."""
    return max(0.0, debt - promoted.low)


def _unseen_difference(earlier: Sequence[Block], rows: int, value: float) -> float:
    """Return how much one row could lose or gain in a context that the test rows lack.

    In an earlier row's context, that is the probability which the candidate moves. A context that no row has
    may lose the live policy's whole `value`, but is as rare as one among the test rows and the earlier ones.
    """
    moved = (np.nansum(np.maximum(block.live - block.candidate, 0), axis=1).max() for block in earlier)
    contexts = rows + sum(block.counts.sum() for block in earlier)
    return float(max([*moved, value * (rows + 1) / (contexts + 1)]))


def _bound(
    scores: DifferenceScores, terms: Floats, extreme: float, shared_variance: float, errors: float
) -> float:
    """Return the mean of the terms and one imaginary `extreme` row, plus `errors` standard errors."""
    terms, counts = np.append(terms, extreme), np.append(scores.counts, 1)
    variance = variance_of_mean(terms, counts, np.append(scores.units, np.nan)) + shared_variance
    return float(moments(terms, counts)[0] + errors * variance**0.5)


def _scaled(block: Block, bottom: float, scale: float) -> Block:
    """Return the block with its rewards scaled to [0, 1]."""
    reward = (block.logged.reward - bottom) / scale
    predicted = np.clip((block.logged.predicted - bottom) / scale, 0, 1)
    return replace(block, logged=replace(block.logged, reward=reward, predicted=predicted))


def _more_events(
    scores: DifferenceScores, mean: float, reward_variance: float, value: float, allowance: float
) -> int:
    """Return how many more rows the bound would need for a verdict, if the estimate held."""
    rows, variance = scores.counts.sum(), variance_of_mean(scores.middle, scores.counts, scores.units)
    variance *= max(rows - 1, 1)
    # Only a canary measures the uncredited change, and on half the traffic it does so with this variance.
    variance += 2 * max(moments(scores.high - scores.low, scores.counts)[0], 0) * reward_variance
    # A candidate right on the threshold would take for ever, so resolve no finer than 1%.
    distance = max(mean + allowance * value, -mean, 0.01 * value)
    extreme = max(-scores.worst, scores.best)
    sizes = rows * _SIZE_MULTIPLES
    half_widths = extreme / sizes + STANDARD_ERRORS * np.sqrt((variance + extreme**2 / sizes) / sizes)
    rows_needed = sizes[min(int((half_widths >= distance).sum()), len(sizes) - 1)]
    return int(float(f"{np.ceil(rows_needed - rows):.2g}"))
