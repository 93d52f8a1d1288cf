"""A unit keeps its action through batches, and a batch follows a catalogue's rules."""

import json
from collections import Counter

import pytest

from banditflow.batch.attempt import Attempt
from banditflow.errors import DataError
from banditflow.serving.engine import Engine
from banditflow.serving.requests import DecisionRequest
from banditflow.store.assignments.assignments import Assignments
from tests.rig import HOUR, START
from tests.serving.servers import logged
from tests.serving.test_batch import decide


def answers(rig, rows, name, **options):
    (rig.folder / "c.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    decide(rig, contexts="c.jsonl", name=name, **options)
    return list(map(json.loads, (rig.folder / "out.jsonl").read_text().splitlines()))


def units(numbers):
    return [{"unit_id": f"u{number}", "age": number} for number in numbers]


def test_a_unit_keeps_its_action_through_batches_and_requests(rig):
    rig.configure(sticky="28d").clock.time = START + 0.1 * HOUR
    engine = Engine(rig.store)
    [served] = engine.decide([DecisionRequest(observation={"age": 0}, unit_id="u0")])
    monday = answers(rig, units([*range(30), 7]), "monday")
    rig.clock.time += 0.1 * HOUR
    tuesday = answers(rig, units(range(40)), "tuesday")
    held = {answer["unit_id"]: answer["action"] for answer in tuesday}
    assert all(held[answer["unit_id"]] == answer["action"] for answer in [served, *monday])
    assert engine.decide([DecisionRequest(observation={}, unit_id="u39")])[0]["action"] == held["u39"]
    assert answers(rig, units(range(40)), "tuesday") == tuesday
    assert Counter(line["unit_id"] for line in logged(rig, "decisions")) == Counter(held.keys() - {"u0"})
    assert sum("repeat_of" in line for line in logged(rig, "rewards")) == 2 + 30
    engine.spool.ship()
    rig.log(
        "rewards", [{"event_id": tuesday[3]["event_id"], "reward": 5, "timestamp": rig.clock().timestamp()}]
    )
    rig.clock.time += 3 * HOUR
    assert rig.rows(rig.join(ignore_checks=["match_rate"]))[monday[3]["event_id"]]["reward"] == 5
    with Assignments(rig.store) as assignments:
        assert not assignments.unlogged()


@pytest.mark.parametrize(
    ("last", "settings", "message"),
    [
        ({"age": 1}, {}, "unit_id is missing"),
        ({"unit_id": "u9", "exclude": ["a", "b", "c"]}, {}, "exclude takes out every"),
        ({"unit_id": "u1"}, {"max_share": {"c": 0.2}}, "unit_id 'u1' is in line 2"),
    ],
)
def test_a_bad_row_leaves_no_unit_with_an_action(rig, monkeypatch, last, settings, message):
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", 2)
    with pytest.raises(DataError, match=f"line 5: {message}"):
        answers(rig.configure(sticky="28d", **settings), [*units(range(4)), last], "monday")
    with Assignments(rig.store) as assignments:
        assert not assignments.export(["u0"])


@pytest.mark.slow
def test_the_limit_holds_for_the_new_decisions_even_after_a_crash(rig, monkeypatch):
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", 50)
    rig.configure(sticky="28d", max_share={"c": 0.2}, baseline=True)
    rule = [row | {"baseline_action": "c"} for row in units(range(150))]
    answers(rig, rule[100:], "monday")
    for row in rule[50:100]:
        row["baseline_action"] = "a"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        write = Attempt.write
        patch.setattr(Attempt, "write", lambda *given: write(*given) / (given[1].name[-9:] != "done.json"))
        answers(rig, rule, "tuesday")
    rig.clock.time += HOUR
    tuesday = answers(rig, rule, "tuesday")
    assert sum(answer["action"] == "c" for answer in tuesday[:100]) == 20
    assert len(logged(rig, "decisions")) == 150


@pytest.mark.parametrize("size", [12, pytest.param(1500, marks=pytest.mark.slow)], ids=["menu", "shortlist"])
def test_a_whole_catalogue_is_offered_under_its_rules(rig, size):
    items = (f"i{number},{number % 3},{number % 2}\n" for number in range(size))
    (rig.folder / "items.csv").write_text("".join(["id,shelf,stock\n", *items]))
    rig.configure(
        actions=None, catalogue={"file": "items.csv", "where": "stock > 0", "max_per": {"shelf": 1}}
    )
    rig.clock.time = START + 0.5 * HOUR
    rows = [row | {"exclude": ["i1"]} for row in units(range(20))]
    rows += [
        {"unit_id": "none", "actions": ["i0", "i2"]},
        {"unit_id": "one", "actions": ["i0", "i3", "gone"]},
    ]
    places = answers(rig, rows, "monday", slots=3)
    by_unit = {row["unit_id"]: [] for row in rows}
    for place in places:
        by_unit[place["unit_id"]].append(place["action"])
    assert (by_unit.pop("none"), by_unit.pop("one")) == ([None], ["i3"])
    for slate in by_unit.values():
        numbers = [int(item[1:]) for item in slate]
        assert sorted(number % 3 for number in numbers) == [0, 1, 2]
        assert all(number % 2 and number != 1 for number in numbers)
    assert answers(rig, rows, "monday", slots=3) == places
    result = json.loads(next((rig.folder / "store/batches").glob("*/manifest.json")).read_text())["result"]
    assert (result["rows"], result["empty"], result["passed_over"]) == (22, 1, 2)
    rig.clock.time += 3 * HOUR
    counts = rig.join(ignore_checks=["match_rate"]).counts
    assert {reason: count for reason, count in counts.items() if count} == {"decisions_used": 21}
