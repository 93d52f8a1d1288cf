"""An experiment's line in a list, as Airflow's Bandits page and `status FOLDER` both show it."""

from dataclasses import dataclass
from typing import Self

from banditflow.formatting import pluralize
from banditflow.monitoring.lift.result import Lift, is_all_uniform
from banditflow.monitoring.summary import ExperimentSummary

READER_THREADS = 8  # so many experiments are read at once
_WORST_FIRST = ("alarm", "unknown", "warning", "waiting", "ok", "retired")


@dataclass(frozen=True)
class ListEntry:
    """One line of a list. The defaults are those of an experiment that cannot be opened."""

    name: str
    sentence: str  # the worst finding, or the condition in words, or why it cannot be opened
    link: str = ""
    condition: str = "unknown"
    label: str = "Unknown"  # the condition in a word or two
    css_class: str = "unknown"
    live: str = ""
    lift: str = ""
    is_losing: bool = False  # the whole interval of the lift lies below 0
    error: str = ""  # shown in red

    @classmethod
    def of(cls, summary: ExperimentSummary, link: str = "") -> Self:
        """Return the line of an experiment that was opened."""
        name, condition, lift = summary.store.experiment.name, summary.condition, summary.lift
        if condition.is_store_missing:
            css_class = "unknown" if condition.name == "waiting" else condition.name
            return cls(name, condition.sentence, link, condition.name, "Store missing", css_class)
        return cls(
            name,
            summary.state.numbered(_headline(summary)),
            link,
            condition.name,
            label="OK" if condition.name == "ok" else condition.name.title(),
            css_class=condition.name,
            live=summary.state.numbered(str(summary.serving)) if condition.state else "",
            lift=_lift(lift) if condition.state else "",
            is_losing=bool(lift.total and lift.total.high < 0),
            error=summary.unreadable_sentence,
        )

    @classmethod
    def of_broken_file(cls, name: str, error: str, link: str = "") -> Self:
        """Return the line of an experiment whose file cannot be used."""
        return cls(name, "", link, label="Broken file", css_class="alarm", error=error)

    @property
    def rank(self) -> tuple[int, bool, str]:
        """The key that sorts the worst first."""
        return _WORST_FIRST.index(self.condition), not (self.error or self.is_losing), self.name


def _headline(summary: ExperimentSummary) -> str:
    findings, proposal = summary.condition.findings, summary.proposal
    sentences = [findings[0].sentence if findings else summary.condition.sentence]
    if findings[1:]:
        sentences.append(f"And {pluralize(len(findings) - 1, 'more finding')}.")
    if proposal and not proposal.ended:
        sentences.append(proposal.sentence)
    return " ".join(sentences)


def _lift(lift: Lift) -> str:
    if not lift.total or is_all_uniform(lift):
        return "none yet" if lift.total else "not known"
    against = "the holdout" if lift.against == "holdout" else "uniform"
    return f"{lift.total.text(signed=True, brief=True)} over {against}"
