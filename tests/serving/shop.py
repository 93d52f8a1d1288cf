"""A small shop with a catalogue, and its traffic."""

import random

import numpy as np

from banditflow import Learner
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from tests.rig import HOUR, START

COLOURS = ("red", "blue", "green")
ITEMS = {f"i{number}": COLOURS[number % 3] for number in range(12)}


def stock(rig, items=ITEMS, **settings):
    rig.folder.mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{name},{colour},{name}@supplier.example\n" for name, colour in items.items())
    (draft := rig.folder / "draft").write_text(f"id,colour,contact\n{rows}")
    draft.replace(rig.folder / "items.csv")
    return rig.configure(actions=None, catalogue="items.csv", features={"drop": ["contact"]}, **settings)


def by_colour(likes, item, _place, items=ITEMS):
    return float(items[item] == likes)


def shop(rig, hour, events=300, chance=by_colour, **request):
    """An hour of visitors, who each like one colour."""
    before, draws = rig.clock.time, random.Random(hour)
    rig.clock.time = START + (hour + 0.5) * HOUR
    decider, spool = Decider(rig.store), Spool(rig.store)
    decider.refresh()
    lines = decider.decide(
        [
            DecisionRequest(observation={"likes": draws.choice(COLOURS)}, event_id=f"{hour}-{n}", **request)
            for n in range(events)
        ]
    )
    clicks = [
        RewardRequest(event_id=line["event_id"], reward=1, action=shown["action"])
        for line in lines
        for place, shown in enumerate(line.get("slate", [line]))
        if draws.random() < chance(line["observation"]["likes"], shown["action"], place)
    ]
    spool.write("decisions", lines), spool.write("rewards", list(map(decider.reward, clicks)))
    spool.ship()
    rig.clock.time = before
    return lines


class ByColour(Learner):
    """A user's learner with only the required methods. It prefers the colour that a visitor likes."""

    def learn(self, examples):
        pass

    def probabilities(self, contexts):
        weights = np.zeros(contexts.eligible.shape)
        for row, seen, items in zip(weights, contexts.observations, contexts.action_features, strict=True):
            row[: len(items)] = [1 + 99 * (item.get("colour") == seen.get("likes")) for item in items]
        return weights

    def save(self, folder):
        pass

    def load(self, folder):
        pass
