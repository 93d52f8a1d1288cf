"""The lift as fields, and the sentences that show it."""

from collections import Counter
from typing import Any, Literal

from pydantic import BaseModel, Field

from banditflow.evaluation.estimators import Z_95, Interval
from banditflow.evaluation.variance import Totals
from banditflow.formatting import format_number, html_table, pluralize, text_table
from banditflow.monitoring.lift.accumulate import Against, CumulativeSums, LeftOutReason
from banditflow.monitoring.lift.holdout import ShareCheck
from banditflow.monitoring.lift.sums import MIN_UNITS, Sums
from banditflow.times import Span

ADVISED_HOLDOUT = 0.1
UnknownReason = Literal[
    "no_windows", "no_holdout", "wrong_share", "few_units", "few_rewards", "thin", "unreadable"
]
_COMPARISONS = {"holdout": "the holdout", "uniform": "choosing uniformly"}
_LEFT_OUT: dict[LeftOutReason, str] = {
    "held_back": "held back",
    "excluded": "excluded",
    "open_parts": "with a part of the reward still unknown",
    "pruned": "pruned",
    "wrong_share": "in which the holdout's share changed, or was not the one in the experiment's file",
    "no_holdout": "without a holdout",
}
_UNKNOWN: dict[UnknownReason, str] = {
    "no_windows": "no window with decisions and all their rewards is joined.",
    "no_holdout": "no decision of the holdout is joined. Do requests carry a unit_id?",
    "wrong_share": "the holdout does not have the share that it should. Check that no decision of either "
    "side is lost, and that baseline.holdout is the share that is served.",
    "few_units": f"it takes {MIN_UNITS} units in the holdout, and as many outside it.",
    "few_rewards": "too few decisions have earned a reward.",
    "thin": "the logs explore too little to tell.",
    "unreadable": "a join cannot be read.",
}


class Side(BaseModel):
    """The decisions on one side of the holdout, and their mean reward."""

    decisions: int
    reward: float


class Lift(BaseModel):
    """What an experiment has earned beyond its holdout, or beyond uniform choices. See docs/lift.md.

    :param against: `holdout`, or `uniform` for an experiment without one.
    :param total: The reward gained, with `value`, `low` and `high`; None if the logs cannot tell.
    :param segments: The same for each value of the feature `by`, as text.
    :param by: That feature.
    :param others: The `decisions` outside the holdout, and their mean `reward`.
    :param holdout: The same inside it.
    :param span: The `start` and `end` of the windows that count.
    :param windows: How many those are.
    :param left_out: How many other windows do not count, by reason.
    :param without_unit: The decisions that do not count, since a holdout is drawn by `unit_id`.
    :param share_check: How many `units` came, how many the holdout `held`, and how many it was `expected` to.
    :param unknown: Why there is no `total`, as a code.
    :param fault: The error, if that is why.
    :param holdout_margin: About how far the interval would reach to each side with a holdout of 10%.
    """

    against: Against
    total: Interval | None = None
    segments: dict[str, Interval | None] = Field(default_factory=dict)
    by: str | None = None
    others: Side | None = None
    holdout: Side | None = None
    span: Span | None = None
    windows: int = 0
    left_out: dict[LeftOutReason, int] = Field(default_factory=dict)
    without_unit: int = 0
    share_check: ShareCheck | None = None
    unknown: UnknownReason | None = None
    fault: str = ""
    holdout_margin: float | None = None

    @property
    def per_decision(self) -> Interval | None:
        """The reward gained, for each decision outside the holdout."""
        if not (self.total and self.others):
            return None
        return Interval(**{name: value / self.others.decisions for name, value in self.total})

    @property
    def sentence(self) -> str:
        """The lift in words, with what it leaves out."""
        return " ".join([self.headline, *self._details(), *self.notes])

    def __repr__(self) -> str:
        return "\n\n".join([self.sentence, *([text_table(*segment_table(self))] if self.segments else [])])

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(self.sentence, *segment_table(self))

    @property
    def headline(self) -> str:
        """The lift in one short sentence."""
        if not self.total:
            return f"The lift is not known: {_UNKNOWN[self.unknown or 'no_windows']}"
        if is_all_uniform(self):
            return "There is no lift yet: every counted decision was a uniform choice."
        return f"Lift over {_COMPARISONS[self.against]}: {self.total.text(signed=True)}."

    def _details(self) -> list[str]:
        if not (self.others and (gain := self.per_decision)) or is_all_uniform(self):
            return [self.fault] if self.fault else []
        without = self.others.reward - gain.value
        relative = f", or {gain.value / without:+z.1%}," if without > 0 and self.others.reward > 0 else ""
        return [
            f"That is {format_number(gain.value, signed=True)}{relative} for each of "
            f"{pluralize(self.others.decisions, 'decision')}, from {self.span}."
        ]

    @property
    def notes(self) -> list[str]:
        """The sentences on what the lift leaves out, and on what would narrow it."""
        notes, total, check = [], self.total, self.share_check
        if self.unknown == "wrong_share" and check and check.fails:
            notes.append(
                f"Of {check.units:,} units, the holdout has {check.held:,}, not about {check.expected:,.0f}."
            )
        if margin := self.holdout_margin:
            is_vague = total and total.low < 0 < total.high and total.high - total.value > 2 * margin
            if self.unknown == "thin" or is_vague:
                notes.append(
                    f"{'Exploration is too thin to tell more. ' if total else ''}With a holdout of "
                    f"{ADVISED_HOLDOUT:.0%} (baseline.holdout), this much traffic would measure the total "
                    f"lift to within about {format_number(margin, digits=2)} units of reward."
                )
        if total and None in self.segments.values():
            notes.append(
                "A segment is not known if it has too few units, rewards or exploring decisions. Wait for "
                "more traffic, or choose a feature with fewer values."
            )
        left_out = [f"{pluralize(count, 'window')} {_LEFT_OUT[why]}" for why, count in self.left_out.items()]
        if self.without_unit:
            left_out.append(f"{pluralize(self.without_unit, 'decision')} without a unit_id")
        return [*notes, *([f"Not counted: {'; '.join(left_out)}."] if left_out else [])]


def lift_of(
    against: Against, cumulative: CumulativeSums, left_out: Counter[LeftOutReason], by: str | None = None
) -> Lift:
    """Work out the lift. `left_out` counts the windows that were never added to `cumulative`."""

    def interval(sums: Sums) -> Interval | None:
        return None if _why_unknown(against, cumulative, sums) else sums.interval()

    sums, held = cumulative.sums, cumulative.sums.held_decisions
    return Lift(
        against=against,
        total=interval(sums),
        segments={
            value: interval(cumulative.segments[value]) for value in sorted(cumulative.segments, key=_order)
        },
        by=by,
        others=_side(sums.decisions, sums.reward),
        holdout=_side(held, sums.held_reward),
        span=cumulative.span,
        windows=cumulative.windows,
        left_out=left_out + cumulative.left_out,
        without_unit=cumulative.without_unit,
        share_check=cumulative.check if against == "holdout" else None,
        unknown=_why_unknown(against, cumulative, sums),
        holdout_margin=_holdout_margin(sums) if against == "uniform" and sums.decisions else None,
    )


def as_json(lift: Lift) -> dict[str, Any]:
    """Return the lift as the commands print it. `value`, `low` and `high` are for each decision."""
    gain = dict(lift.per_decision or dict.fromkeys(Interval.model_fields))
    span = dict(lift.span or dict.fromkeys(Span.model_fields))
    return {**lift.model_dump(exclude={"span"}), **gain, **span, "sentence": lift.sentence}


def is_all_uniform(lift: Lift) -> bool:
    """Return whether no decision has differed from a uniform choice, so that the lift is exactly 0."""
    return lift.against == "uniform" and lift.total == Interval(value=0, low=0, high=0)


def segment_table(lift: Lift) -> tuple[list[str], list[tuple[str, ...]]]:
    """Return the headings and rows of a table of the segments."""
    rows = [
        (value, *gain.figures(signed=True)) if gain else (value, "not known", "", "")
        for value, gain in lift.segments.items()
    ]
    return [lift.by or "", "Reward gained", "Low", "High"], rows


def _why_unknown(against: Against, cumulative: CumulativeSums, sums: Sums) -> UnknownReason | None:
    if not sums.all_decisions:
        reasons: tuple[Literal["wrong_share", "no_holdout"], ...] = ("wrong_share", "no_holdout")
        return next((reason for reason in reasons if cumulative.left_out[reason]), "no_windows")
    if against == "uniform":
        if not sums.by_bucket.any() and not sums.variance and sums.covers_uniform:
            return None
        if not sums.covers_uniform or (
            not sums.has_enough_rewards and sums.effective_share < ADVISED_HOLDOUT
        ):
            return "thin"
    elif cumulative.check.fails:
        return "wrong_share"
    elif not sums.has_enough_units:
        return "few_units" if sums.held_decisions else "no_holdout"
    return None if sums.has_enough_rewards else "few_rewards"


def _side(decisions: float, reward: float) -> Side | None:
    return Side(decisions=round(decisions), reward=reward / decisions) if decisions else None


def _holdout_margin(sums: Sums) -> float:
    """Return the half-width that a holdout would give, if each unit made one decision."""
    variance = sums.decisions * Totals(sums.decisions, sums.reward, sums.reward_squares).variance
    return float(Z_95 * (variance * (1 - ADVISED_HOLDOUT) / ADVISED_HOLDOUT) ** 0.5)


def _order(value: str) -> tuple[float, str]:
    """Sort numbers by size, before words."""
    try:
        return float(value), value
    except ValueError:
        return float("inf"), value
