"""How often a canary promotes a model of slates, beside "promote if it is ahead after its stages"."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from banditflow.config.gate import Gate
from banditflow.evaluation.gate import EXTRA_STAGE_ERRORS, canary_ends
from banditflow.evaluation.outliers import winsorize
from banditflow.evaluation.scores import STANDARD_ERRORS
from banditflow.jobs.evaluate.judgement import Evidence, JudgementRules, judge
from banditflow.learners.policy import UniformPolicy
from banditflow.store.rows import Rows
from banditflow.times import Span, from_ms
from benchmarks import report

REPEATS, MAX_WINDOWS, USERS = 200, 24, 2000
GATE = Gate()
GAINS = (-0.02, -0.06, 0.2)
ATTENTION = np.array([1, 0.6, 0.4])


@dataclass(frozen=True)
class Traffic:
    rows: int  # in a window
    clicks: float  # the live model's chance in the first place
    by_user: float = 0  # each user's gain is this much higher or lower
    by_window: float = 0  # the standard deviation of a window's gain


CASES = {
    "1,000 a window, 35% clicks": Traffic(1000, 0.35),
    "10,000 a window, 35% clicks": Traffic(10_000, 0.35),
    "5,000 a window, 2% clicks": Traffic(5000, 0.02),
    "5,000 a window, heavy users": Traffic(5000, 0.35, by_user=0.3),
    "5,000 a window, gain varies by 3%": Traffic(5000, 0.35, by_window=0.03),
}


def window(traffic: Traffic, gains: np.ndarray, stage: int, random: np.random.Generator) -> pa.Table:
    visits, rows = 1 / np.arange(1, USERS + 1), traffic.rows
    users = random.choice(USERS, rows, p=visits / visits.sum())
    ours = random.random(rows) < GATE.canary[min(stage, len(GATE.canary)) - 1]
    # A visitor's mood holds for all places, so that their clicks go together.
    chance = (
        traffic.clicks
        * random.uniform(0.2, 1.8, rows)
        * (1 + ours * (gains[users] + random.normal(0, traffic.by_window)))
    )
    return pa.table(
        {
            "reward": (random.random((rows, 3)) < chance[:, None] * ATTENTION).sum(axis=1).astype(float),
            "model_id": pa.array(["live", "canary"]).take(ours.astype(int)),
            "unit_id": pa.array(users, mask=np.full(rows, not traffic.by_user)),
            "time_ms": np.full(rows, stage),
            "revision": np.full(rows, stage),
            "slate": np.ones(rows, bool),
        }
    )


def promoted(traffic: Traffic, gain: float, random: np.random.Generator) -> tuple[bool, bool]:
    gains, stages = gain + traffic.by_user * random.choice([-1, 1], USERS), len(GATE.canary)
    tables = [window(traffic, gains, stage, random) for stage in range(1, stages + 1)]
    means = pa.concat_tables(tables).group_by("model_id").aggregate([("reward", "mean")]).sort_by("model_id")
    ahead = means["reward_mean"][0].as_py() > means["reward_mean"][1].as_py()
    for stage in range(1, MAX_WINDOWS + 1):
        tables += [window(traffic, gains, stage, random)] if stage > stages else []
        rows = Rows(pa.concat_tables(tables[:stage]), None)  # type: ignore[arg-type]
        windows = [Span(start=from_ms(number), end=from_ms(number + 1)) for number in range(1, stage + 1)]
        errors = EXTRA_STAGE_ERRORS if stage > stages else STANDARD_ERRORS
        rules = JudgementRules(winsorize(rows.numbers("reward")), GATE.margin, errors, {}, memory_mb=0)
        judged = judge(
            Evidence(rows, None, windows), ("canary", UniformPolicy()), ("live", UniformPolicy()), rules
        )
        if judged.verdict == "promote" or canary_ends(
            judged.comparison, stages_left=stage < stages, slates=True
        ):
            break
    return judged.verdict == "promote", ahead


def main() -> None:
    report.heading(f"Models of three slots promoted within {MAX_WINDOWS} windows")
    for name, traffic in CASES.items():
        for gain in GAINS:
            random = np.random.default_rng(traffic.rows)
            ours, theirs = np.mean([promoted(traffic, gain, random) for _ in range(REPEATS)], axis=0)
            report.figure(f"{name}, {gain:+.0%}", ours, peer=f"if ahead {theirs:.1%}", form="{:.1%}")


if __name__ == "__main__":
    main()
