"""A/B tests that assign by user, and features that give the action away."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from banditflow.config.experiment import Experiment
from banditflow.importers import history
from banditflow.importers.probability_checks import find_leaks
from banditflow.importers.reading import ImportOptions
from banditflow.steps import evaluate, train
from banditflow.steps.options import TrainOptions
from banditflow.store.store import Store
from benchmarks import report

SEEDS, FILES = 100, 200
USERS, VISITS, HONEST = 400, 8, 40
PERCENT = "{:.1%}"


def surely_more(seed: int, *, by_row: bool) -> bool:
    """Import an A/A test by user, train, and judge against the logs."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(USERS):
        arm, chance = "ab"[random.integers(2)], random.beta(0.6, 1.2)
        profile = {
            "tenure": random.exponential(300),
            "basket": random.lognormal(3),
            "height": random.normal(),
        }
        for _ in range(random.integers(1, 2 * VISITS)):
            row = {"action": arm, "reward": int(random.random() < chance), "observation": profile}
            row["unit_id"] = f"{seed}-{user}"
            rows.append(row | ({"sample_prob": random.random()} if by_row else {}))
    with TemporaryDirectory() as folder:
        Path(folder, "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
        Path(folder, "test.yaml").write_text("{name: test, store: store, actions: [a, b]}")
        store = Store(Experiment.load(Path(folder, "test.yaml")))
        options = ImportOptions(probability=0.5)
        history.record(store, *history.prepare(store, store.locate(f"{folder}/test.jsonl"), options))
        train.run(store, TrainOptions())
        judged = store.outputs.get(evaluate.run(store, against_logs=True).id).result["candidate"]
    return bool(judged and judged["comparison"]["low"] > 0)


def decisions(seed: int, design: str, leak: str | None = None, rows: int = 3000) -> pa.Table:
    """Three arms, HONEST features of four kinds, and perhaps one that was filled in afterwards."""
    random = np.random.default_rng(seed)
    user = random.zipf(1.3, rows) % 500 if design == "by user" else np.arange(rows)
    values = random.normal(size=(rows, HONEST))[user]
    chances = np.exp(values[:, :3] * (2 if design == "by features" else 0))
    chances = 0.97 * chances / chances.sum(axis=1, keepdims=True) + 0.01
    arm = (random.random(rows)[user, None] > chances.cumsum(axis=1)).sum(axis=1)
    bought = random.random(rows) < 0.05
    kinds = (
        float,
        lambda value: f"c{int(5 * value)}",
        lambda value: int(value > 2),
        lambda value: value if value > 1 else None,
    )
    leaks = {
        "a discount on 5% of one arm": np.where(bought & (arm == 0), 5.0, 0.0),
        "a category in two of three arms": np.where(arm > 0, "sent", None),
        "a price that is a standard deviation lower": random.normal(size=rows) - (arm == 0),
    }
    observations = [{f"f{n}": kinds[n % 4](value) for n, value in enumerate(row)} for row in values.tolist()]
    if leak:
        observations = [
            seen | {"leak": value} for seen, value in zip(observations, leaks[leak].tolist(), strict=True)
        ]
    return pa.table(
        {
            "event_id": np.arange(rows).astype(str),
            "time_ms": np.arange(rows),
            "unit_id": user.astype(str),
            "observation": list(map(json.dumps, observations)),
            "action": arm.astype(str),
            "action_prob": chances[np.arange(rows), arm],
            "holdout": np.zeros(rows, bool),
        }
    )


def main() -> None:
    report.heading("A/A tests by user that are found surely better")
    for case, by_row in {"split by unit": False, "split by row": True}.items():
        share = np.mean([surely_more(seed, by_row=by_row) for seed in range(SEEDS)])
        report.figure(case, share, form=PERCENT)
    report.heading("Imports that are refused")
    for design in ("at random", "by user", "by features"):
        share = np.mean([bool(find_leaks(decisions(seed, design))) for seed in range(FILES)])
        report.figure(f"{design}, honest features", share, form=PERCENT)
        for leak in (
            "a discount on 5% of one arm",
            "a category in two of three arms",
            "a price that is a standard deviation lower",
        ):
            leaks = (find_leaks(decisions(seed, design, leak)) for seed in range(FILES // 10 + 1))
            share = np.mean([[leak.feature for leak in named] == ["leak"] for named in leaks])
            report.figure(f"{design}, {leak}", share, form=PERCENT)


if __name__ == "__main__":
    main()
