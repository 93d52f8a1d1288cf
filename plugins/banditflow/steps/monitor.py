"""Judge the experiment, tell someone what has changed, and help it recover."""

from collections.abc import Sequence

from banditflow.backends.local import LocalRunner
from banditflow.backends.runner import Runner
from banditflow.config.experiment import windows_of
from banditflow.monitoring import webhook
from banditflow.monitoring.alerts import Receivers, announce
from banditflow.monitoring.change_detection import exploring_share
from banditflow.monitoring.status import Condition, check_condition
from banditflow.steps import deploy
from banditflow.steps.rollback import NotLiveError
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.records import BASELINE, Finding
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import EPOCH, to_ms

OF_THE_MODEL = ("reward_drop", "feature_change", "guardrail")  # alarms that on_alarm answers


def run(
    store: Store,
    runner: Runner | None = None,
    receivers: Receivers | None = None,
    *,
    may_deploy: bool = True,
    look_around: bool = True,
) -> Condition:
    runner, settings = runner or LocalRunner(store), store.experiment.monitor
    condition, receivers = check_condition(store, look_around=look_around), dict(receivers or {})
    for line in condition.lines():
        runner.log(line, warning=bool(condition.findings))
    if connection := settings.webhook:
        receivers["webhook"] = lambda message: webhook.post(store.session.webhook(connection), message)
    if waiting := announce(store, condition.findings, receivers, readable=bool(condition.state)):
        runner.log(f"Alerts that wait for their receiver: {waiting}.", warning=True)
    if may_deploy and condition.state:
        for outcome in (_answer(store, condition.state, condition.findings), _explore(store, runner.owner)):
            if outcome and outcome.changed:
                runner.log(outcome.sentence)
    return condition


def _answer(store: Store, state: State, findings: Sequence[Finding]) -> deploy.DeployResult | None:
    """Once for each spell of trouble, so that a person's or the gate's later word stands."""
    action = store.experiment.monitor.on_alarm
    alarms = [each for each in findings if each.level == "alarm" and each.kind in OF_THE_MODEL]
    rolled_back = next((each for each in reversed(state.deployments) if each.cause == "rollback"), None)
    if rolled_back and rolled_back.serving.live == state.serving.live:  # going back may well earn less
        alarms = [each for each in alarms if each.kind != "reward_drop"]
    if action == "alert" or not alarms:
        return None
    answered = [change.by.joined_until or EPOCH for change in state.deployments if change.by]
    if max(answered, default=EPOCH) > max(alarm.since for alarm in alarms):
        return None
    joined_until = state.timeline[-1].end
    reason, owner = f"An alarm: {alarms[0].kind}.", f"alarm/{to_ms(joined_until)}"
    by = Actor(kind="monitor", joined_until=joined_until)
    if action == "freeze":
        return deploy.set_frozen(store, True, reason, owner, by=by)
    try:
        return deploy.rollback(store, BASELINE, reason, owner, seen=state.serving.live, by=by)
    except NotLiveError:  # someone replaced the model first, and their word stands
        return None


def _explore(store: Store, owner: str) -> deploy.DeployResult | None:
    state, experiment = store.ledger.state(), store.experiment
    allowed = (
        experiment.monitor.recover and not experiment.deploy.approval and state.serving.live in state.models
    )
    due = store.clock() - 0.75 * windows_of(experiment).usual
    share = exploring_share(state, due) if allowed else 0
    return (
        deploy.set_exploration(store, share, state.serving.live, owner)
        if share != state.serving.explore
        else None
    )
