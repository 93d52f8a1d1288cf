"""Choose the evidence for an evaluation, and record its verdict. Nothing served changes here."""

from collections.abc import Sequence
from typing import Any

from banditflow.backends.runner import Runner
from banditflow.errors import ConfigError
from banditflow.jobs.evaluate.inputs import TrainingHistory
from banditflow.jobs.evaluate.spec import EvaluateResult, EvaluateSpec
from banditflow.messages.message import Message, model_name
from banditflow.monitoring import guardrails
from banditflow.monitoring.change_detection import last_change
from banditflow.monitoring.parts import KnownParts
from banditflow.steps import refits
from banditflow.steps.eligibility import has_older_data, why_barred, why_outdated
from banditflow.steps.lineage import (
    learned_by,
    learned_reward_range,
    learned_units,
    possible_duplicates,
    row_ranges_of,
    unlearned,
)
from banditflow.steps.outlier_search import find_outliers
from banditflow.steps.train_plan import has_current_settings
from banditflow.store.ledger.records import BASELINE, ELSEWHERE, LOGS, Evaluation, Import, Model, Reference
from banditflow.store.ledger.state import Segment, State
from banditflow.store.outputs import Manifest
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of, source_of_import
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH, Span

MAX_EVIDENCE_WINDOWS = 200
EARLIER_WINDOWS = 6  # before the evidence, to tell how much a gain varies by window
MIN_ROWS_FOR_FIGURES = 20  # on fewer, an interval is too narrow to be shown


def run(
    store: Store,
    model_id: str | None = None,
    runner: Runner | None = None,
    *,
    span: Span = ALL_TIME,
    asked_for: bool = False,
    against_logs: bool = False,
) -> Evaluation:
    """Judge a model, by default the newest, and return the recorded evaluation."""
    runner = runner or Runner(store)
    [spec] = runner.plan_once(
        EvaluateSpec,
        lambda: [plan(store, model_id, span=span, asked_for=asked_for, against_logs=against_logs)],
    )
    manifest = runner.run(spec)
    evaluation = record(store, spec, manifest)
    runner.on_recorded([evaluation])
    for line in (evaluation.sentence, *figures(manifest)):
        runner.log(line)
    return evaluation


def plan(
    store: Store,
    model_id: str | None = None,
    *,
    span: Span = ALL_TIME,
    asked_for: bool = False,
    against_logs: bool = False,
) -> EvaluateSpec:
    """Return the spec of an evaluation. A model that a person `asked_for` may be older than the live one."""
    experiment, state = store.experiment, store.ledger.record_baseline(store.experiment.baseline)
    if not state.usable_with_rows(span):
        state = store.ledger.whole_state()
    candidate = store.ledger.model(model_id) if model_id else newest_model(store, state)
    serving = state.serving
    rivals = [] if against_logs else list(map(store.ledger.model, serving.models))
    live = next((rival for rival in rivals if rival.id == serving.live), None)
    suspect = refits.find_suspect_refit(store, state) if span == ALL_TIME and not against_logs else None
    change = last_change(state, span) if experiment.monitor.recover else None
    span = Span(start=change.start, end=span.end) if change else span
    # Models are compared only in windows in which every metric that matters is known.
    known, joined = KnownParts(experiment, state), state.usable_with_rows(span)
    needed = _needed_parts(store, state, [candidate, *rivals]) | known.in_any(
        window.join.id for window in joined
    )
    windows = [window for window in joined if known.is_evidence(window.join, needed)]
    since_canary = [window for window in windows if serving.canary and window.end > serving.canary.after]
    rewards = [bound for model in (candidate, *rivals) for bound in model.reward_range]
    imports = [piece for piece in state.usable_imports(span) if piece.with_probability and not needed]
    evidence, used_imports = _newest_evidence(
        windows, imports, [candidate, *rivals], experiment.gate.min_rows
    )
    canary_evidence = [row_range for window in since_canary for row_range in _unlearned_rows(window, rivals)]
    canary_first = sorted(rivals, key=lambda rival: rival is live)
    imported = [learned for learned in learned_by([candidate, *rivals]) if learned.dataset in state.imports]
    guardrail_names = () if against_logs else experiment.guardrails
    references = {
        name: level for name in guardrail_names if (level := guardrails.reference(store, state, name))
    }
    until = Span(start=EPOCH, end=span.end)
    canary = store.ledger.model(serving.canary.model_id) if serving.canary else None
    basis = refits.basis_of_model(store, state, candidate, serving.live)
    basis_after_canary = refits.basis_of_model(store, state, candidate, canary.id) if canary else None
    is_refit = not against_logs and "refit" in (basis, basis_after_canary)
    backtested = known.ranges(refits.backtest_ranges(windows, imports, candidate)) if is_refit else []
    newest_open, open_parts = refits.open_part_ranges(known, joined, backtested)
    awaited = sorted({*needed, *joined[-1].join.open_metrics}) if joined and not windows else []
    newest = (windows or joined)[-1].span if joined else Span(start=span.start, end=candidate.learned_until)
    earlier = _earlier_rows(evidence, windows, experiment.split) if experiment.gate.enabled else []
    reward_rows = [*evidence, *canary_evidence, *backtested, *row_ranges_of(store, state, imported)]
    return EvaluateSpec(
        model_id=candidate.id,
        serving=serving,
        gate=experiment.gate,
        memory_mb=experiment.train.model_dump().get("memory_mb"),
        evidence=known.ranges(evidence),
        canary_evidence=known.ranges(canary_evidence),
        newest_window=newest,
        reward_range=(min(rewards), max(rewards)),
        barred=why_barred(state, candidate),
        canary_barred=canary and why_barred(state, canary),
        canary_predates_change=bool(canary and change and canary.learned_until <= change.start),
        exploring_revisions=[
            past.serving.revision
            for past in state.deployments
            if past.serving.explore and past.serving.canary
        ],
        first_model=not state.went_live,
        behind=not asked_for and has_older_data(state, candidate, live),
        had_canary=candidate.id in state.past_canaries,
        baseline=experiment.baseline,
        cap=experiment.rewards.cap,
        against_logs=against_logs,
        imported_rows=sum(piece.rows for piece in used_imports),
        imported_rewarded=sum(piece.rewarded for piece in used_imports),
        history=_training_history(store, state, [candidate, *rivals], evidence, references),
        canary_history=_training_history(store, state, canary_first, canary_evidence, references),
        usual=find_outliers(store, state, reward_rows).usual,
        lacking=None if evidence else _why_no_evidence(state, span, candidate, awaited),
        earlier=known.ranges(earlier),
        canary_earlier=known.ranges(_earlier_rows(canary_evidence, windows, experiment.split)),
        guardrails=experiment.guardrails,
        unmeasured={
            name: cause for name in guardrail_names if (cause := guardrails.unmeasured(state, name, until))
        },
        references=references,
        max_share=experiment.max_share,
        must_replace=bool(live and state.learned_erased(live)),
        basis=basis,
        basis_after_canary=basis_after_canary,
        canary_basis=refits.basis_of_model(store, state, canary, serving.live) if canary else None,
        backtested=backtested,
        suspect=suspect,
        newest_open=newest_open,
        open_parts=open_parts,
    )


def record(store: Store, spec: EvaluateSpec, manifest: Manifest) -> Evaluation:
    """Put a finished evaluation into the ledger, unless it is there, and return it."""
    result = EvaluateResult.model_validate(manifest.result)
    evaluation = Evaluation(
        id=spec.id,
        model_id=spec.model_id,
        verdict=result.verdict,
        rulings=result.rulings,
        against_revision=spec.serving.revision,
        proposal=result.proposal,
        at=store.clock(),
        references=spec.references,
        basis=result.basis,
        replaces=result.replaces,
        withdrawn=result.withdrawn,
    )
    recorded = store.ledger.commit(lambda state: None if evaluation.id in state.evaluations else evaluation)
    return recorded.evaluations[evaluation.id]


def summarise(evaluation: Evaluation) -> dict[str, Any]:
    """Return the evaluation as `--json` and XCom show it."""
    return {
        "evaluation_id": evaluation.id,
        "model_id": evaluation.model_id,
        "verdict": evaluation.verdict,
        "basis": evaluation.basis,
        "sentence": evaluation.sentence,
        "proposal": str(evaluation.proposal) if evaluation.proposal else None,
    }


def figures(manifest: Manifest) -> list[str]:
    """Write each judged model's estimated reward, and its rival's, with 95% intervals."""
    result, lines = EvaluateResult.model_validate(manifest.result), []
    for judgement in filter(None, (result.canary, result.candidate)):
        if judgement.comparison.rows < MIN_ROWS_FOR_FIGURES:
            continue
        models = {judgement.model_id: judgement.estimates, judgement.rival: judgement.rival_estimates}
        for model_id, estimates in models.items():
            reward = estimates["dr"].text(brief=True, digits=4)
            lines.append(f"Reward of {model_name(model_id)} on {judgement.comparison.rows:,} rows: {reward}")
    return lines


def newest_model(store: Store, state: State) -> Model:
    """Return the newest model that is live or has the experiment's settings, preferring a servable one."""
    if not (newest := state.newest_first()):
        raise ConfigError("There is no model yet. Train one first.")
    live = state.serving.live
    models = [model for model in newest if model.id == live or has_current_settings(store, model)]
    if not models:
        raise ConfigError(
            f"The newest model, {newest[0].id}, was trained with other settings than this experiment's file "
            "has, or with other code. Train one with these, or name it to use it all the same."
        )
    return next((model for model in models if not why_barred(state, model)), models[0])


def _needed_parts(store: Store, state: State, models: Sequence[Model]) -> set[str]:
    """Return the parts without which these models cannot be compared. A person's rule may serve any part."""
    names = set(store.experiment.rewards.weights)
    if state.serving.live == BASELINE:
        return names
    return names & {name for model in models for name in model.parts}


def _training_history(
    store: Store,
    state: State,
    models: Sequence[Model],
    evidence: Sequence[RowRange],
    references: dict[str, Reference],
) -> TrainingHistory:
    """Return what these models have learned. The first is judged; outdated rivals' rewards are left out."""
    if not models or not evidence:
        return TrainingHistory()
    current = [models[0], *(rival for rival in models[1:] if not why_outdated(state, rival))]
    learned_rewards = [reward for model in current for reward in learned_reward_range(store, model)]
    outputs = {row_range.output for row_range in evidence}
    joins = [join for join in state.windows(ALL_TIME) if join.id in outputs] if references else []
    ends_learned_whole = [
        [span.end for span in model.learned if (span.dataset, span.split) == (LOGS, 1)] for model in models
    ]
    return TrainingHistory(
        learned_until=[max(ends) for ends in ends_learned_whole if ends],
        taught_range=(min(learned_rewards), max(learned_rewards)),
        twins=possible_duplicates(store, state, evidence, learned_by(models)),
        units=learned_units(store, state, evidence, learned_by(models)),
        levels={
            name: guardrails.level(measured, name, reference)
            for name, reference in references.items()
            if (measured := [join for join in joins if name in join.metrics])
        },
    )


def _why_no_evidence(state: State, span: Span, candidate: Model, awaited: Sequence[str]) -> Message:
    """Return why no row at all could be evidence. No window has all of the `awaited` metrics."""
    if awaited:
        return Message.of("metrics_open", metrics=" and ".join(awaited))
    imports = state.usable_imports(span)
    if not state.usable_with_rows(span):
        if not imports:
            return Message.of("no_data")
        if not any(imported.with_probability for imported in imports):
            return Message.of("no_probabilities")
    splits = {learned.split for learned in candidate.learned if learned.dataset != ELSEWHERE}
    return Message.of("none_held_out" if splits == {1} else "all_learned")


def _newest_evidence(
    windows: Sequence[Segment], imports: Sequence[Import], models: Sequence[Model], min_rows: int
) -> tuple[list[RowRange], list[Import]]:
    """Return the newest unlearned rows, as many as are enough, and the imports that they come from.

    Old rows would hide a drift. Imports count while the windows are not enough, or if they are newer.
    """
    ranges: list[RowRange] = []
    rows = 0.0
    for window in windows[::-1][:MAX_EVIDENCE_WINDOWS]:
        if rows >= min_rows:
            break
        for row_range in _unlearned_rows(window, models):
            ranges.append(row_range)
            share_of_time = (row_range.end - row_range.start) / (window.join.end - window.join.start)
            rows += window.join.rows * share_of_time * (1 - max(row_range.above, 0)) + 1e-6
    used_imports: dict[str, Import] = {}
    for imported in imports:
        if rows < min_rows or imported.end > windows[-1].end:
            unseen = list(unlearned(source_of_import(imported).row_range(), learned_by(models)))
            ranges += unseen
            if unseen:
                used_imports[imported.id] = imported
    return ranges, list(used_imports.values())


def _earlier_rows(evidence: Sequence[RowRange], windows: Sequence[Segment], split: float) -> list[RowRange]:
    """Return earlier rows above `split`. They may be learned, so they tell only how a gain varies."""
    first = min((row_range.start for row_range in evidence if row_range.dataset == LOGS), default=EPOCH)
    earlier = [window for window in windows if window.end <= first][-EARLIER_WINDOWS:]
    return [source_of(window).row_range(above=split) for window in earlier if split < 1]


def _unlearned_rows(window: Segment, models: Sequence[Model]) -> list[RowRange]:
    return list(unlearned(source_of(window).row_range(), learned_by(models)))
