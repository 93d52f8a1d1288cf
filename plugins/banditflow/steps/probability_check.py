"""The health check that logged probabilities are those of the logged model."""

import numpy as np
from numpy.typing import NDArray

from banditflow.learners.interface import Examples
from banditflow.learners.limits import Limits
from banditflow.learners.policy import Policy, Uniform, explored
from banditflow.steps.watching.sample import Sample
from banditflow.store.ledger.records import BASELINE, Serving
from banditflow.store.ledger.state import State
from banditflow.store.store import Store

SAMPLED_ROWS = 200


def _reproduced(examples: Examples, serving: Serving, sample: Sample, max_share: Limits) -> NDArray[np.bool_]:
    """Under today's limits, a model's own, or none: the logs do not say which a server had."""
    models, contexts = {each: sample.load(each) for each in serving.shares}, examples.contexts
    own = [each.prices.limits for each in models.values() if isinstance(each, Policy)]
    agree = np.zeros(len(examples), bool)
    for limits in {str(each): each for each in (max_share, *own, {})}.values():
        parts = [
            serving.shares[name]
            * (each.limited_to(limits) if isinstance(each, Policy) else Uniform(limits)).probabilities(
                contexts
            )
            for name, each in models.items()
        ]
        again = explored(np.sum(parts, axis=0), contexts, serving.explore, limits)
        agree |= np.isclose(
            again[np.arange(len(examples)), examples.chosen], examples.probability, 0.01, 1e-6
        )
    return agree


def check_probabilities(store: Store, state: State, sample: Sample) -> str | None:
    """Ask the logged models again, for a sample of the rows that name one of ours."""
    if not state.models:
        return None
    rows = sample.about(SAMPLED_ROWS)
    sources = list(zip(rows.table["model_id"].to_pylist(), rows.table["revision"].to_pylist(), strict=True))
    checked = wrong = 0
    for model_id, revision in set(sources):
        serving = Serving(live=model_id) if revision is None else sample.served.get(revision, Serving())
        shares = serving.shares
        # The rule's share of exploration is not on record, so a mixture with it cannot be worked out again.
        if model_id in serving.models and {*serving.models} <= state.models.keys() and BASELINE not in shares:
            examples = rows.where(np.array([source == (model_id, revision) for source in sources])).examples()
            agree = _reproduced(examples, serving, sample, store.experiment.max_share)
            checked, wrong = checked + len(agree), wrong + int(np.count_nonzero(~agree))
    limit = store.experiment.health.max_wrong_probabilities
    if wrong <= limit * checked:
        return None
    return (
        "The logged model does not reproduce the logged probability of "
        f"{wrong} of {checked} sampled decisions "
        f"({wrong / checked:.1%}), above health.max_wrong_probabilities ({limit:.1%}). "
        "Was the observation or the action changed after the decision?"
    )
