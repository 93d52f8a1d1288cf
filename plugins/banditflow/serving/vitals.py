"""The experiment's condition as metrics, so that Prometheus can alert when Airflow itself is down."""

import math
from itertools import takewhile

from banditflow.serving.metrics import Metrics
from banditflow.steps.condition import NUMBERS, judge
from banditflow.store.store import Store


def measure(store: Store, metrics: Metrics) -> None:
    condition = judge(store, look_around=False)
    metrics.condition.set(NUMBERS[condition.name])
    if state := condition.state:
        reign = list(
            takewhile(lambda each: each.serving.live == state.serving.live, reversed(state.deployments))
        )
        last = next((segment.join for segment in reversed(state.timeline) if segment.join.rows), None)
        live = state.serving.live in state.models
        metrics.model_age.set((store.clock() - reign[-1].at).total_seconds() if live else math.nan)
        metrics.window_reward.set(last.reward_sum / last.rows if last else math.nan)
