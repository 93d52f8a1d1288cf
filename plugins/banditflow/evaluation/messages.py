"""Verdicts as a person reads them: the decision in a few words, and then the evidence."""

from dataclasses import dataclass

from banditflow.evaluation.backtest import Backtest, Fall
from banditflow.evaluation.gate import TRAILS, Basis, Comparison

END_CANARY = "End the canary"  # the monitor looks for these words in the ledger
UNPROVED = "not proved"
NOT_AGAINST = "not surely less"
WAITS_FOR_CANARY = "It waits until the canary's trial is over, unless it earns surely more."
_NEEDS_PROOF: dict[Basis, str] = {
    "other_settings": "its settings differ from the live model's",
    "other_code": "its learner's code differs from the live model's",
    "chosen_range": "it learned a chosen range of time",
    "chosen_split": "it was trained with a chosen split",
    "chosen_parent": "it was trained with a chosen parent, or from scratch",
    "chosen_data": "it learned chosen data",
    "older_data": "its data is older than the live model's, or has been joined again",
    "baseline": "it would replace your own rule",
    "rollback": "it would be the first model after a rollback",
    "required": "gate.refits is prove",
    "guardrail": "the held-out rows do not show that this refit keeps to the guardrails",
    "withdrawal": "the last refit did worse than the model that it replaced",
}

# Why there is no evidence, each with its remedy.
ALL_LEARNED = "there is no row that neither it nor its rival learned from. Wait for the next window."
NONE_HELD_OUT = (
    "there is no row that neither it nor its rival learned from, since split is 1. "
    "Lower split, and train again."
)
TOO_FEW = "there is no row yet among those held out of training. Wait for the next window, or lower split."
NO_DATA = "there is no row that is joined or imported, healthy and not excluded. Join or import some."
SLATES = "slates can only be proved on live traffic, by a canary."
NO_PROBABILITIES = (
    "there is no row with a probability among those held out of training, and without one nothing can be "
    "estimated. Import the history again with its column of probabilities, or with --probability P if every "
    "action had the same known chance, as in an A/B test."
)
NO_BASELINE_ACTION = (
    "there is no row with a baseline_action among those held out of training, so what the baseline rule "
    "would have done is not known. Send baseline_action with each request, or import it as a column."
)
ALL_REPEATED = (
    "there is no row but copies of decisions that it or its rival learned from other data. "
    "Wait for the next window."
)
SPLIT_BY_UNIT = (
    "Only new units are evidence. To hold whole units out of training, import or join the rows again "
    "with their unit_id and without a sample_prob, and train again."
)
ALL_UNITS_LEARNED = (
    f"its units keep one action, and it or its rival learned from every one of them. {SPLIT_BY_UNIT}"
)
WORSE_THAN_LOGS = (
    "To serve the rule that made the logs meanwhile, add `baseline` to the experiment's file. "
    "If that rule used something that the logs lack, add it as a feature."
)


@dataclass(frozen=True)
class Ruling:
    """What is to become of one model, and why."""

    decision: str  # with no full stop
    evidence: str
    idle: bool = False  # it changes nothing, and goes unsaid beside another decision


def verdict(*given: Ruling | None) -> str:
    rulings = [each for each in given if each]
    first, *rest = (each.decision for each in [each for each in rulings if not each.idle] or rulings[:1])
    decisions = ", then ".join([first, *(each[0].lower() + each[1:] for each in rest)])
    return " ".join([f"{decisions}.", *(each.evidence for each in rulings)])


def parts_of(sentence: str) -> tuple[str, str]:
    """A verdict's decision, without its full stop, and its evidence."""
    decision, _, evidence = sentence.partition(". ")
    return decision.removesuffix("."), evidence


def basis(subject: str, kind: Basis | None, backtest: Backtest | None, *, rejected: bool) -> str:
    """Say that a candidate is a refit, or why it needs proof."""
    if kind == "refit" and rejected:
        return f"{subject} is a refit of the live model, but this evidence is against it."
    if kind == "refit":
        return f"{subject} is a refit of the live model, and passes the backtest, so it needs no proof."
    why = _objection(backtest) if kind == "backtest" else kind and _NEEDS_PROOF.get(kind)
    return f"{subject} needs proof, because {why}." if why else ""


def _objection(backtest: Backtest | None) -> str:
    if not backtest:
        return "no row has a probability with which to backtest this refit"
    if backtest.objection == "unsupported":
        return "this refit takes actions that the logs hold too seldom for a backtest"
    return f"this refit earns {backtest.loss:.3g} a decision less in a backtest on {backtest.rows:,} rows"


def did_worse(model_id: str, fall: Fall) -> str:
    return (
        f"The refit {model_id} did clearly worse than that model, which it replaced: the mean reward fell "
        f"from {fall.before:.3g} to {fall.after:.3g}. Refits need proof until a canary has done well. "
        "Check what has changed for the learner."
    )


def history_needed(rows: int, rewarded: int, comparison: Comparison) -> str:
    """The gate counts held-out rows; a person who brings a file thinks of all of it."""
    if not comparison.more_events or comparison.needs_canary or rows < comparison.rows:
        return ""
    times = 1 + comparison.more_events / comparison.rows
    more_rows, more_rewarded = (int(float(f"{count * times:.2g}")) for count in (rows, rewarded))
    return (
        f" The imported history, with {rewarded:,} rewards in {rows:,} decisions, is not enough evidence: "
        "since only the rows held out of training count, and if the estimate holds, it "
        f"would take about {more_rewarded:,} rewards "
        f"in {more_rows:,} decisions."
    )


def no_evidence(subject: str, cause: str) -> str:
    return f"{subject} cannot be judged yet: {cause}"


def repeats(count: int) -> str:
    rows = "1 row was" if count == 1 else f"{count:,} rows were"
    return f"{rows} left out as repeated: other data holds the same decisions." if count else ""


def few_units(least: int) -> str:
    return (
        f"its units keep one action, and fewer than {least} of them are held out of training. "
        "Wait for more units, or lower split."
    )


def of_learned_units(count: int) -> str:
    if not count:
        return ""
    rows = "1 row was" if count == 1 else f"{count:,} rows were"
    return f"{rows} left out, of learned units that keep one action. {SPLIT_BY_UNIT}"


def crowded(rows: int) -> str:
    return f"Only the newest {rows:,} rows fit in train.memory_mb. Raise it to use more."


def describe(subject: str, rival: str | None, comparison: Comparison, conclusion: str | None = None) -> str:
    """The figures, and what follows from them."""
    against, low, high = f"against {rival or 'the uniform policy'}", comparison.low, comparison.high
    rows = f"{comparison.rows:,} decision{'s' * (comparison.rows != 1)}"
    figures = (
        f"between {low:+z.1%} and {high:+z.1%} {against} ({rows}, too few where the two differ)"
        if comparison.guessed
        else f"{comparison.difference:+z.1%} {against} ({low:+z.1%} to {high:+z.1%}, on {rows})"
    )
    return f"{subject} earns {figures}: {conclusion or _conclusion(comparison)}."


def ending(why: str) -> str:
    """The conclusion for a canary that ends."""
    return why if why == TRAILS else f"{UNPROVED}, and {why}"


def _conclusion(comparison: Comparison) -> str:
    if comparison.verdict == "reject":
        return "surely less"
    if comparison.verdict == "promote":
        return "surely more" if comparison.low > 0 else f"within the {comparison.allowance:.1%} loss allowed"
    how = ", under a canary" * comparison.needs_canary
    return f"{UNPROVED}. About {comparison.more_events:,} more events would decide{how}"
