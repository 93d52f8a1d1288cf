"""Find features that the model uses, and that have changed by more than traffic varies."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from banditflow.features.paths import Keys, leaves
from banditflow.features.spelling import unquoted
from banditflow.learners.base import Contexts
from banditflow.learners.explain import permutation_importance
from banditflow.learners.policy import Policy
from banditflow.messages.message import Message
from banditflow.store.ledger.join_stats import InputChange

MIN_ROWS = 50
MIN_IMPORTANCE = 0.05  # the share of choices that shuffling a feature must change
MAX_REPORTED = 5


def input_changes(before: Contexts, after: Contexts, model: Policy) -> list[InputChange]:
    """Return the worst changes between two samples, in features that the model's choices depend on."""
    if min(len(before), len(after)) < MIN_ROWS:
        return []
    changed = _changes(before, after)
    changed = changed and _without_respellings(changed, before, after, model)
    if not changed:
        return []
    donors = [before.observations[row] for row in np.random.default_rng(0).permutation(len(before))]
    importance = partial(permutation_importance, model, before, model.probabilities(before), donors=donors)
    if importance(list(changed)) < MIN_IMPORTANCE:
        return []
    worst_first = sorted(changed, key=lambda path: not changed[path].severe)
    # Prefer features that matter alone. If none does, as with an embedding's numbers, take them all.
    reported = [
        path for path in worst_first[: 4 * MAX_REPORTED] if importance([path]) >= MIN_IMPORTANCE / 2
    ] or worst_first
    return [changed[path] for path in reported[:MAX_REPORTED]]


def _without_respellings(
    changed: dict[Keys, InputChange], before: Contexts, after: Contexts, model: Policy
) -> dict[Keys, InputChange]:
    """Drop the changes of mere spelling, such as "41" for 41, if the model reads both spellings alike."""
    samples = [before, after]
    normalized = [
        replace(sample, observations=list(map(_normalized, sample.observations))) for sample in samples
    ]
    remaining = _changes(*normalized)
    real = {path: change for path, change in changed.items() if tuple(map(_folded, path)) in remaining}
    answers = zip(map(model.probabilities, samples), map(model.probabilities, normalized), strict=True)
    return real if real == changed or all(np.allclose(raw, plain) for raw, plain in answers) else changed


def _normalized(features: Any) -> Any:
    """Return the features with their keys in lower case, and with numbers in place of numbers in quotes."""
    if isinstance(features, dict):
        return {_folded(key): _normalized(value) for key, value in features.items()}
    return list(map(_normalized, features)) if isinstance(features, list) else unquoted(features)


def _folded(key: str | int) -> str | int:
    return key.casefold() if isinstance(key, str) else key


def _changes(before: Contexts, after: Contexts) -> dict[Keys, InputChange]:
    old, new = _columns(before), _columns(after)
    return {
        path: change
        for path, values in old.items()
        if (change := _change(path, values, len(before), new.get(path, []), len(after)))
    }


def _change(path: Keys, old: list[Any], old_rows: int, new: list[Any], new_rows: int) -> InputChange | None:
    """Compare one feature's values in two samples, which have `old_rows` and `new_rows` rows."""
    counts = Counter(old)
    if len(counts) == 1 and len(old) == old_rows:  # constant within a window, such as the hour or the weekday
        return None

    def change(code: str, *, severe: bool, **values: float) -> InputChange:
        name = ".".join(map(str, path))[:80]
        feature = Message.of("numbered_feature" if isinstance(path[0], int) else "named_feature", name=name)
        return InputChange(message=Message.of(code, feature=feature, **values), severe=severe)

    missing_before, missing_now = 1 - len(old) / old_rows, 1 - len(new) / new_rows
    if missing_now - missing_before > max(0.2, 2 * (1 / old_rows + 1 / new_rows) ** 0.5):
        return change(
            "feature_missing",
            severe=missing_now - missing_before >= 0.5,
            share=missing_now,
            before=missing_before,
        )
    if min(len(old), len(new)) < MIN_ROWS / 2:
        return None
    was_text, is_text = (np.mean([isinstance(value, str) for value in values]) for values in (old, new))
    if abs(was_text - is_text) > 0.8:
        return change("feature_became_text" if is_text > was_text else "feature_became_numbers", severe=True)
    if was_text > 0.5:
        repeated_share = sum(count for count in counts.values() if count > 1) / len(old)
        unseen_share = float(np.mean([value not in counts for value in new]))
        is_new = repeated_share > 0.9 and unseen_share > 0.8 and len(counts) > 1
        return change("feature_new_values", severe=False, share=unseen_share) if is_new else None
    old_sizes, new_sizes = sizes = [
        [abs(value) for value in values if not isinstance(value, str) and value] for values in (old, new)
    ]
    if not new_sizes and len(old_sizes) > len(old) / 2 and len(counts) > 2:
        return change("feature_zero", severe=False)
    if min(map(len, sizes)) < MIN_ROWS / 2:
        return None
    # Both quartiles must move, since a median alone jumps where values lie in two clusters.
    before, after = (np.percentile(np.array(values, float), [25, 50, 75]) for values in sizes)
    if (ratio := max((after / before).min(), (before / after).min())) < 5:
        return None
    return change("feature_scale", severe=ratio >= 50, size=float(after[1]), before=float(before[1]))


def _columns(contexts: Contexts) -> dict[Keys, list[Any]]:
    columns: dict[Keys, list[Any]] = defaultdict(list)
    for observation in contexts.observations:
        for _, path, value in leaves(observation):
            if isinstance(value, str) or (value is not None and abs(value) < 1e300):
                columns[path].append(value)
    return columns
