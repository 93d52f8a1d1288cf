"""One line for each of several experiments, worst first."""

from collections.abc import Iterable
from dataclasses import dataclass

from banditflow.monitoring.status import check_condition
from banditflow.report import deployments, words
from banditflow.report.earnings import Earnings, earnings
from banditflow.store.store import Store


@dataclass(frozen=True)
class Line:
    name: str
    link: str
    condition: str  # of words.CONDITIONS; unknown if it cannot be judged from here
    sentence: str
    live: str = ""
    earned: Earnings | None = None
    further: int = 0  # findings


def line(store: Store, link: str) -> Line:
    condition, name = check_condition(store), store.experiment.name
    sentence = condition.findings[0].sentence if condition.findings else condition.sentence
    if not (state := condition.state):
        return Line(name, link, condition.name, sentence)
    serving = deployments.serving(store, state)
    live = words.name_of(state, serving.live)
    live += f", canary {words.name_of(state, serving.canary.model_id)}" if serving.canary else ""
    live += ", frozen" * serving.frozen
    further = len(condition.findings[1:])
    return Line(name, link, condition.name, words.said(state, sentence), live, earnings(state), further)


def worst_first(lines: Iterable[Line]) -> list[Line]:
    return sorted(lines, key=lambda each: (list(words.CONDITIONS).index(each.condition), each.name))
