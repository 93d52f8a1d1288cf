"""Why a model chooses as it does, and whether other settings would do better. Nothing is stored."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, NoRowsError
from banditflow.evaluation.messages import SPLIT_BY_UNIT
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.evidence import ACTION_BYTES
from banditflow.jobs.evaluate.judgement import Evidence, JudgementRules, judge
from banditflow.jobs.train.spec import TrainSpec
from banditflow.learners import explain as explaining
from banditflow.learners.base import Contexts
from banditflow.learners.policy import ModelPolicy, Policy
from banditflow.steps.evaluate import newest_model
from banditflow.steps.lineage import learned_units, unlearned
from banditflow.steps.options import TrainOptions
from banditflow.steps.outliers import survey
from banditflow.steps.train_plan import choose_data
from banditflow.store.ledger.records import LOGS, Model
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows, sample_rows
from banditflow.store.rows import RowRange
from banditflow.store.sources import Source
from banditflow.store.store import Store

EXPLAINED_ROWS, EXPLAINED_CELLS, COMPARED_ROWS = 2000, 500_000, 200_000


def explain(store: Store, model_id: str | None, one: Contexts | None = None) -> dict[str, Any]:
    model = _live_or_newest(store) if model_id is None else store.ledger.model(model_id)
    policy = _loaded(store, model)
    contexts = (
        sample_rows(store, [each.part() for each in _sources(store)], EXPLAINED_ROWS).examples().contexts
    )
    if not len(contexts):
        raise NoRowsError("There are no rows to explain it by. Join or import some first.")
    found = {"model_id": model.id, "rows": len(contexts)}
    found |= explaining.explain(policy, contexts, EXPLAINED_CELLS).model_dump()
    if one:
        found["unknown"] = explaining.unknown_in(one.observations[0], contexts.observations)
        [chances], rewards = policy.probabilities(one).tolist(), policy.rewards(one)
        expected = [None] * len(chances) if rewards is None else rewards[0].tolist()
        columns = zip(
            one.actions[0],
            chances,
            expected,
            explaining.reasons(policy, one, contexts.observations),
            strict=True,
        )
        keys = "action", "probability", "expected_reward", "reasons"
        found["actions"] = [
            dict(zip(keys, each, strict=True)) for each in sorted(columns, key=lambda each: -each[1])
        ]
    return found


def compare(store: Store, other: Experiment | str, name: str) -> dict[str, Any]:
    """Other settings against the experiment's, both trained afresh; or a model against the live one."""
    sources, split = _sources(store), store.experiment.split
    pair: list[Policy]
    if isinstance(other, Experiment):
        taught, held = [each.part(split) for each in sources], [each.part(above=split) for each in sources]
        seen = [part.as_learned() for part in taught]
        pair, rival = (
            [_trained(store, each, taught) for each in (other, store.experiment)],
            "the present settings",
        )
    else:
        models = store.ledger.model(other), _live_or_newest(store)
        seen = [span for model in models for span in (*model.learned, *model.chosen_on)]
        held = [part for each in sources for part in unlearned(each.part(), seen)]
        pair, rival = [_loaded(store, each) for each in models], models[1].id
    memory_mb = store.experiment.train.memory_mb
    units = learned_units(store, store.ledger.state(), held, seen)
    read = partial(read_rows, store, without_units=units, memory_mb=memory_mb, action_bytes=ACTION_BYTES)
    if not held or not (rows := read(held, COMPARED_ROWS).having("action_prob")):
        remedy = SPLIT_BY_UNIT if units else "Join more, or lower split."
        raise NoRowsError(f"No row with a probability is held out of training. {remedy}")
    if rows.are_slates.any():
        raise ConfigError(
            "Slates can only be compared on live traffic. Change the settings, and let a canary tell."
        )
    usual = survey(store, store.ledger.state(), held).usual
    tamed = winsorize(rows.numbers("reward"), usual, cap=store.experiment.rewards.cap)
    windows = [each.span for each in sources if each.dataset == LOGS]
    rules = JudgementRules(tamed, 0, STANDARD_ERRORS, {}, memory_mb * 2**18)
    found = judge(Evidence(rows, None, windows), (name, pair[0]), (rival, pair[1]), rules).comparison
    verdict = "is better" if found.low > 0 else "is worse" if found.high < 0 else "cannot be told apart"
    return {
        "gain": {"value": found.difference, "low": found.low, "high": found.high},
        "rows": found.rows,
        "sentence": f"{name} {verdict}: it earns {found.difference:+z.1%} against {rival} (between "
        f"{found.low:+z.1%} and {found.high:+z.1%}) on {found.rows:,} decisions that neither learned.",
    }


def _sources(store: Store) -> list[Source]:
    if not (
        sources := [
            each for each in choose_data(store, TrainOptions(), store.experiment.train)[1] if each.rows
        ]
    ):
        raise NoRowsError("There is no healthy joined data. Join or import some first.")
    return sources


def _live_or_newest(store: Store) -> Model:
    state = store.ledger.state()
    return state.models.get(state.serving.live or "") or newest_model(store, state)


def _loaded(store: Store, model: Model) -> ModelPolicy:
    return load_model(store.outputs, model.id).limited_to(store.experiment.max_share)


def _trained(store: Store, like: Experiment, parts: list[RowRange]) -> ModelPolicy:
    spec = TrainSpec(
        learner=like.learner,
        training=like.train,
        parent=None,
        parts=parts,
        learned=(),
        as_of=0,
        cap=like.rewards.cap,
        usual=survey(store, store.ledger.state(), parts, like.rewards).usual,
        features=like.features.given,
        max_share=like.max_share,
    )
    with TemporaryDirectory(prefix="banditflow-") as folder:
        spec.run(store, Path(folder))
        return ModelPolicy.load(Path(folder)).limited_to(like.max_share)
