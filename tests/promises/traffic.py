"""The traffic of the stored experiments. Each store's first three hours were served with these visits."""

import random

from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.serving.spool import Spool
from tests.rig import HOUR, START

TOPICS = {"billing": "my invoice shows a wrong charge", "delivery": "where is the parcel that I ordered"}
COLOURS = ("red", "blue", "green")
ITEMS = {f"i{number}": COLOURS[number % 3] for number in range(12)}


def text(draws, _name):
    topic = draws.choice(list(TOPICS))
    message = " ".join([*draws.sample(TOPICS[topic].split(), 4), f"ref{draws.randrange(500)}"])
    return {"observation": {"message": message, "age": draws.randrange(18, 80)}}, {topic}


def slates(draws, _name):
    likes = draws.choice(COLOURS)
    request = {"observation": {"likes": likes}, "actions": draws.sample(list(ITEMS), 8), "slots": 2}
    return request, {item for item, colour in ITEMS.items() if colour == likes}


def campaign(draws, name):
    spend = draws.randrange(100)
    request = {"observation": {"spend": spend}, "unit_id": f"customer-{name}"}
    return request, {"coupon" if spend < 30 else "reminder"}


def serve(rig, visit, hour, events):
    """Serve an hour of visits. Return the decisions, and the share of first actions that paid."""
    before, draws = rig.clock.time, random.Random(hour)
    rig.clock.time = START + (hour + 0.5) * HOUR
    decider, spool = Decider(rig.store), Spool(rig.store)
    decider.refresh()
    visits = {f"{hour}-{number}": visit(draws, f"{hour}-{number}") for number in range(events)}
    lines = decider.decide([DecisionRequest(event_id=name, **asked) for name, (asked, _) in visits.items()])
    rewards, paid = [], 0
    for line, (asked, paying) in zip(lines, visits.values(), strict=True):
        paid += line["action"] in paying
        named = {"unit_id": asked["unit_id"]} if "unit_id" in asked else {"event_id": line["event_id"]}
        shown = [slot["action"] for slot in line.get("slate", [line])]
        rewards += [RewardRequest(reward=1, action=action, **named) for action in shown if action in paying]
    spool.write("decisions", lines)
    rig.clock.time += HOUR / 60
    spool.write("rewards", list(map(decider.reward, rewards)))
    spool.ship()
    rig.clock.time = before
    return lines, paid / events
