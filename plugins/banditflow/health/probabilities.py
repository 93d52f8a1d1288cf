"""The health check that logged probabilities are those of the logged model."""

import numpy as np
from numpy.typing import NDArray

from banditflow.learners.base import Examples
from banditflow.learners.policy import ModelPolicy, Policy, UniformPolicy, joint_probabilities
from banditflow.learners.share_limits import groups_of, scaled
from banditflow.messages.message import Message
from banditflow.monitoring.window_stats import Sample
from banditflow.store.batch_limits import BatchLimits, batch_limits_at
from banditflow.store.ledger.records import BASELINE, Serving
from banditflow.store.ledger.state import State
from banditflow.store.rows import Rows
from banditflow.store.store import Store

SAMPLED_ROWS = 200


def _agree(examples: Examples, serving: Serving, sample: Sample, batch: BatchLimits) -> NDArray[np.bool_]:
    """Return whether each logged probability is what the models give under these share limits."""
    contexts, max_share, policies = examples.contexts, batch.max_share, list[tuple[Policy, float]]()
    for model_id, share in serving.shares.items():
        model, prices = sample.load(model_id), batch.prices.get(model_id or "")
        limited = (
            model.limited_to(max_share, prices)
            if isinstance(model, ModelPolicy)
            else UniformPolicy(max_share)
        )
        policies.append((limited, share))
    joint = joint_probabilities(policies, contexts, serving.explore, max_share)
    again = scaled(joint, groups_of(contexts, max_share), max_share, batch.scales).sum(axis=1)
    taken = again[np.arange(len(examples)), examples.chosen]
    return np.asarray(np.isclose(taken, examples.probability, 0.01, 1e-6))


def _reproduced(store: Store, rows: Rows, serving: Serving, sample: Sample) -> NDArray[np.bool_]:
    """Return which rows agree under any limits that may have applied, since logs do not name them."""
    examples, agree = rows.examples(), np.zeros(len(rows), bool)
    trained = [
        model.prices.limits for model in map(sample.load, serving.shares) if isinstance(model, ModelPolicy)
    ]
    for max_share in {str(limits): limits for limits in (store.experiment.max_share, *trained, {})}.values():
        agree |= _agree(examples, serving, sample, BatchLimits(max_share=max_share))
    times = rows.table["time_ms"].to_numpy()
    for time_ms in set(times[~agree].tolist()):
        for batch in batch_limits_at(store.root, time_ms):
            agree |= (times == time_ms) & _agree(examples, serving, sample, batch)
    return agree


def check_probabilities(store: Store, state: State, sample: Sample) -> list[Message]:
    """Ask the logged models again for a sample of the rows, and compare their probabilities."""
    if not state.models:
        return []
    rows = sample.about(SAMPLED_ROWS)
    sources = list(zip(rows.table["model_id"].to_pylist(), rows.table["revision"].to_pylist(), strict=True))
    checked = wrong = 0
    for model_id, revision in set(sources):
        serving = Serving(live=model_id) if revision is None else sample.served.get(revision, Serving())
        shares = serving.shares
        # The rule's share of exploration is not on record, so a mixture with it cannot be worked out again.
        if model_id in serving.models and {*serving.models} <= state.models.keys() and BASELINE not in shares:
            served = rows.where(np.array([source == (model_id, revision) for source in sources]))
            agree = _reproduced(store, served, serving, sample)
            checked, wrong = checked + len(agree), wrong + int(np.count_nonzero(~agree))
    limit = store.experiment.health.max_wrong_probabilities
    if wrong <= limit * checked:
        return []
    figures = {"wrong": wrong, "checked": checked, "share": wrong / checked}
    return [Message.of("wrong_probabilities", limit=limit, **figures)]
