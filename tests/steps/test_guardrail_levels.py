"""Guardrails hold against a fixed reference, and do not pass while their metric is not measured."""

from contextlib import nullcontext

import numpy as np
import pytest

from banditflow import Learner
from banditflow.errors import HealthError
from banditflow.monitoring.guardrails import breaches, reference, unmeasured
from banditflow.steps import deploy, evaluate
from banditflow.store.ledger import state as ledger_state
from tests.histories import fit, history, judged, logged
from tests.rig import HOUR, START, hours, learn, reward

pytestmark = pytest.mark.slow

LIMIT = {"returns": {"max_increase": 0.25}}


class Pushy(Learner):
    """Gives action c the share that its option says."""

    def learn(self, examples):
        pass

    def probabilities(self, contexts):
        share = self.options["share"]
        return np.tile([(1 - share) / 2, (1 - share) / 2, share], (len(contexts), 1))

    def save(self, folder):
        pass

    def load(self, folder):
        pass


def window(rig, hour, every=4, *, name="returns", delay=1, value=1, count=100, **fields):
    """Uniform decisions, of which one in `every` has the metric."""
    rows = [row | fields for row in history(hour, count)]
    lines = [
        {"event_id": row["event_id"], "timestamp": row["timestamp"] + delay, "metric": name, "reward": value}
        for row in (rows[::every] if every else ())
    ]
    rig.log("rewards", lines, hour)
    return logged(rig, hour, rows)


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_chain_of_models_each_within_the_limit_of_the_last_is_stopped(rig, trimmed, monkeypatch):
    """Action c earns the reward and causes the metric. Each model takes it 18% more often than the last."""
    if trimmed:
        monkeypatch.setattr(ledger_state, "KEPT_WINDOWS", 1)
    rig.configure(guardrails=LIMIT, split=0.1, gate={"canary": []})
    verdicts = []
    for hour in range(4):
        rig.clock.time = START + (hour + 1.5) * HOUR
        lines = rig.serve(hour, 4000, pay=lambda _, action: int(action == "c"))
        pushed = [line["event_id"] for line in lines if line["action"] == "c"]
        rig.log("rewards", [reward(key, 1, (hour + 0.5) * 3600, metric="returns") for key in pushed], hour)
        rig.configure(learner={"type": f"{__name__}:Pushy", "options": {"share": 1.18 ** (hour + 1) / 3}})
        verdicts.append(learn(rig.store, hours(hour))[0])
        if hour == 1:
            guarded = rig.store.outputs.get([*rig.state.evaluations][-1]).result["candidate"]["guardrails"]
            assert guarded["returns"]["limits"]["max_increase"] < 0.15
    assert verdicts[0] == "promote" and "promote" not in verdicts[1:]
    assert (rig.state.trimmed_before > START) == trimmed
    assert reference(rig.store, rig.state, "returns").span == hours(0)
    rig.configure(learner={"type": f"{__name__}:Pushy", "options": {"share": 1.03 * 1.18 / 3}})
    fit(rig)
    assert judged(rig)[0].verdict == "promote"


def test_the_holdout_is_the_reference_where_there_is_one(rig):
    rig.configure(guardrails=LIMIT, baseline={"holdout": 0.5})
    rows = [
        row | {"unit_id": f"u{n}", "holdout": n % 2 == 0, "baseline_action": "a"}
        for n, row in enumerate(history(0))
    ]
    returned = [row for n, row in enumerate(rows) if n % 10 in (0, 1, 3, 5)]
    rig.log(
        "rewards",
        [
            {"event_id": row["event_id"], "timestamp": row["timestamp"], "metric": "returns", "reward": 1}
            for row in returned
        ],
    )
    logged(rig, 0, rows)
    fit(rig)
    level = evaluate.plan(rig.store).history.levels["returns"]
    assert (level.reference, level.mean) == pytest.approx((0.2, 0.6))
    assert judged(rig)[1]["guardrails"]["returns"]["limits"]["max_increase"] == 0
    assert [finding.subject for finding in breaches(rig.store, rig.state)] == ["returns"]


def test_the_monitor_sees_a_creep_until_the_reference_is_measured_afresh(rig):
    rig.configure(guardrails=LIMIT)
    window(rig, 0, 1, value=1)
    rig.clock.time = START + HOUR
    deploy.force(rig.store, fit(rig).id, "", "test")
    rig.clock.time = START + 100 * HOUR
    alarms = []
    for hour in range(1, 13):
        window(rig, hour, 1, value=1 + hour / 8)
        alarms.append([finding.since for finding in breaches(rig.store, rig.state)])
    assert not any(alarms[:4]) and alarms[-1]
    window(rig.configure(guardrails={}), 13, 0)
    window(rig.configure(guardrails=LIMIT), 14, 1, value=2.5)
    assert reference(rig.store, rig.state, "returns").mean == 2.5


@pytest.mark.parametrize("gate", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("why", "lines"),
    [("late", {"delay": 650}), ("misnamed", {"name": "return"}), ("never_seen", {"every": 0})],
)
def test_nothing_is_promoted_until_the_metric_arrives(rig, gate, why, lines):
    rig.configure(guardrails={"returns": {"max_increase": 5}}, gate=gate)
    window(rig, 0, 0)  # something to learn, even if the next window is held back
    with pytest.raises(HealthError) if why == "late" else nullcontext():
        window(rig, 1, **lines)
    fit(rig)
    evaluation, _ = judged(rig)
    assert (evaluation.verdict, evaluation.proposal) == ("not_enough_evidence", None)
    assert rig.store.outputs.get(evaluation.id).result["unmeasured"] == {"returns": why}
    assert [(finding.subject, finding.level) for finding in breaches(rig.store, rig.state)] == [
        ("returns", "warning")
    ]
    window(rig, 2)
    model = fit(rig)
    assert judged(rig)[0].proposal.live == model.id


def test_a_metric_that_stops_is_told_from_a_rare_one(rig):
    rig.configure(guardrails=LIMIT | {"complaints": {"max_increase": 0}})
    rig.log("rewards", [reward("0-7", 1, 8, metric="complaints")])
    window(rig, 0, 5)
    assert unmeasured(rig.state, "returns") is None
    window(rig, 1, 0), window(rig, 2, 0)
    assert [unmeasured(rig.state, name) for name in ("returns", "complaints")] == ["stopped", None]


def test_a_line_with_the_value_0_shows_that_a_lone_guardrails_feed_works(rig):
    window(rig.configure(guardrails=LIMIT), 0, 100, value=0)
    assert unmeasured(rig.state, "returns") is None


def test_a_canary_ends_once_a_guardrail_is_not_measured(rig):
    rig.configure(split=1, learner={"floor": 1}).cycle(0, events=50)
    rig.configure(learner={}).cycle(1, events=50)
    live, canary = rig.state.serving.models
    rig.configure(guardrails=LIMIT).cycle(2, events=300)
    assert rig.state.serving.shares == {live: 1}
    assert canary in rig.state.past_canaries
