"""Probes: made-up contexts, shaped like real ones, whose answers a stored model must reproduce.

No probe is a real row. Its values are drawn separately: text is a digest, and a number a rough mean.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any

from banditflow.features.arrays import Features
from banditflow.features.digests import hash_text
from banditflow.features.flatten import flatten
from banditflow.features.scaling import LARGEST
from banditflow.learners.base import Contexts

PROBES = 8
SAMPLE_ROWS = 100
AVERAGED = 3  # real numbers in a made-up one
MAX_DESCRIBED_ACTIONS, MAX_VALUES = 20, 500  # of a menu with features; of a flattened row
Probe = tuple[Any, tuple[str, ...], Any]  # an observation, a menu, and the actions' features


def make_probes(contexts: Contexts, keep_shape: bool) -> list[Probe]:
    """Return probes like the newest `contexts`.

    With `keep_shape`, they have the keys and nesting of most rows. Without, they are flat, with hashed keys.
    """
    random, recent = Random(0), contexts[-SAMPLE_ROWS:]
    observations = _made_up_rows(recent.observations, keep_shape, random)
    actions = _made_up_rows([random.choice(row) for row in recent.action_features if row], keep_shape, random)
    menus = recent.actions[::-1]
    if all(len(menu) == 1 for menu in menus):  # training may be given the taken actions alone
        menus = [tuple(dict.fromkeys(action for (action,) in menus))] * len(menus)
    probes: list[Probe] = []
    for observation, menu, features in zip(observations, menus, recent.action_features[::-1], strict=False):
        shown = menu[:MAX_DESCRIBED_ACTIONS] if features else menu
        probes.append((observation, shown, random.choices(actions, k=len(shown)) if features else None))
    return probes


def probe_contexts(probes: Sequence[Probe]) -> Contexts:
    """Return the probes as Contexts."""
    return Contexts(*zip(*probes, strict=True))


def _made_up_rows(rows: Sequence[Features], keep_shape: bool, random: Random) -> list[Any]:
    if not keep_shape:
        rows = list(map(_as_digests, rows))
    min_count = len(rows) // 2 + 1 if keep_shape else 2
    return [_made_up_value(rows, min_count, random) for _ in range(PROBES if rows else 0)]


def _as_digests(row: Features) -> dict[str, Any]:
    """Flatten a row and hash its text. Keys also come in lower case, since a digest has no letter case."""
    features = islice(flatten(row, is_code=lambda *_: False), MAX_VALUES)
    return {
        hash_text(key): value if text is None else hash_text(text)
        for (path, text), value in features
        for key in (path, path.casefold())
    }


def _made_up_value(values: Sequence[Any], min_count: int, random: Random) -> Any:
    """Return a value of the commonest type among `values`, with the keys that `min_count` of them have."""
    [(kind, _)] = Counter(map(type, values)).most_common(1)
    values = [value for value in values if type(value) is kind]
    template = random.choice(values)
    if isinstance(template, Mapping | list | tuple):
        by_key = defaultdict(list)
        for value in values:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                by_key[key].append(item)
        keys = template if isinstance(template, Mapping) else range(len(template))
        common = [key for key in keys if len(by_key[key]) >= min_count]
        items = {key: _made_up_value(by_key[key], min_count, random) for key in common}
        return items if isinstance(template, Mapping) else list(items.values())
    if isinstance(template, bool):
        return template
    if isinstance(template, int | float):
        number = _rough_mean(values, random)
        return round(number) if isinstance(template, int) else number
    return _made_up_text(values, random) if isinstance(template, str) else None


def _made_up_text(values: Sequence[str], random: Random) -> str:
    try:
        return f"{_rough_mean(list(map(float, values)), random):g}"  # a learner may read numbers in quotes
    except ValueError:
        repeated = [text for text, count in Counter(values).items() if count > 1]
        return hash_text(random.choice(repeated or [""]))


def _rough_mean(numbers: Sequence[float], random: Random) -> float:
    finite = [number for number in numbers if abs(number) <= LARGEST] or [0]
    return float(f"{fmean(random.choices(finite, k=AVERAGED)):.2g}")
