"""Each metric has its wait, and is left out of the rows until it closes."""

import pyarrow.parquet as pq
import pytest

from banditflow.jobs.join.spec import JoinSpec
from banditflow.steps import join_plan
from banditflow.steps.options import JoinOptions
from tests.backends.aws.test_athena import both_joins
from tests.jobs.test_values import RULES, random_logs, slate
from tests.rig import decision, hours, reward

WAITS = {
    "metrics": ("sale", "view"),
    "parts": ("sale",),
    "metric_waits_ms": {"sale": 3_000_000, "view": 5000},
}


def planned(rig, **fields):
    [spec] = join_plan.plan_range(rig.store, JoinOptions(hours(0), by_window=False))
    return spec.model_copy(update=fields)


def test_a_line_counts_within_the_wait_of_its_metric(rig, tmp_path):
    rig.log("decisions", [decision("page", **slate("b", "a")), decision("one")])
    sales = [reward("page", 20, 2000, action="a"), reward("page", 3, 9), reward("one", 7, 3000)]
    others = [reward("one", 1, 6, metric="view"), reward("one", 400, 9, metric="it's open")]
    rig.log("rewards", [line | {"metric": "sale"} for line in sales] + others)
    result = planned(rig, **WAITS, open_metrics=("it's open",)).run(rig.store, tmp_path)
    assert result.values == {"metrics_used": 30, "metrics_late": 1, "metrics_open": 400}
    rows = pq.read_table(tmp_path / "rows.parquet").sort_by("event_id")
    assert rows["metrics"].to_pylist() == [[("sale", 7), ("view", 0)], [("sale", 23), ("view", 0)]]
    assert rows["slate_metrics"].to_pylist() == [None, [("sale", [0, 20])]]


def test_a_join_without_waits_stores_no_field_for_them(rig):
    spec = planned(rig)
    assert not spec.model_dump().keys() & {"metric_waits_ms", "open_metrics", "parts"}
    assert JoinSpec.model_validate_json(planned(rig, **WAITS).model_dump_json()).wait_of("view") == 5000


@pytest.mark.slow
@pytest.mark.parametrize("rules", RULES[:2])
@pytest.mark.parametrize("other", [{"open_metrics": ("other",)}, {"metrics": ("other", "returned")}])
def test_athena_waits_alike(engine, rules, other):
    random_logs(engine, 5, rules)
    fields = {"parts": ("returned",), "metric_waits_ms": {"returned": 2_500_000, "other": 5000}} | other
    counts = both_joins(engine, hours(1), **fields).counts
    assert counts["metrics_used"] and bool(counts["metrics_open"]) == ("open_metrics" in other)
