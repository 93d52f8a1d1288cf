"""Refuse a batch that lacks a feature on which a served model depends, which would decide it by chance."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from banditflow.batch.columns import observations_of
from banditflow.errors import DataError
from banditflow.features.columns import FeatureColumns
from banditflow.features.paths import WHOLE_NAME, drop_paths, leaves
from banditflow.formatting import truncated_list
from banditflow.serving.resolved_request import RequestColumns
from banditflow.store.models import load_model
from banditflow.store.store import Store

MAX_MISSING = 0.05  # of a model's importances, which sum to 1. Noise alone gives a feature a little.
MAX_PATHS = 100_000
COMPARED_ROWS = 100  # on which a model is tested for whether the letter case of a name counts


def require_features(
    store: Store, model_id: str, partitions: Iterable[pa.Table], sample: RequestColumns
) -> list[str]:
    """Raise DataError if the model's features are not in these rows. Return a note if minor ones are not."""
    importances, paths = _importances(store, model_id), dict[str, None]()
    missing = list(importances)
    for rows in partitions if missing else ():
        new = dict.fromkeys(_paths_in(observations_of(rows)))
        paths |= new if len(paths) < MAX_PATHS else {}
        folded = {path.casefold() for path in new}
        if not (missing := [name for name in missing if not _overlaps(name.casefold(), folded)]):
            break
    model, share = store.numbered(model_id), sum(importances[name] for name in missing)
    lacking = truncated_list([f"item {name} of an array" if name.isdigit() else name for name in missing])
    if share >= MAX_MISSING:
        raise DataError(
            f"The contexts lack {lacking}, on which the model {model} depends (importance {share:.0%}). "
            f"They have {truncated_list(list(paths)) or 'no features'}. Nothing was decided. "
            "Add or rename the columns. If a feature is unknown for all these rows, give it an empty column."
        )
    respelled = [name for name in importances if name not in missing and not _overlaps(name, paths)]
    if respelled and _is_case_sensitive(store, model_id, respelled, sample):
        raise DataError(
            f"The contexts spell {truncated_list(respelled)} in another letter case, which {model} cannot "
            "read. Nothing was decided. Rename the columns."
        )
    return [f"The contexts lack {lacking}, which {model} hardly uses."] if missing else []


def _importances(store: Store, model_id: str) -> dict[str, float]:
    """Return what training measured of the observations' features. The items of an array count as one."""
    explanation = store.outputs.get(model_id).result.get("explanation") or {"importances": {}}
    importances: dict[str, float] = {}
    for name, share in drop_paths(explanation["importances"], store.experiment.features.drop).items():
        if share and not name.startswith("action."):
            path = re.sub(r"\.\d+(\..*)?$", "", name)
            importances[path] = importances.get(path, 0) + share
    return importances


def _paths_in(observations: FeatureColumns | list[Any]) -> Iterator[str]:
    if isinstance(observations, FeatureColumns):
        yield from observations.columns
        return
    for observation in observations:
        if isinstance(observation, dict):
            yield from (path for path, _, _ in leaves(observation, keeps=lambda _path, _array: True))
    if longest := max((len(row) for row in observations if isinstance(row, list)), default=0):
        yield from (WHOLE_NAME, *map(str, range(longest)))


def _overlaps(name: str, paths: Iterable[str]) -> bool:
    """Whether a path is this one, lies under it, or lies above it, as an array or a null does."""
    return any(f"{name}.".startswith(f"{path}.") or path.startswith(f"{name}.") for path in paths)


def _is_case_sensitive(store: Store, model_id: str, names: list[str], requests: RequestColumns) -> bool:
    """Whether the model's probabilities change under the names that it learned, as a user's learner's may."""
    if not (rows := [row for row, request in enumerate(requests.resolved) if request.menu][:COMPARED_ROWS]):
        return False
    sample = requests.take(rows).contexts()
    spellings = {key.casefold(): key for name in names for key in (name, *name.split("."))}

    def renamed(features: Any) -> Any:
        if not isinstance(features, dict):
            return features
        return {spellings.get(key.casefold(), key): renamed(value) for key, value in features.items()}

    policy, as_learned = load_model(store.outputs, model_id), list(map(renamed, sample.observations))
    expected = policy.probabilities(replace(sample, observations=as_learned))
    try:
        return not np.allclose(policy.probabilities(sample), expected)
    except KeyError:
        return True
