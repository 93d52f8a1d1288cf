"""Every change to what is served: one compare-and-set in the ledger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from banditflow.backends.runner import Runner
from banditflow.errors import ConfigError
from banditflow.formatting import truncated_list
from banditflow.messages.message import Message, model_name
from banditflow.steps import evaluate
from banditflow.steps import rollback as rollbacks
from banditflow.steps.eligibility import why_barred
from banditflow.steps.options import UNIFORM, DeployOptions, refuse_future_end
from banditflow.steps.release import ReleaseResult, after_rollback
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.records import BASELINE, Cause, Deployment, Evaluation, Exclusion, Serving
from banditflow.store.ledger.state import State
from banditflow.store.models import load_policy
from banditflow.store.store import Store
from banditflow.times import Span


@dataclass(frozen=True)
class DeployResult:
    """What a request to deploy did, and what is served after it."""

    changed: bool
    serving: Serving
    sentence: str
    warning: str = ""
    recorded: bool = False  # an exclusion or its undoing, which changes nothing served
    sticky: ReleaseResult | None = None  # after the rollback of a sticky experiment

    def summary(self) -> dict[str, Any]:
        """Return the result as `--json` and XCom show it."""
        return {
            "changed": self.changed,
            "live_model_id": self.serving.live,
            "canary": self.serving.canary_summary,
            "frozen": self.serving.frozen,
            "revision": self.serving.revision,
            "sentence": f"{self.sentence} {self.warning}".strip(),
        } | (self.sticky.summary() if self.sticky else {})


@dataclass(frozen=True)
class _Change:
    serving: Serving
    rolled_back: tuple[str, ...] = ()
    retired: bool = False


def run(store: Store, options: DeployOptions, owner: str) -> DeployResult:
    """Carry out a request to deploy, roll back, freeze or exclude. `owner` names the request."""
    action, reason, by = options.action, options.reason, options.by
    if action in ("exclude", "include"):
        return exclude(store, options.span, reason, undo=action == "include", by=by)
    if action == "rollback":
        return rollback(
            store,
            options.model_id,
            reason,
            owner,
            rollback_from=options.rollback_from,
            release=options.release,
            by=by,
        )
    if action != "learn":
        outcome = set_frozen(store, action == "freeze", reason, owner, by=by)
        if action == "freeze" and isinstance(options.rollback_from, datetime):
            return replace(outcome, warning=_warning_if_replaced(store.ledger.state(), options.rollback_from))
        return outcome
    if options.skip_reason:
        return DeployResult(False, store.ledger.state().serving, f"Nothing changes. {options.skip_reason}")
    if options.force:
        return force(store, options.model_id, reason, owner, by=by)
    return apply(store, evaluation_for(store, options.evaluation_id, options.model_id, owner), owner, by=by)


def _warning_if_replaced(state: State, moment: datetime) -> str:
    """Write a warning if a freeze holds another model than was live when a person asked for it."""
    was_live = rollbacks.live_at(state, moment)
    if was_live == (state.serving.live or UNIFORM) or was_live in state.rolled_back:
        return ""
    return (
        f"After this freeze was triggered, {model_name(state.serving.live)} went live, and is now frozen. "
        f"To serve what was live before, roll back to {was_live}."
    )


def evaluation_for(store: Store, evaluation_id: str | None, model_id: str | None, owner: str) -> Evaluation:
    """Return the named evaluation, or else evaluate the model, by default the newest."""
    state = store.ledger.state()
    evaluation_id = evaluation_id or next(
        (past.evaluation_id for past in state.deployments if past.owner == owner), None
    )
    if not evaluation_id:
        return evaluate.run(store, model_id, Runner(store, owner), asked_for=bool(model_id))
    searched = state if evaluation_id in state.evaluations else store.ledger.whole_state()
    if evaluation_id in searched.evaluations:
        return searched.evaluations[evaluation_id]
    raise ConfigError(f"{store.experiment.name} has no evaluation {evaluation_id!r}. Evaluate a model first.")


def why_blocked(store: Store, state: State, evaluation: Evaluation) -> str | None:
    """Write why an evaluation's proposal cannot be applied now, or return None if it can."""
    if state.retirement:
        return "The experiment is retired."
    if not evaluation.proposal:
        return evaluation.sentence
    if state.serving.frozen:
        return "The experiment is frozen."
    later = [change for change in state.deployments if change.serving.revision > evaluation.against_revision]
    recoveries = sum(change.cause == "recovery" for change in later)
    if state.serving.revision != evaluation.against_revision + recoveries:
        return f"What is served changed after {evaluation.id} was made. The next run judges afresh."
    for model_id in evaluation.proposal.models:
        if model_id != state.serving.live and (reason := why_barred(state, store.ledger.model(model_id))):
            return reason.render(subject=model_id)
    return None


def apply(store: Store, evaluation: Evaluation, owner: str, *, by: Actor | None = None) -> DeployResult:
    """Serve what an evaluation proposes, unless something stands in the way."""

    def decide(state: State) -> _Change | str:
        proposal = evaluation.proposal or state.serving
        explore = state.serving.explore  # only the monitor changes it
        change = _Change(proposal.model_copy(update={"explore": explore}), evaluation.withdrawn)
        return why_blocked(store, state, evaluation) or change

    return _commit(store, decide, "gate", evaluation, owner, by)


def force(
    store: Store, named: str | None, reason: str, owner: str, *, by: Actor | None = None
) -> DeployResult:
    """Serve a model, by default the newest, whatever the evidence says."""
    ledger = store.ledger
    model_id = (ledger.model(named) if named else evaluate.newest_model(store, ledger.state())).id

    def decide(state: State) -> _Change | str:
        if state.serving.frozen:
            raise ConfigError(
                "The experiment is frozen. Unfreeze it first; only a rollback works while frozen."
            )
        if state.serving.shares == {model_id: 1}:
            return f"{model_id} is live already."
        return _Change(Serving(live=model_id))

    return _commit(store, decide, "force", reason, owner, by)


def rollback(
    store: Store,
    to: str | None,
    reason: str | Message,
    owner: str,
    *,
    rollback_from: str | datetime | None = None,
    release: bool = False,
    by: Actor | None = None,
) -> DeployResult:
    """Go back to an earlier model. What was served since, and all that descends from it, stays out.

    `rollback_from` is the model at fault, or a time at which it was live. So if two people object to one
    model, the experiment goes back only one step.
    """
    if to == BASELINE and not store.experiment.baseline:
        raise ConfigError("There is no rule to roll back to. Add `baseline` to the experiment's file first.")
    if rollback_from == "":  # as from a shell variable that is not set
        raise ConfigError("The model to roll back from is empty. Give its number or id.")

    def decide(state: State) -> _Change | str:
        planned = rollbacks.plan(store.ledger.whole_state(), to, rollback_from)
        if isinstance(planned, str):
            return planned
        return _Change(Serving(live=planned.target, frozen=state.serving.frozen), planned.rolled_back)

    outcome = _commit(store, decide, "rollback", reason, owner, by)
    if sticky := after_rollback(store, release=release):
        outcome = replace(outcome, sentence=f"{outcome.sentence} {sticky.sentence}", sticky=sticky)
    state = store.ledger.whole_state()
    if (live := state.models.get(outcome.serving.live or "")) and state.learned_erased(live):
        warning = "It learned from units that have been erased, so the next run replaces it."
        return replace(outcome, warning=warning)
    return outcome


def set_frozen(
    store: Store, frozen: bool, reason: str | Message, owner: str, *, by: Actor | None = None
) -> DeployResult:
    """Freeze or unfreeze what is served. While it is frozen, only a rollback changes it."""

    def decide(state: State) -> _Change | str:
        if state.serving.frozen == frozen:
            return f"The experiment is {'frozen already' if frozen else 'not frozen'}."
        return _Change(state.serving.model_copy(update={"frozen": frozen, "explore": 0}))

    return _commit(store, decide, "freeze" if frozen else "unfreeze", reason, owner, by)


def retire(store: Store, reason: str, owner: str, *, by: Actor | None = None) -> DeployResult:
    """Freeze what is served, and mark the experiment as retired. Unfreezing undoes both."""

    def decide(state: State) -> _Change | str:
        if state.retirement:
            return "The experiment is retired already."
        return _Change(state.serving.model_copy(update={"frozen": True, "explore": 0}), retired=True)

    return _commit(store, decide, "freeze", reason, owner, by)


def set_exploration(store: Store, share: float, live: str | None, owner: str) -> DeployResult:
    """Spread a share of decisions evenly, unless a person has replaced `live` meanwhile."""

    def decide(state: State) -> _Change | str:
        overruled = state.serving.live != live and not (state.went_live and state.went_live.cause == "gate")
        if state.serving.frozen or overruled or state.serving.explore == share:
            return "What is served is frozen, or has changed."
        return _Change(state.serving.model_copy(update={"explore": share}))

    reason = Message.of("exploring_began" if share else "exploring_ended")
    request = f"{owner}/{store.ledger.state().serving.revision}"
    return _commit(store, decide, "recovery", reason, request, Actor(kind="monitor"))


def exclude(
    store: Store, span: Span, reason: str, *, undo: bool = False, by: Actor | None = None
) -> DeployResult:
    """Keep a range of time out of training and evidence from now on, or let it back in."""
    if not undo:
        refuse_future_end(store.experiment, span.end, store.clock())
    changed_spans: list[Span] = []

    def entry(state: State) -> Exclusion | None:
        allowed = span.without(state.excluded)
        changed_spans[:] = span.without(allowed) if undo else allowed
        exclusion = Exclusion(
            start=span.start, end=span.end, reason=reason, lifted=undo, at=store.clock(), by=by
        )
        return exclusion if changed_spans else None

    state = store.ledger.commit(entry)
    outcome = partial(DeployResult, False, state.serving, recorded=bool(changed_spans))
    if undo and changed_spans:
        return outcome(f"No longer excluded: {_ranges(changed_spans)}.")
    if undo:
        others = f"Excluded: {_ranges(state.excluded)}." if state.excluded else "No range is."
        return outcome(f"Nothing changes. {span} is not excluded. {others}")
    affected = [
        model_id
        for model_id in state.serving.models
        if any(
            span.overlaps(learned) and state.exclusion_in(learned)
            for learned in store.ledger.model(model_id).learned
        )
    ]
    advice = f"{'are' if affected[1:] else 'is'} still served: roll back, or train and deploy."
    return outcome(
        f"{span} is excluded: later models are built without it."
        if changed_spans
        else f"Nothing changes. {span} is excluded already.",
        f"{' and '.join(affected)} learned from that range, and {advice}" if affected else "",
    )


def _ranges(spans: Sequence[Span]) -> str:
    return truncated_list([str(span.span) for span in reversed(spans)])


def _commit(
    store: Store,
    decide: Callable[[State], _Change | str],
    cause: Cause,
    reason: str | Message | Evaluation,
    owner: str,
    by: Actor | None,
) -> DeployResult:
    """Record the change that `decide` returns. If it returns text, that says why nothing changes.

    `owner` is unique to a request, so that its retry after a crash changes nothing twice.
    """
    store.ledger.record_baseline(store.experiment.baseline)
    evaluation = reason if isinstance(reason, Evaluation) else None
    request = owner, cause, evaluation and evaluation.id
    refusal: str | None = None

    def entry(state: State) -> Deployment | None:
        nonlocal refusal
        refusal = None
        if any((past.owner, past.cause, past.evaluation_id) == request for past in state.deployments):
            return None
        change = decide(state)
        if isinstance(change, str):
            refusal = change
            return None
        for model_id, share in change.serving.shares.items():
            if share > state.serving.shares.get(model_id, 0) and model_id != state.serving.live:
                load_policy(store.outputs, model_id)  # fail before a model that does not load gets traffic
        return Deployment(
            serving=change.serving.model_copy(update={"revision": state.serving.revision + 1}),
            cause=cause,
            rulings=evaluation.rulings if evaluation else (),
            message=reason if isinstance(reason, Message) else None,
            reason=evaluation.text if evaluation else reason if isinstance(reason, str) else "",
            owner=owner,
            at=store.clock(),
            evaluation_id=evaluation.id if evaluation else None,
            rolled_back=change.rolled_back,
            retired=change.retired,
            by=by,
        )

    serving = store.ledger.commit(entry).serving
    if refusal:
        return DeployResult(False, serving, f"Nothing changes. {refusal}")
    return DeployResult(True, serving, f"Revision {serving.revision} serves {serving}.")
