"""Explain a model's choices, and estimate whether other settings would do better. Nothing is stored."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, NoRowsError
from banditflow.evaluation.gate import Comparison
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.comparer import ACTION_BYTES
from banditflow.jobs.evaluate.judgement import Evidence, JudgementRules, judge
from banditflow.jobs.train.spec import TrainSpec
from banditflow.learners import explain as importance
from banditflow.learners.base import Contexts
from banditflow.learners.policy import ModelPolicy, Policy
from banditflow.messages.verdicts import SPLIT_BY_UNIT
from banditflow.monitoring.parts import with_all_parts
from banditflow.steps.evaluate import newest_model
from banditflow.steps.lineage import learned_by, learned_units, possible_duplicates, unlearned
from banditflow.steps.options import TrainOptions
from banditflow.steps.outlier_search import find_outliers
from banditflow.steps.train_plan import choose_data
from banditflow.store.ledger.records import LOGS, Model
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows, sample_newest
from banditflow.store.rows import RowRange
from banditflow.store.sources import Source
from banditflow.store.store import Store

EXPLAINED_ROWS, EXPLAINED_CELLS, COMPARED_ROWS = 2000, 500_000, 200_000


def explain(
    store: Store, model_id: str | None, request_for: Callable[[Policy], Contexts] | None = None
) -> dict[str, Any]:
    """Return the features' importances and who gets which action; with a request, also its answer.

    The request depends on the model, which makes the shortlist of a large catalogue.
    """
    model = _live_or_newest(store) if model_id is None else store.ledger.model(model_id)
    policy, ranges = _load(store, model.id), [source.row_range() for source in _sources(store)]
    sample = sample_newest(store, ranges, EXPLAINED_ROWS, store.experiment.train.memory_mb)
    if not len(contexts := sample.examples().contexts):
        raise NoRowsError("There are no rows to explain it by. Join or import some first.")
    result = {"model_id": model.id, "rows": len(contexts)}
    result |= importance.explain(policy, contexts, EXPLAINED_CELLS).model_dump()
    if request_for:
        request = request_for(policy)
        [probabilities], rewards = policy.probabilities(request).tolist(), policy.rewards(request)
        expected = [None] * len(probabilities) if rewards is None else rewards[0].tolist()
        [menu], reasons = request.actions, importance.reasons(policy, request, contexts.observations)
        actions = [
            {"action": name, "probability": chance, "expected_reward": reward, "reasons": why}
            for name, chance, reward, why in zip(menu, probabilities, expected, reasons, strict=True)
        ]
        result["unknown"] = importance.unknown_in(request.observations[0], contexts.observations)
        result["actions"] = sorted(actions, key=lambda action: -action["probability"])
    return result


def compare(store: Store, others: Mapping[str, Experiment] | Mapping[str, str]) -> list[dict[str, Any]]:
    """Rank settings against the experiment's, all trained afresh; or models against the live one.

    `others` has the settings or the models' ids by name. All are judged on the same rows.
    """
    sources, experiment, state = _sources(store), store.experiment, store.ledger.state()
    load: Callable[[Any], ModelPolicy]
    rival_source: Experiment | str
    if all(isinstance(other, Experiment) for other in others.values()):
        training = [source.row_range(experiment.split) for source in sources]
        test_ranges = [source.row_range(above=experiment.split) for source in with_all_parts(sources)]
        learned = [row_range.as_learned() for row_range in training]
        load = partial(_train, store, ranges=training)
        rival_name, rival_source = "the present settings", experiment
    else:
        live = _live_or_newest(store)
        models = [live, *(store.ledger.model(str(other)) for other in others.values())]
        learned = learned_by(models)
        test_ranges = [
            row_range
            for source in with_all_parts(sources)
            for row_range in unlearned(source.row_range(), learned)
        ]
        rival_name, rival_source, load = live.id, live.id, partial(_load, store)
    memory_mb, units = experiment.train.memory_mb, learned_units(store, state, test_ranges, learned)
    duplicates = possible_duplicates(store, state, test_ranges, learned)
    read = partial(read_rows, store, without_units=units, memory_mb=memory_mb, action_bytes=ACTION_BYTES)
    if not test_ranges or not (rows := read(test_ranges, COMPARED_ROWS, duplicates).having("action_prob")):
        advice = SPLIT_BY_UNIT if units else "Join more, or lower split."
        raise NoRowsError(f"No test row has a probability. {advice}")
    if rows.need_canary.any():
        raise ConfigError(
            "Slates and shortlists can only be compared on live traffic. "
            "Change the settings, and let a canary tell."
        )
    clip = winsorize(
        rows.numbers("reward"), find_outliers(store, state, test_ranges).usual, cap=experiment.rewards.cap
    )
    evidence = Evidence(rows, None, [source.span for source in sources if source.dataset == LOGS])
    rules = JudgementRules(clip, 0, STANDARD_ERRORS, {}, memory_mb)
    rival = rival_name, load(rival_source)
    ranking = [
        _ranking_entry(name, rival_name, judge(evidence, (name, load(other)), rival, rules).comparison)
        for name, other in others.items()
    ]
    return sorted(ranking, key=lambda entry: -entry["gain"]["value"])


def _ranking_entry(name: str, rival_name: str, gain: Comparison) -> dict[str, Any]:
    verdict = "is better" if gain.low > 0 else "is worse" if gain.high < 0 else "cannot be told apart"
    return {
        "name": name,
        "gain": {"value": gain.difference, "low": gain.low, "high": gain.high},
        "rows": gain.rows,
        "sentence": f"{name} {verdict}: it earns {gain.difference:+z.1%} against {rival_name} (between "
        f"{gain.low:+z.1%} and {gain.high:+z.1%}) on {gain.rows:,} decisions that neither learned.",
    }


def _sources(store: Store) -> list[Source]:
    _, sources, _ = choose_data(store, TrainOptions(), store.experiment.train)
    if not (sources := [source for source in sources if source.rows]):
        raise NoRowsError("There is no healthy joined data. Join or import some first.")
    return sources


def _live_or_newest(store: Store) -> Model:
    state = store.ledger.state()
    return state.models.get(state.serving.live or "") or newest_model(store, state)


def _load(store: Store, model_id: str) -> ModelPolicy:
    return load_model(store.outputs, model_id).limited_to(store.experiment.max_share)


def _train(store: Store, settings: Experiment, ranges: list[RowRange]) -> ModelPolicy:
    spec = TrainSpec(
        learner=settings.learner,
        training=settings.train,
        parent=None,
        parts=ranges,
        learned=(),
        as_of=0,
        cap=settings.rewards.cap,
        usual=find_outliers(store, store.ledger.state(), ranges, settings.rewards).usual,
        features=settings.features.given,
        max_share=settings.max_share,
    )
    with TemporaryDirectory(prefix="banditflow-") as folder:
        spec.run(store, Path(folder))
        return ModelPolicy.load(Path(folder)).limited_to(settings.max_share)
