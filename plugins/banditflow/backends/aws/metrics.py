"""Send metrics to CloudWatch. A fault here is logged, and never fails a run."""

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
MAX_POINT_AGE = timedelta(days=13, hours=23)  # CloudWatch refuses a whole call for one point over 14 days old
MARKER_FOLDER = "cloudwatch"


def report(store: Store, records: Sequence[StepRecord]) -> None:
    """Send the metrics of joins and evaluations. A marker in the store keeps each from being sent twice."""
    with _logging_errors():
        for record in records:
            if isinstance(record, Join) and record.end > store.clock() - MAX_POINT_AGE:
                _report_window(store, record)
            elif isinstance(record, Evaluation):
                result = EvaluateResult.model_validate(store.outputs.get(record.id).result)
                marker = store.cache / MARKER_FOLDER / "evaluations" / record.id
                _send_once(store, marker, _evaluation_points(store, result))


def report_condition(store: Store, number: int) -> None:
    """Send the number of the experiment's condition."""
    with _logging_errors():
        _send(store, [_point(store, "Condition", number, store.clock())])


def _report_window(store: Store, join: Join) -> None:
    """Send a window's metrics. If it was joined before, send only what that earlier join did not."""
    folder, start, end = store.cache / MARKER_FOLDER / "windows", to_ms(join.start), to_ms(join.end)
    earlier_rows = []  # the row count of each earlier join of this window
    # A marker is named END-START-SEQUENCE-ROWS, so this lists the ranges that end after this one starts.
    for name in sorted(folder.names_after(f"{start + 1:015d}")):
        other_end, other_start, _, rows = map(int, name.split("-"))
        if (other_start, other_end) == (start, end):
            earlier_rows.append(rows)
        elif rows and other_start < end:  # counted already, as part of another range
            return
    if earlier_rows and earlier_rows[-1] == join.rows:
        return
    metrics: dict[str, float] = {"Decisions": join.rows - (earlier_rows[-1] if earlier_rows else 0)}
    if not earlier_rows:
        metrics["HeldBack"] = bool(join.held_back)
    if join.rows and not any(earlier_rows):
        metrics |= {"MeanReward": join.reward_sum / join.rows, "MatchRate": join.matched / join.rows}
    marker = folder / f"{end:015d}-{start}-{len(earlier_rows):04d}-{join.rows}"
    _send_once(store, marker, (_point(store, name, value, join.end) for name, value in metrics.items()))


def _evaluation_points(store: Store, result: EvaluateResult) -> Iterator[dict[str, Any]]:
    moment = store.clock()
    yield _point(store, "Verdicts", 1, moment, Verdict=result.verdict)
    estimates: dict[str, dict[str, Interval]] = {}
    for role, judgement in {"canary": result.canary, "candidate": result.candidate}.items():
        if judgement:
            estimates |= {role: judgement.estimates, "live": judgement.rival_estimates}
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


def _send_once(store: Store, marker: Location, points: Iterable[dict[str, Any]]) -> None:
    if marker.create(b""):  # false if it exists
        try:
            _send(store, points)
        except Exception:
            marker.remove()
            raise


def _send(store: Store, points: Iterable[dict[str, Any]]) -> None:
    assert store.experiment.aws.cloudwatch
    store.session.client("cloudwatch").put_metric_data(
        Namespace=store.experiment.aws.cloudwatch.namespace,
        MetricData=[point for point in points if math.isfinite(point["Value"])],
    )


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.warning("The metrics did not reach CloudWatch. The run goes on.", exc_info=True)
