"""Figures for CloudWatch. They are a by-product, so no fault here fails a run."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from banditflow.backends.runner import StepRecord
from banditflow.evaluation.estimators import Interval
from banditflow.jobs.evaluate.spec import EvaluateResult
from banditflow.storage.location import Location
from banditflow.store.ledger.records import Evaluation, Join
from banditflow.store.store import Store
from banditflow.times import to_ms

log = logging.getLogger(__name__)
OLDEST = timedelta(days=13, hours=23)  # CloudWatch refuses a whole call for one point over two weeks old
MARKS = "cloudwatch"


def report(store: Store, records: Sequence[StepRecord]) -> None:
    """CloudWatch adds a point to those it has, so a mark in the store says what it has been told."""
    with _as_by_product():
        for each in records:
            if isinstance(each, Join) and each.end > store.clock() - OLDEST:
                _report_window(store, each)
            elif isinstance(each, Evaluation):
                result = EvaluateResult.model_validate(store.outputs.get(each.id).result)
                _send_once(store, store.cache / MARKS / "evaluations" / each.id, _judged(store, result))


def report_condition(store: Store, number: int) -> None:
    with _as_by_product():
        _send(store, [_point(store, "Condition", number, store.clock())])


def _report_window(store: Store, join: Join) -> None:
    """Of a window that is joined again, only a change in its count is news, or its first decisions."""
    folder, start, end = store.cache / MARKS / "windows", to_ms(join.start), to_ms(join.end)
    counts = []
    for name in sorted(folder.names_after(f"{start + 1:015d}")):
        its_end, its_start, _, rows = map(int, name.split("-"))
        if (its_start, its_end) == (start, end):
            counts.append(rows)
        elif rows and its_start < end:  # counted already, as part of another range
            return
    if counts and counts[-1] == join.rows:
        return
    figures: dict[str, float] = {"Decisions": join.rows - (counts[-1] if counts else 0)}
    if not counts:
        figures["HeldBack"] = bool(join.held_back)
    if join.rows and not any(counts):
        figures |= {"MeanReward": join.reward_sum / join.rows, "MatchRate": join.matched / join.rows}
    mark = folder / f"{end:015d}-{start}-{len(counts):04d}-{join.rows}"
    _send_once(store, mark, (_point(store, name, value, join.end) for name, value in figures.items()))


def _judged(store: Store, result: EvaluateResult) -> Iterator[dict[str, Any]]:
    moment = store.clock()
    yield _point(store, "Verdicts", 1, moment, Verdict=result.verdict)
    estimates: dict[str, dict[str, Interval]] = {}
    for role, judged in {"canary": result.canary, "candidate": result.candidate}.items():
        if judged:
            estimates |= {role: judged.estimates, "live": judged.rival_estimates}
    for role, by_estimator in estimates.items():
        for estimator, interval in by_estimator.items():
            yield _point(store, "EstimatedReward", interval.value, moment, Model=role, Estimator=estimator)


def _point(store: Store, name: str, value: float, moment: datetime, **dimensions: str) -> dict[str, Any]:
    pairs = {"Experiment": store.experiment.name, **dimensions}
    return {
        "MetricName": name,
        "Value": float(value),
        "Timestamp": moment,
        "Dimensions": [{"Name": key, "Value": text} for key, text in pairs.items()],
    }


def _send_once(store: Store, mark: Location, points: Iterable[dict[str, Any]]) -> None:
    if mark.create(b""):
        try:
            _send(store, points)
        except Exception:
            mark.remove()
            raise


def _send(store: Store, points: Iterable[dict[str, Any]]) -> None:
    assert store.experiment.aws.cloudwatch
    store.session.client("cloudwatch").put_metric_data(
        Namespace=store.experiment.aws.cloudwatch.namespace,
        MetricData=[point for point in points if math.isfinite(point["Value"])],
    )


@contextmanager
def _as_by_product() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.warning("The metrics did not reach CloudWatch. The run goes on.", exc_info=True)
