"""Experiments in the states that a screen must not mistake. Their windows end shortly before now."""

import random

from banditflow.monitoring.lift.measure import update_lift
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, train
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger.records import Canary, Deployment
from banditflow.times import now
from tests.rig import HOUR, START, Rig, by_sign, hours, learn, reward

FIRST = (now() - START) // HOUR - 3
LONG = "A very long name of an offer that {} and then goes on for just as long again"
TITLES = {"a": LONG.format("is red"), "b": LONG.format("is blue"), "c": "<b>Socks</b>"}


def build(folder, state, name=None):
    rig = Rig(folder, name=name or state.__name__, schedule=None)
    rig.clock.time = now()
    state(rig)
    return rig


def healthy(rig):
    """Model 2 is live, after model 1."""
    rig.cycle(FIRST), rig.serve(FIRST + 1), rig.join(hours(FIRST + 1))
    deploy.force(rig.store, train.run(rig.store, TrainOptions()).id, "The launch is today.", "launch")


def missing_store(rig):
    pass


def emptied_model(rig):
    healthy(rig)
    for file in (rig.folder / "store/models" / rig.state.serving.live).glob("*/*"):
        file.write_bytes(b"")


def only_zeros(rig):
    rig.cycle(FIRST, pay=lambda *_: 0), rig.cycle(FIRST + 1, pay=lambda *_: 0)


def lost_rows(rig):
    healthy(rig)
    [file] = (rig.folder / "store/joins" / rig.state.timeline[0].join.id).glob("*/rows.parquet")
    file.unlink()


def damaged_manifest(rig):
    healthy(rig), update_lift(rig.store)
    [file] = (rig.folder / "store/evaluations").glob("*/manifest.json")
    file.write_text("{")


def reward_with_parts(rig):
    """An order is worth 10 more. The newest window still waits for its orders."""
    rig.configure(rewards={"parts": {"order": {"wait": "1h", "weight": 10}}})
    present = rig.clock.time
    for hour in range(FIRST - 1, FIRST + 2):
        lines = rig.serve(hour)
        ordered = [line for line in lines if by_sign(line["observation"], line["action"])][::2]
        rig.log(
            "rewards", [reward(x["event_id"], 1, hour * 3600 + 1801, metric="order") for x in ordered], hour
        )
        rig.clock.time = hours(min(hour + 2, FIRST + 2)).start + HOUR / 2
        learn(rig.store, hours(hour))
    rig.clock.time = present


def canary(rig):
    """Model 2 has a tenth of the traffic. The gate would give a canary only on some draws of the rows."""
    rig.cycle(FIRST), rig.serve(FIRST + 1), rig.join(hours(FIRST + 1))
    model, at = train.run(rig.store, TrainOptions()), rig.clock.time
    trying = Canary(model_id=model.id, share=0.1, stage=0, first_revision=2, stage_revision=2, after=at)
    serving = rig.state.serving.model_copy(update={"revision": 2, "canary": trying})
    rig.store.ledger.add(Deployment(serving=serving, cause="gate", owner="test", at=at))


def dead_feed(rig):
    rig.cycle(FIRST), rig.cycle(FIRST + 1, pay=lambda *_: None)


def losing_to_the_holdout(rig):
    """The application's rule earns more than the rest, while the reward of both doubles."""
    rig.configure(baseline={"explore": 0.6, "holdout": 0.3})
    draws, present = random.Random(0), rig.clock.time
    for hour, worth in ((FIRST, 1), (FIRST + 1, 2)):
        rig.clock.time = hours(hour).start
        (decider := Decider(rig.store)).refresh()
        requests = [
            DecisionRequest(observation=[draws.random()], event_id=key, unit_id=key, baseline_action="a")
            for key in (f"{hour}-{n}" for n in range(600))
        ]
        rig.log("decisions", lines := decider.decide(requests), hour)
        at = hour * 3600 + 1
        rig.log("rewards", [reward(x["event_id"], worth * (x["action"] == "a"), at) for x in lines], hour)
        rig.clock.time = present
        rig.join(hours(hour))


def titled_items(rig):
    lines = ["id,title", *(f"{item},{title}" for item, title in TITLES.items())]
    (rig.folder / "items.csv").write_text("\n".join(lines))
    rig.configure(actions=None, catalogue="items.csv", trials=True).cycle(FIRST + 1, events=600)


def changed_features(rig):
    """Five features say the same, and all go missing."""
    rig.cycle(FIRST, events=600, sent=lambda seen: dict.fromkeys("vwxyz", seen[0]) | {"kept": seen[1]})
    rig.serve(FIRST + 1, events=600, pay=by_sign, sent=lambda seen: {"kept": seen[1]})
    learn(rig.store, hours(FIRST + 1))
