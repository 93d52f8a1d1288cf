"""Verdicts as a person reads them."""

from banditflow.evaluation.gate import Comparison

NO_EVIDENCE = (
    "Not enough evidence for {}: there is no row that neither it nor the live model learned from. "
    "Wait for the next window, or lower split."
)


def describe(subject: str, rival: str | None, comparison: Comparison) -> str:
    figures = (
        f"{comparison.difference:+z.1%} against {rival or 'the uniform policy'} "
        f"(between {comparison.low:+z.1%} and {comparison.high:+z.1%}) on {comparison.rows:,} decisions, "
        f"{comparison.rewarded:,} of them rewarded"
    )
    allowed = f"the {max(comparison.allowance, 0):.1%} loss allowed"
    if comparison.verdict == "promote":
        return f"{subject} passes: it earns {figures}, which rules out more than {allowed}."
    if comparison.verdict == "reject":
        return f"{subject} is rejected: it earns {figures}, which is surely less."
    return (
        f"{subject} earns {figures}: not enough evidence to rule out more than {allowed}. "
        f"About {comparison.more_events:,} more events would decide."
    )
