"""Uniform decisions with their rewards, to be logged, imported or both."""

import json
import random

from banditflow.steps import evaluate, train
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from tests.importers.bring import bring
from tests.rig import decision, hours


def history(hour, count=600, seed=None):
    """The action that `segment` names pays 1. Of every five rows, the last is a test row."""
    draws, rows = random.Random(hour if seed is None else seed), []
    for n in range(count):
        segment, action = draws.choice("abc"), draws.choice("abc")
        fields = {"observation": {"segment": segment}, "action": action, "reward": int(action == segment)}
        line = decision(f"{hour}-{n}", 3600 * hour + n + 0.25, action_prob=1 / 3, **fields)
        rows.append(line | {"sample_prob": n % 5 / 5 + 0.1})
    return rows


def logged(rig, hour, rows):
    rig.log("decisions", [{k: v for k, v in row.items() if k != "reward"} for row in rows], hour)
    rig.log("rewards", [{k: row[k] for k in ("event_id", "timestamp", "reward")} for row in rows], hour)
    return rig.join(hours(hour)).join


def imported(rig, rows, name="history.jsonl", **options):
    """A field that is None is left out."""
    lines = (json.dumps({k: v for k, v in row.items() if v is not None}) for row in rows)
    return bring(rig, "\n".join(lines), name, **options)[0]


def fit(rig, **request):
    return train.run(rig.store, TrainOptions(**request))


def notes(rig, model):
    return " ".join(train.notes(rig.store.outputs.get(model.id)))


def judged(rig, **options):
    """An evaluation, and what it found of the candidate."""
    evaluation = evaluate.run(rig.store, **options)
    return evaluation, rig.store.outputs.get(evaluation.id).result["candidate"]


def share_right(rig, model):
    """How often a model takes the action that `segment` names, in the newest window."""
    join = rig.state.timeline[-1].join
    contexts = (
        read_rows(rig.store, [RowRange(output=join.id, **join.span.model_dump())], 100).examples().contexts
    )
    chances = load_model(rig.store.outputs, model.id).probabilities(contexts)
    return chances[range(100), ["abc".index(seen["segment"]) for seen in contexts.observations]].mean()
