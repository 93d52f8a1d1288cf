import random

import numpy as np
import pytest

from banditflow import Client
from banditflow.config.monitor import Guardrail
from banditflow.errors import ConfigError
from banditflow.evaluation.variance import Totals
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.guardrails import open_breach
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.options import TrainOptions
from tests.rig import HOUR, START, decision, hours, learn, reward
from tests.serving.servers import in_thread, logged
from tests.steps.fields import last_evaluation, messages_in

LIMIT = {"unsubscribed": {"max_increase": 0.1}}


def cycle(rig, hour, leaves, events=1000):
    """Action c wins every click. `leaves` has the chance that each action drives someone away."""
    rig.clock.time, draws = START + (hour + 1.5) * HOUR, random.Random(hour)
    lines = rig.serve(hour, events, pay=lambda _, action: int(action == "c"))
    gone = [line["event_id"] for line in lines if draws.random() < leaves[line["action"]]]
    rig.log(
        "rewards",
        [reward(event_id, 1, (hour + 0.5) * 3600, metric="unsubscribed") for event_id in gone],
        hour,
    )
    return learn(rig.store, hours(hour))


def test_metrics_are_joined_beside_the_reward_and_each_line_is_counted(rig):
    rig.log("decisions", [decision(1), decision(2)])
    metrics = [reward(1, 2, 1, metric="unsubscribed", reward_id="r"), reward(1, 3, 2, metric="unsubscribed")]
    others = [reward(2, 9, 1, metric="typo"), reward(2, 9, 700, metric="unsubscribed")]
    rig.log("rewards", [reward(1, 7, 5, reward_id="r", metric=""), *metrics, *metrics, *others])
    assert rig.join().join.reward_sum == 7

    joined = rig.configure(guardrails=LIMIT | {"it's": {"max_decrease": 0}}).join()
    assert {name: count for name, count in joined.counts.items() if count} == {
        **{"decisions_used": 2, "rewards_used": 1, "rewards_duplicate": 2},
        **{"metrics_used": 2, "metrics_late": 1, "metrics_unnamed": 1},
    }
    row = rig.rows(joined)["1"]
    assert (row["reward"], row["rewards"], dict(row["metrics"])) == (7, 1, {"unsubscribed": 5, "it's": 0})
    assert joined.join.metrics == {"unsubscribed": (5, 25), "it's": (0, 0)}


def test_the_client_sends_a_metric_and_a_guardrail_needs_a_limit(rig):
    with in_thread(rig.store) as http, Client(str(http.base_url), timeout=60) as client:
        client.reward("e", 1, metric="unsubscribed")
    assert [line["metric"] for line in logged(rig, "rewards")] == ["unsubscribed"]
    with pytest.raises(ConfigError, match="max_increase or max_decrease"):
        rig.configure(guardrails={"unsubscribed": {}})


def test_a_model_that_wins_clicks_by_driving_people_away_is_rejected(rig):
    verdict, _ = cycle(rig.configure(guardrails=LIMIT), 0, {"a": 0.01, "b": 0.01, "c": 0.5})
    assert (verdict, rig.state.serving.shares) == ("reject", {None: 1})
    assert messages_in(last_evaluation(rig))["surely_beyond"]["limit"].values == {"share": 0.1}


@pytest.mark.slow
def test_a_harmless_model_passes_and_a_later_breach_is_an_alarm(rig):
    assert cycle(rig.configure(guardrails=LIMIT), 0, {"a": 0.2, "b": 0.2, "c": 0.02})[0] == "promote"
    assert check_condition(rig.store).name == "ok"
    cycle(rig, 1, dict.fromkeys("abc", 0.5), 300)
    assert [(finding.kind, finding.level) for finding in check_condition(rig.store).findings] == [
        ("guardrail", "alarm")
    ]
    cycle(rig, 2, dict.fromkeys("abc", 0.02), 300)
    assert check_condition(rig.store).name == "ok"


def test_rows_that_were_joined_without_the_guardrail_prove_nothing(rig):
    rig.serve(0), rig.join()
    rig.configure(guardrails=LIMIT)
    evaluation = evaluate.run(rig.store, train.run(rig.store, TrainOptions()).id)
    deploy.apply(rig.store, evaluation, "a test")
    assert (evaluation.verdict, rig.state.serving.live) == ("not_enough_evidence", None)
    assert messages_in(evaluation) == {"unmeasured_not_joined": {"metric": "unsubscribed"}}


def alarms(rates, limits, seed):
    counts = np.random.default_rng(seed).binomial(1000, rates).tolist()
    windows = [Totals(1000, count, count) for count in counts]
    return [bool(open_breach(windows[: n + 1], Guardrail(**limits))) for n in range(len(windows))]


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_or_swinging_metric_is_quiet_and_a_rise_is_seen(seed):
    both = {"max_increase": 0.1, "max_decrease": 0.1}
    assert not any(alarms([0.002] * 60, both, seed))
    assert not any(alarms(0.05 * 2 ** (np.sin(np.arange(60) * np.pi / 12) / 2), both, seed)[24:])
    assert alarms([0.002] * 24 + [0.006] * 10, both, seed)[-1]
    assert alarms([0, 0, 0.3, 0], both, seed) == [False, False, True, False]
