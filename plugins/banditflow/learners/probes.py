"""Made-up contexts, shaped like real ones, whose answers a stored model must reproduce.

Each value is drawn on its own: text is a digest, and a number is the rough mean of several.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from random import Random
from statistics import fmean
from typing import Any

from banditflow.features.arrays import Features
from banditflow.features.dense import LARGEST, flatten, hash_text
from banditflow.learners.base import Contexts

PROBES = 8
SAMPLE_ROWS = 100
AVERAGED = 3
MOST_DESCRIBED, MOST_VALUES = 20, 500  # actions of a menu; values of a row, where the shape is free
Probe = tuple[Any, tuple[str, ...], Any]


def make_probes(contexts: Contexts, keep_shape: bool) -> list[Probe]:
    """With `keep_shape`, they have the keys that most rows have. Without, they suit the encoder alone."""
    random, recent = Random(0), contexts[-SAMPLE_ROWS:]
    observations = _like(recent.observations, keep_shape, random)
    described = _like([random.choice(row) for row in recent.action_features if row], keep_shape, random)
    menus = recent.actions[::-1]
    if all(len(menu) == 1 for menu in menus):  # training may be given the taken actions alone
        menus = [tuple(dict.fromkeys(action for (action,) in menus))] * len(menus)
    return [
        (observation, menu[:MOST_DESCRIBED], random.choices(described, k=len(menu[:MOST_DESCRIBED])))
        if real
        else (observation, menu, None)
        for observation, menu, real in zip(observations, menus, recent.action_features[::-1], strict=False)
    ]


def _like(rows: Sequence[Features], keep_shape: bool, random: Random) -> list[Any]:
    if not keep_shape:
        rows = [
            {
                hash_text(name): value if text is None else hash_text(text)
                for (name, text), value in islice(flatten(row), MOST_VALUES)
            }
            for row in rows
        ]
    usual = len(rows) // 2 + 1 if keep_shape else 2
    return [_made_up(rows, usual, random) for _ in range(PROBES if rows else 0)]


def _made_up(values: Sequence[Any], usual: int, random: Random) -> Any:
    """Of the commonest type among `values`. A key or position must be in `usual` of them."""
    [(kind, _)] = Counter(map(type, values)).most_common(1)
    values = [value for value in values if type(value) is kind]
    model = random.choice(values)
    if isinstance(model, Mapping | list | tuple):
        inner = defaultdict(list)
        for value in values:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                inner[key].append(item)
        keys = model if isinstance(model, Mapping) else range(len(model))
        made = {key: _made_up(inner[key], usual, random) for key in keys if len(inner[key]) >= usual}
        return made if isinstance(model, Mapping) else list(made.values())
    if isinstance(model, bool):
        return model
    if isinstance(model, int | float):
        number = _rough_mean(values, random)
        return round(number) if isinstance(model, int) else number
    return _text(values, random) if isinstance(model, str) else None


def _text(values: Sequence[str], random: Random) -> str:
    try:
        return f"{_rough_mean(list(map(float, values)), random):g}"  # a learner may read numbers in quotes
    except ValueError:
        repeated = [text for text, count in Counter(values).items() if count > 1]
        return hash_text(random.choice(repeated or [""]))


def _rough_mean(numbers: Sequence[float], random: Random) -> float:
    finite = [number for number in numbers if abs(number) <= LARGEST] or [0]
    return float(f"{fmean(random.choices(finite, k=AVERAGED)):.2g}")
