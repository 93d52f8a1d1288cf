"""Load and check stored models."""

from banditflow.config.serving import Baseline
from banditflow.errors import DataError
from banditflow.learners.policy import BaselinePolicy, ModelPolicy, Policy, UniformPolicy
from banditflow.learners.share_limits import Limits
from banditflow.store.ledger.records import BASELINE
from banditflow.store.outputs import Outputs


def load_model(outputs: Outputs, model_id: str) -> ModelPolicy:
    """Return a stored model. Raise DataError unless its checksums hold and it reproduces its probes."""
    try:
        with outputs.fetched(model_id) as folder:
            return ModelPolicy.load(folder)
    except DataError as error:
        raise DataError(f"{model_id} cannot be loaded: {error}") from None


def load_policy(
    outputs: Outputs, model_id: str | None, rule: Baseline | None = None, max_share: Limits | None = None
) -> Policy:
    """Return what serves under this id: a stored model, the baseline rule, or for None uniform choice."""
    if model_id == BASELINE:
        return BaselinePolicy((rule or Baseline()).explore, max_share)
    return load_model(outputs, model_id).limited_to(max_share) if model_id else UniformPolicy(max_share)
