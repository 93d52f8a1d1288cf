"""Tell a refit from a model that needs proof, and find a refit under which the reward fell."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from banditflow.config.gate import Gate
from banditflow.evaluation.backtest import Fall
from banditflow.evaluation.gate import Basis, Override
from banditflow.evaluation.variance import Totals
from banditflow.jobs.evaluate.backtest import SuspectRefit
from banditflow.monitoring.joins import reward_totals
from banditflow.monitoring.parts import KnownParts
from banditflow.steps.eligibility import why_barred, why_outdated
from banditflow.steps.rollback import with_descendants
from banditflow.store.ledger.records import BASELINE, LOGS, Import, Model
from banditflow.store.ledger.state import Segment, State
from banditflow.store.reward_parts import PLAIN
from banditflow.store.rows import RowRange
from banditflow.store.sources import source_of, source_of_import
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, EPOCH

NEWEST_WINDOWS = 3  # that a backtest reads, besides the first
COMPARED_WINDOWS = 4  # before and after a refit went live
CHECKED_REFITS = 4  # the newest, for a fall in reward
TRUSTED_STAGE = 2  # a canary at this stage has passed two judgements, so refits are trusted again


class TrainingSetup(NamedTuple):
    """How a model is made, which is known before it is trained."""

    settings_digest: str
    code_digest: str | None
    overrides: Sequence[Override]

    @classmethod
    def of(cls, model: Model) -> "TrainingSetup":
        """Return the setup of a trained model."""
        return cls(model.settings_digest, model.code_digest, model.overrides)


def basis_of(gate: Gate, state: State, setup: TrainingSetup, rival: str | None) -> Basis:
    """Return whether a model with this setup is a refit of `rival`, or why it needs proof."""
    if not gate.enabled:
        return "gate_off"
    if not rival and not state.went_live:
        return "first_model"
    removal = _removal_basis(state) if rival == state.serving.live else None
    if removal == "rollback" or not rival:
        return "rollback"
    if rival == BASELINE:
        return "baseline"
    if setup.settings_digest != state.models[rival].settings_digest:
        return "other_settings"
    if setup.code_digest != state.models[rival].code_digest:
        return "other_code"
    if setup.overrides:
        return setup.overrides[0]
    return "required" if gate.refits == "prove" else removal or "refit"


def backtest_ranges(windows: Sequence[Segment], imports: Sequence[Import], model: Model) -> list[RowRange]:
    """Return the rows to backtest: the newest import and first window learned, and the newest windows."""
    datasets = {learned.dataset for learned in model.learned}
    imports = [piece for piece in imports if piece.id in datasets]
    start = min((learned.start for learned in model.learned if learned.dataset == LOGS), default=EPOCH)
    windows = [window for window in windows if window.end > start]
    sources = [
        *map(source_of_import, sorted(imports, key=lambda piece: piece.end)[-1:]),
        *map(source_of, [*windows[:-NEWEST_WINDOWS][:1], *windows[-NEWEST_WINDOWS:]]),
    ]
    return [source.row_range() for source in sorted(sources, key=lambda source: source.end)]


def basis_of_model(store: Store, state: State, model: Model, rival_id: str | None) -> Basis:
    """Return a trained model's basis. A refit must also hold more healthy data than its rival."""
    basis = basis_of(store.experiment.gate, state, TrainingSetup.of(model), rival_id)
    if basis != "refit" or not rival_id:
        return basis
    if model.is_adopted:
        return "chosen_data"
    rival = state.models[rival_id]
    is_newer = (model.learned_until, model.as_of) > (rival.learned_until, rival.as_of)
    is_refit = not why_outdated(state, model) and (is_newer or why_outdated(state, rival))
    return "refit" if is_refit else "older_data"


def find_suspect_refit(store: Store, state: State) -> SuspectRefit | None:
    """Return the refit under which the reward fell, if the model that it replaced could serve again."""
    refit = _refit_before_fall(state) if store.experiment.gate.enabled else None
    if not refit or not (replaced := state.models.get(refit.replaced)) or why_barred(state, replaced):
        return None
    refused = (
        approval.evaluation_id for approval in state.approvals.values() if approval.state == "rejected"
    )
    if any(past and refit.model_id in past.withdrawn for past in map(state.evaluations.get, refused)):
        return None  # a person has chosen to keep it
    return refit if all(map(store.outputs.find, (refit.model_id, refit.replaced))) else None


def open_part_ranges(
    known: KnownParts, joined: Sequence[Segment], backtested: Sequence[RowRange]
) -> tuple[list[RowRange], list[RowRange]]:
    """Return the newest window if it lacks parts, and the backtested windows with those parts alone."""
    if not backtested or not joined:
        return [], []
    newest = known.ranges([source_of(joined[-1]).row_range()])
    unknown = {name: weight for name, weight in backtested[-1].weights if name not in dict(newest[0].weights)}
    if not unknown:
        return [], []
    return newest, [rows.with_weights({PLAIN: 0, **unknown}) for rows in backtested]


def _refit_before_fall(state: State) -> SuspectRefit | None:
    """Return the recent refit after which the reward fell most clearly, if it fell after any.

    Several are checked, since rare rewards take some windows to show a fall, and late ones to arrive.
    """
    windows = [
        window.model_copy(update={"join": window.join.in_total()})
        for window in state.usable_with_rows(ALL_TIME)
        if window.join.is_comparable
    ]
    rules = [window.join.reward_rule for window in windows]
    weights = rules[-1].weights if rules and rules[-1] else {}
    windows = [
        window
        for window, rule in zip(windows, rules, strict=True)
        if (rule.weights if rule else {}) == weights
    ]
    suspects, since_refit = [], set[str]()
    for model_id, replaced, first_revision, end_revision in _unproved_refits(state):
        since_refit.add(model_id)
        start = len(windows)
        while start and _main_revision(windows[start - 1]) >= first_revision:
            start -= 1
        if start == len(windows) or _main_revision(windows[start]) >= end_revision:
            continue  # it has not served most of any window
        before = _reward_totals(windows[max(start - COMPARED_WINDOWS, 0) : start], range(first_revision))
        after = _reward_totals(
            windows[start : start + COMPARED_WINDOWS], range(first_revision, state.serving.revision + 1)
        )
        if before and after:
            family = sorted(with_descendants(state, since_refit, spared=replaced))
            served = source_of(windows[start]).row_range().with_weights(weights)
            fall = Fall.between(before, after)
            suspects.append(
                SuspectRefit(
                    model_id=model_id, replaced=replaced, served=served, fall=fall, with_descendants=family
                )
            )
        if len(suspects) == CHECKED_REFITS:
            break
    fallen = (refit for refit in suspects if refit.fall.is_clear)
    return min(fallen, key=lambda refit: refit.fall.error / refit.fall.size, default=None)


def _unproved_refits(state: State) -> Iterator[tuple[str, str, int, int]]:
    """Yield the refits since proof or a person last changed the live model, newest first.

    Each comes with the model that it replaced, its first revision, and the first after it.
    """
    until = state.serving.revision + 1
    for change, before in pairwise(reversed(state.deployments)):
        if change.serving.live != before.serving.live:
            evaluation = state.evaluations.get(change.evaluation_id or "")
            if not evaluation or not evaluation.replaces:
                return
            yield evaluation.model_id, evaluation.replaces, change.serving.revision, until
            until = change.serving.revision


def _main_revision(window: Segment) -> int:
    """Return the revision that made the most decisions, or -1 if the logs name none."""
    revisions = window.join.profile.revisions if window.join.profile else {}
    return max(revisions, key=lambda revision: revisions[revision].rows, default=-1)


def _reward_totals(windows: Sequence[Segment], revisions: range) -> list[Totals]:
    """Return the reward totals of these revisions in each window in which they served."""
    totals = []
    for join in {window.join.id: window.join for window in windows}.values():
        if profile := join.profile:
            served = [stats for revision, stats in profile.revisions.items() if revision in revisions]
            variance = reward_totals(join).variance
            if rows := sum(stats.rows for stats in served):
                mean = sum(stats.reward_sum for stats in served) / rows
                totals.append(Totals.from_moments(rows, mean, variance))
    return totals


def _removal_basis(state: State) -> Basis | None:
    """Return why refits need proof, if a model was removed when or since the live one went live."""
    period = state.live_period
    if any(change and change.cause == "rollback" for change in (*period, state.went_live)):
        return "rollback"
    is_trusted = any(
        change.serving.canary and change.serving.canary.stage >= TRUSTED_STAGE for change in period
    )
    return "withdrawal" if state.went_live and state.went_live.rolled_back and not is_trusted else None
