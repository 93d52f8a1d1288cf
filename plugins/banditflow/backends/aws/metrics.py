"""Figures for CloudWatch. They are a by-product, so no fault here fails a run."""

import logging
import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from banditflow.backends.runner import Made
from banditflow.evaluation.estimators import Interval
from banditflow.jobs.evaluate import EvaluateResult
from banditflow.store.ledger.records import Evaluation, Join
from banditflow.store.store import Store

log = logging.getLogger(__name__)
OLDEST = timedelta(days=13, hours=23)  # CloudWatch refuses a whole call for one point over two weeks old
CALL_POINTS = 1000


def report(store: Store, records: Sequence[Made]) -> None:
    points: list[dict[str, Any]] = []
    for each in records:
        if isinstance(each, Join):
            figures: dict[str, float] = {"Decisions": each.rows, "HeldBack": bool(each.held_back)}
            if each.rows:
                figures |= {"MeanReward": each.reward_sum / each.rows, "MatchRate": each.matched / each.rows}
            points += [_point(store, name, value, each.end) for name, value in figures.items()]
        elif isinstance(each, Evaluation):
            points += _judged(store, EvaluateResult.model_validate(store.outputs.get(each.id).result))
    _send(store, points)


def report_condition(store: Store, number: int) -> None:
    _send(store, [_point(store, "Condition", number, store.clock())])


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


def _send(store: Store, points: list[dict[str, Any]]) -> None:
    assert store.experiment.aws.cloudwatch
    oldest = store.clock() - OLDEST
    points = [point for point in points if point["Timestamp"] > oldest and math.isfinite(point["Value"])]
    try:
        for first in range(0, len(points), CALL_POINTS):
            store.session.client("cloudwatch").put_metric_data(
                Namespace=store.experiment.aws.cloudwatch.namespace,
                MetricData=points[first : first + CALL_POINTS],
            )
    except Exception:
        log.warning("The metrics did not reach CloudWatch. The run goes on.", exc_info=True)
