"""Costs, JSON in cells, A/B tests, and imports that meet earlier ones."""

import json

import pytest

from banditflow.errors import BanditflowError, DataError
from banditflow.importers import history, normalize
from banditflow.importers.shares import parse_probability
from tests.importers.bring import bring, rows_of
from tests.rig import banditflow


@pytest.mark.parametrize(
    ("header", "column", "total"),
    [("Cost,x", "-cost", -3), ("-cost,x", "-cost", 3), ("cost,-cost", "-cost", 7), ("-cost,x", "--cost", -3)],
)
def test_a_minus_negates_a_column_that_is_not_itself_named_so(rig, header, column, total):
    report, _ = bring(rig, f"action,action_prob,{header}\na,0.5,3,7\n", columns={"reward": column})
    assert report.reward_sum == total


def test_only_a_reward_is_negated(rig):
    with pytest.raises(DataError, match="Only a reward can be negated"):
        bring(rig, "action,p,reward\na,0.5,3\n", columns={"action_prob": "-p"})


def test_json_in_a_cell_is_read_and_broken_json_pointed_out(rig):
    content = 'action;action_prob;reward;cart\na;1;1;{"n": 1, "t": "x", "t": "y"}\na;1;1;{"n": 1\n'
    report, _ = bring(rig, content)
    assert [json.loads(row["observation"])["cart"] for row in rows_of(rig, report)] == [
        [{"t": "x"}, {"n": 1, "t": "y"}],
        '{"n": 1',
    ]
    assert "cart has text that looks like JSON" in report.notes[-1]


def test_columns_that_are_not_used_are_named(rig):
    report, _ = bring(rig, ",action,action_prob,reward,observation,channel,revision\n0,a,1,1,[1],web,3\n")
    assert report.unused_columns == ["channel", "revision", "column 1 (no name)"]


def test_a_column_with_a_reserved_name_is_a_feature_only_on_request(rig):
    column = "catalogue_version"
    content = f"action,action_prob,reward,{column}\na,0.5,1,spring\n"
    with pytest.raises(DataError, match=f"--column {column}="):
        bring(rig, content)
    [row] = rows_of(rig, bring(rig, content, columns={column: ""})[0])
    assert json.loads(row["observation"]) == {column: "spring"}


def test_each_fault_stays_with_its_row_across_batches(rig, monkeypatch):
    monkeypatch.setattr(normalize, "BATCH_BYTES", 500)
    rows = ["a,0.5,1", "a,x,1", "z,0.5,1", "b,0.5,2", "a,7,1", "a,,1", "c,0.5,4"]
    report, _ = bring(rig, "\n".join(["action,action_prob,reward", *rows]))
    assert report.reward_sum == 7
    rejected = [(rejection.first_line, rejection.first_value) for rejection in report.rejected]
    assert rejected == [(3, "'x'"), (4, "'z'"), (6, "7.0"), (7, None)]


def ab_test(arms, header="action,reward,n"):
    return "\n".join([header, *(f"{arm},1,{n}" for n, arm in enumerate(arms))])


def test_one_probability_serves_for_all_rows_and_untested_actions_were_not_eligible(rig):
    rows = rows_of(rig, bring(rig, ab_test("ca" * 50), probability=0.5)[0])
    assert {(row["action_prob"], row["actions"]) for row in rows} == {(0.5, '["a","c"]')}


def test_the_command_takes_a_fraction(rig):
    (file := rig.folder / "test.csv").write_text(ab_test("abc" * 50))
    assert banditflow("import", rig.config, file, "--probability", "1/3")["rows"] == 150
    assert [entry.with_probability for entry in rig.state.imports.values()] == [150]


NONSENSE = {
    "zero": (ab_test("ab"), {"probability": 0}, "from 1e-6 to 1"),
    "percent": (ab_test("ab"), {"probability": 50}, "from 1e-6 to 1"),
    "NaN": (ab_test("ab"), {"probability": float("nan")}, "from 1e-6 to 1"),
    "both options": (ab_test("ab"), {"probability": 0.5, "without_probabilities": True}, "not both"),
    "a column": (ab_test("ab", "action,action_prob,reward"), {"probability": 0.5}, "line 2: .* 1 was logged"),
    "too many arms": (ab_test("abc"), {"probability": 0.5}, "3 actions, which cannot each"),
    "uneven arms": (ab_test("aaab" * 100), {"probability": 0.5}, "'a' was chosen in 75.0% of 400 rows"),
    "too small": (ab_test("ab" * 100), {"probability": 0.05}, "chosen in 50.0%"),
}


@pytest.mark.parametrize("listed", [["a", "b", "c"], None])
@pytest.mark.parametrize(("content", "options", "message"), NONSENSE.values(), ids=NONSENSE)
def test_a_probability_that_cannot_be_true_is_refused(rig, listed, content, options, message):
    with pytest.raises(BanditflowError, match=message):
        bring(rig.configure(actions=listed), content, **options)


def test_a_file_read_anew_gives_way_even_if_another_had_those_rows(rig):
    content = "action,action_prob,reward\na,0.5,3\n"
    bring(rig, content)
    other, _ = bring(rig, content.replace("3", "-3"), "other.csv")
    assert not bring(rig, content, columns={"reward": "-reward"})[1]
    assert [(entry.id, entry.file) for entry in rig.state.imports.values()] == [
        (other.import_id, "other.csv")
    ]


def test_each_arm_may_have_its_share(rig):
    (file := rig.folder / "test.csv").write_text(ab_test(("C" * 47 + "a" * 3) * 8))
    [report] = banditflow("import", rig.config, file, "--probability", "c=94%, A=0.06")["files"]
    rows = rows_of(rig, history.ImportReport(**report))
    assert {(row["action"], row["action_prob"], row["actions"], *row["action_probs"]) for row in rows} == {
        ("a", 0.06, '["a","c"]', 0.06, 0.94),
        ("c", 0.94, '["a","c"]', 0.06, 0.94),
    }


def test_the_name_of_an_arm_may_hold_a_comma():
    assert parse_probability("10%, today=1/4,none=0.75") == {"10%, today": 0.25, "none": 0.75}


@pytest.mark.parametrize(
    ("arms", "shares", "message"),
    [
        ("a" * 94 + "b" * 6, "a=0.06,b=0.94", "'a' was chosen in 94.0%"),
        ("a" * 2000, "a=0.97,b=0.03", "'b' was chosen in 0.0%"),
        ("abc", "a=0.5,b=0.5", "line 4: .* no share for 'c'"),
        ("ab", "a=0.5,z=0.5", "names 'z'"),
        ("ab", "a=0.5,b=0.3", "add up to 0.8"),
        ("ab", "a=94,b=6", "from 1e-6 to 1"),
        ("ab", "a=0.5,a=0.5", "once"),
        ("ab", "0.94,0.06", "one for each arm"),
    ],
    ids=range(8),
)
def test_shares_that_cannot_be_true_are_refused(rig, arms, shares, message):
    with pytest.raises(BanditflowError, match=message):
        bring(rig, ab_test(arms), probability=parse_probability(shares))
