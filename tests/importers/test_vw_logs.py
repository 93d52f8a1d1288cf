import gzip
import json

import pytest

from banditflow.errors import DataError
from tests.importers.bring import bring, rows_of


def decisions(rig, content, **options):
    report, _ = bring(rig, content, "history.log", **options)
    return [
        (
            *(row[field] for field in ("action", "reward", "action_prob")),
            *(json.loads(row[field] or "null") for field in ("observation", "actions", "action_features")),
        )
        for row in rows_of(rig, report)
    ]


def test_one_line_examples(rig):
    content = (
        "2:-1.5:0.25 'first | n:3 new |user:2 old old age:4 city:paris |v :4 :5\r\n1 3:0:0.5 t| _plan=pro\n"
    )
    seen = {"n": 3, "new": 1, "user": {"old": 4, "age": 8, "city": "paris"}, "v": {"0": 4, "1": 5}}
    assert decisions(rig, gzip.compress(content.encode())) == [
        ("b", 1.5, 0.25, seen, ["a", "b", "c"], None),
        ("c", 0, 0.5, {"_plan": "pro"}, ["a", "c"], None),
    ]
    assert [row[0] for row in decisions(rig.configure(actions=3), content)] == ["2", "3"]


def test_examples_that_cannot_be_used_are_counted(rig):
    lines = [
        "| x",
        "1:1:0.5 | x",
        "",
        "1:x:0.5 | x",
        "1:1:0.5 2:1:0.5 | x",
        "1:1:0 | x",
        "1:1 | x",
        "9:1:1 | x",
    ]
    report, _ = bring(rig, "\n".join(lines))
    assert (report.rows, report.counts["malformed"], report.counts["blank"]) == (1, 6, 1)
    assert [rejection.first_line for rejection in report.rejected] == [1, 4, 5, 6, 7, 8]


SAME = {
    "text": "shared |u n:3\n|o a price:1\n0:-2:0.5 |o b price:2\n\nshared |u n:4\n|o a\n|o b\n",
    "stray lines": "shared |u n:3\n\n|o a price:1\n0:-2:0.5 |o b price:2\n\nshared |u\n0:1:1 |o a\n---\n",
    "tags": "shared |u n:3\n'a |o price:1\n7:-2:0.5 b|o price:2\n",
    "a label in an action": {"_multi": [{"id": "a"}, {"id": "b", "_label": "0:-2:0.5"}]},
    "a label as an object": {
        "_multi": [{"_tag": "a"}, {"_tag": "b", "_label": {"Action": 1, "Cost": -2, "Probability": 0.5}}]
    },
    "a label beside the actions": {
        "_multi": [{"_tag": "a"}, {"_tag": "b"}],
        **{"_labelIndex": 1, "_label_Action": 2, "_label_cost": -2, "_label_probability": 0.5},
    },
}


@pytest.mark.parametrize("saved", SAME.values(), ids=SAME)
def test_examples_with_a_line_or_an_object_for_each_action(rig, saved):
    if isinstance(saved, dict):
        actions = [action | {"o": {"price": n}} for n, action in enumerate(saved["_multi"], 1)]
        saved = json.dumps(saved | {"u": {"n": 3}, "_multi": actions})
    described = [{"o": {"price": 1}}, {"o": {"price": 2}}]
    assert decisions(rig, saved) == [("b", 2, 0.5, {"u": {"n": 3}}, ["a", "b"], described)]


def test_actions_without_names_go_by_their_place(rig):
    rows = decisions(rig, "| x\n0:1:0.5 | y\n\n0:0:0.5 | x\n| y\n")
    assert [(row[0], row[3:]) for row in rows] == [
        (action, ({}, ["1", "2"], [{"x": 1}, {"y": 1}])) for action in "21"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ccb shared |u x\nccb action |a y\n", "Vowpal Wabbit's ccb format"),
        ("1 |f x\n-1 |f y\n", "no Vowpal Wabbit label"),
        ("1:1:0.5 | x\n0:1:0.5 | x\n", "line 2: the actions are counted from 0"),
    ],
)
def test_other_tasks_are_refused_by_name(rig, content, message):
    with pytest.raises(DataError, match=message):
        bring(rig, content)


def test_a_table_with_bars_and_clock_times_is_still_a_table(rig):
    [row] = decisions(rig, "hour | action | action_prob | reward\n12:30:00 | a | 0.5 | 1\n")
    assert row[:4] == ("a", 1, 0.5, {"hour": "12:30:00"})
