"""The monitor step: check the condition, send alerts, act on alarms, and update the lift."""

from collections.abc import Sequence
from datetime import datetime

from banditflow.backends.runner import Runner
from banditflow.config.experiment import windows_of
from banditflow.messages.message import Message
from banditflow.monitoring.alerts import Receivers, announce
from banditflow.monitoring.change_detection import exploring_share
from banditflow.monitoring.condition import Condition, check_condition
from banditflow.monitoring.lift.measure import update_lift
from banditflow.monitoring.webhook import post_to_webhook
from banditflow.steps import deploy
from banditflow.steps.rollback import NotLiveError
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.records import BASELINE, Finding
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import EPOCH, to_ms

ACTIONABLE_KINDS = ("reward_drop", "feature_change", "guardrail")  # the alarms that on_alarm acts on


def run(
    store: Store,
    runner: Runner | None = None,
    receivers: Receivers | None = None,
    *,
    may_deploy: bool = True,
    live_checks: bool = True,
) -> Condition:
    """Check the condition, send alerts, and if `may_deploy`, act on alarms and explore after a fall."""
    runner, settings = runner or Runner(store), store.experiment.monitor
    condition, receivers = check_condition(store, live_checks=live_checks), dict(receivers or {})
    for line in condition.lines():
        runner.log(line, warning=bool(condition.findings))
    if connection := settings.webhook:
        receivers["webhook"] = lambda message: post_to_webhook(store.session.webhook(connection), message)
    if waiting := announce(store, condition.findings, receivers, readable=bool(condition.state)):
        runner.log(f"Alerts that wait for their receiver: {waiting}.", warning=True)
    if may_deploy and condition.state:
        on_alarm = _act_on_alarm(store, condition.state, condition.findings)
        for outcome in (on_alarm, _explore(store, runner.owner)):
            if outcome and outcome.changed:
                runner.log(outcome.sentence)
    if live_checks and condition.state:  # a simulation has no page to keep quick
        update_lift(store)
    return condition


def _act_on_alarm(store: Store, state: State, findings: Sequence[Finding]) -> deploy.DeployResult | None:
    """Freeze or roll back on an alarm. It does so once, so that a later change by a person stands."""
    action = store.experiment.monitor.on_alarm
    alarms = [
        finding for finding in findings if finding.level == "alarm" and finding.kind in ACTIONABLE_KINDS
    ]
    rollback = next((change for change in reversed(state.deployments) if change.cause == "rollback"), None)
    if rollback and rollback.serving.live == state.serving.live:  # a fall after a rollback is expected
        alarms = [alarm for alarm in alarms if alarm.kind != "reward_drop"]
    if action == "alert" or not alarms or _has_acted(state, max(alarm.since for alarm in alarms)):
        return None
    joined_until = state.timeline[-1].end
    reason, owner = Message.of("alarm_answered", kind=alarms[0].kind), _alarm_owner(joined_until)
    by = Actor(kind="monitor", joined_until=joined_until)
    if action == "freeze":
        return deploy.set_frozen(store, frozen=True, reason=reason, owner=owner, by=by)
    try:
        return deploy.rollback(store, BASELINE, reason, owner, rollback_from=state.serving.live, by=by)
    except NotLiveError:  # someone replaced the model first, so leave their choice
        return None


def _alarm_owner(joined_until: datetime) -> str:
    return f"alarm/{to_ms(joined_until)}"


def _has_acted(state: State, since: datetime) -> bool:
    """Return whether the monitor has acted on data after `since`. Old deployments have only their `owner`."""
    requests = {_alarm_owner(segment.end) for segment in state.timeline if segment.end > since}
    return any(
        (change.by.joined_until or EPOCH) > since if change.by else change.owner in requests
        for change in state.deployments
    )


def _explore(store: Store, owner: str) -> deploy.DeployResult | None:
    """Begin or end the extra exploration that follows a fall in reward."""
    state, experiment = store.ledger.state(), store.experiment
    allowed = (
        experiment.monitor.recover and not experiment.deploy.approval and state.serving.live in state.models
    )
    due = store.clock() - 0.75 * windows_of(experiment).median_length
    share = exploring_share(state, due) if allowed else 0
    if share == state.serving.explore:
        return None
    return deploy.set_exploration(store, share, state.serving.live, owner)
