"""Why any learner chooses as it does, found by giving it other rows' values. See docs/campaign.md."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np
from pydantic import BaseModel

from banditflow.features.arrays import Features, Floats
from banditflow.learners.base import Contexts
from banditflow.learners.policy import Policy

MAX_FEATURES, MAX_POSITIONS = 50, 64  # a longer array is one feature
COMMON, LEAST_ROWS = 0.05, 20  # a rarer key or value may be somebody's own, so it is never named
REASONS, DRAWS, SHOWN_ACTIONS = 3, 100, 4
_Path = tuple[str | int, ...]


class Audience(BaseModel):
    who: str
    share: float  # of the decisions
    actions: dict[str, float]  # the likeliest


class Explanation(BaseModel):
    importances: dict[
        str, float
    ]  # the largest first. They sum to 1, unless no choice depends on any feature.
    audiences: list[Audience]


def explain(model: Policy, contexts: Contexts, cells: int) -> Explanation:
    """About `cells` actions are scored for the ranking."""
    paths = _common_paths(contexts.observations)
    own = _common_paths([each[0] for each in contexts.action_features[:200] if each])
    rows = int(np.clip(cells // ((len(paths) + 10 * len(own) + 1) * contexts.eligible.shape[1]), 30, 1000))
    some, random = contexts[:: len(contexts) // rows or 1], Random(0)
    usual, moved = model.probabilities(some), {}
    for path in paths:
        donors = random.choices(contexts.observations, k=len(some))
        changed = [_with(row, path, donor) for row, donor in zip(some.observations, donors, strict=True)]
        moved[_name(path)] = np.abs(model.probabilities(replace(some, observations=changed)) - usual).sum()
    menus = [each and list(each) for each in some.action_features] if own else []
    for path in own:
        described = [menu and [_with(each, path, random.choice(menu)) for each in menu] for menu in menus]
        moved[f"action.{_name(path)}"] = np.abs(
            model.probabilities(replace(some, action_features=described)) - usual
        ).sum()
    total = sum(moved.values())
    ranked = {
        name: moved[name] / total for name in sorted(moved, key=lambda name: -moved[name]) if total > 1e-6
    }
    leading = sorted(
        (path for path in paths if ranked.get(_name(path), 0) > 0.1), key=lambda path: -moved[_name(path)]
    )
    return Explanation(importances=ranked, audiences=list(_audiences(model, contexts, leading[:2])))


def reasons(model: Policy, one: Contexts, others: Sequence[Features]) -> list[list[dict[str, Any]]]:
    """For each action, the features whose value moves its probability most, against other rows' values."""
    [observation], [usual] = one.observations, model.probabilities(one)
    donors, effects = Random(0).choices(others, k=DRAWS), {}
    for path in _common_paths(others):
        changed = [_with(observation, path, donor) for donor in donors]
        effects[path] = usual - model.probabilities(
            Contexts(changed, [*one.actions] * DRAWS, [*one.action_features] * DRAWS)
        ).mean(axis=0)
    ranked = (
        sorted((-abs(effect[column]), n, path) for n, (path, effect) in enumerate(effects.items()))
        for column in range(len(usual))
    )
    return [
        [
            {
                "feature": _name(path),
                "value": _value(observation, path),
                "effect": float(effects[path][column]),
            }
            for size, _, path in each[:REASONS]
            if size < -0.005
        ]
        for column, each in enumerate(ranked)
    ]


def unknown_in(observation: Features, others: Sequence[Features]) -> list[str]:
    known = {path for row in others for path in _paths(row, ())}
    return [_name(path) for path in _paths(observation, ()) if path not in known]


def _audiences(model: Policy, contexts: Contexts, paths: Sequence[_Path]) -> Iterator[Audience]:
    chances, (names, numbers) = model.probabilities(contexts), contexts.numbered
    groups = {"all": np.ones(len(contexts), bool)}
    for path in paths:
        groups |= _groups(_name(path), [_value(row, path) for row in contexts.observations])
    for who, rows in groups.items():
        if who == "all" or rows.sum() >= max(LEAST_ROWS, COMMON * len(rows)):
            shares: Floats = np.bincount(numbers[rows].ravel() + 1, chances[rows].ravel())[1:] / rows.sum()
            likeliest = {
                names[n]: shares[n] for n in np.argsort(-shares)[:SHOWN_ACTIONS] if shares[n] >= 0.005
            }
            yield Audience(who=who, share=rows.mean(), actions=likeliest)


def _groups(name: str, values: list[Any]) -> dict[str, Any]:
    numbers = np.array(
        [each if type(each) in (int, float) and abs(each) < 1e300 else np.nan for each in values], float
    )
    if len(np.unique(known := numbers[~np.isnan(numbers)])) > 5:
        low, high = (float(f"{each:.2g}") for each in np.quantile(known, [1 / 3, 2 / 3]))
        return {
            f"{name} under {low:g}": numbers < low,
            f"{name} from {low:g} to {high:g}": (numbers >= low) & (numbers <= high),
            f"{name} over {high:g}": numbers > high,
        }
    texts = np.array(["missing" if each is None else str(each)[:60] for each in values], object)
    return {f"{name} is {text}": texts == text for text, _ in Counter(texts).most_common(6)}


def _common_paths(rows: Sequence[Features]) -> list[_Path]:
    counts = Counter(path for row in rows for path in _paths(row, ()))
    return [path for path, count in counts.most_common(MAX_FEATURES) if count >= COMMON * len(rows)]


def _paths(nest: Any, path: _Path) -> Iterator[_Path]:
    if isinstance(nest, dict):
        for key, value in nest.items():
            yield from _paths(value, (*path, key))
    elif not path and len(nest) <= MAX_POSITIONS:
        yield from ((place,) for place in range(len(nest)))
    else:
        yield path


def _name(path: _Path) -> str:
    return ".".join(map(str, path)) or "the whole array"


def _value(nest: Any, path: _Path) -> Any:
    for key in path:
        fits = isinstance(nest, list) and isinstance(key, int) and key < len(nest)
        nest = nest.get(key) if isinstance(nest, dict) else nest[key] if fits else None
    return nest


def _with(nest: Any, path: _Path, donor: Any) -> Any:
    """A copy with the donor's value, or without one if that has none."""
    if not path:
        return donor
    key, theirs = path[0], _value(donor, path[:1])
    if isinstance(key, int):
        return (
            [theirs if place == key else each for place, each in enumerate(nest)]
            if isinstance(nest, list)
            else nest
        )
    own = nest if isinstance(nest, dict) else {}
    value = _with(own.get(key), path[1:], theirs)
    return {name: each for name, each in own.items() if name != key} if value is None else own | {key: value}
