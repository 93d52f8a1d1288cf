"""The page, the list and `status` agree on every state."""

import re
import shutil
from html import unescape

import pytest

from banditflow.config.loading import read_yaml
from banditflow.errors import ConfigError
from banditflow.messages.message import TEMPLATES, Message
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.findings import _grouped
from banditflow.monitoring.lift.stored import FOLDER as LIFT_FOLDER
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.report import charts
from banditflow.report.buttons import buttons
from banditflow.report.entries import ListEntry
from banditflow.report.names import ActionNames
from banditflow.report.page import render
from banditflow.steps import deploy
from banditflow.store.ledger.join_stats import InputChange
from tests.report import states


def marked_sections(html):
    sections = re.findall(r'<section id="(\w+)">(.*?)</section>', html, re.S)
    return [name for name, text in sections if "bad fault" in text]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "condition", "codes", "marked"),
    [
        (states.healthy, "ok", [], []),
        (states.missing_store, "waiting", [], []),
        (states.emptied_model, "alarm", ["model_damaged"], []),
        (states.only_zeros, "alarm", ["always_zero"], []),
        (states.lost_rows, "ok", [], ["lift", "actions"]),
        (states.damaged_manifest, "ok", [], ["evaluations", "live_models"]),
    ],
)
def test_all_surfaces_agree(tmp_path, state, condition, codes, marked):
    store = states.build(tmp_path, state).store
    entry, html, content = (
        ListEntry.of(ExperimentSummary(store)),
        render(store, "plotly.js"),
        ExperimentSummary(store).as_json(),
    )
    assert entry.condition == content["condition"] == condition
    assert [finding.messages[0].code for finding in check_condition(store).findings] == codes
    assert entry.sentence in unescape(html)
    assert marked_sections(html) == list(content["unreadable"]) == marked
    assert bool(entry.error) == bool(marked) and entry.error in unescape(html)
    assert content.get("store_missing", False) == (state is states.missing_store)
    assert (str(store.root) in entry.sentence) == (state in (states.missing_store, states.emptied_model))


@pytest.mark.slow
def test_whichever_output_is_damaged_all_surfaces_name_it(tmp_path):
    rig = states.build(tmp_path, states.titled_items)
    for pattern, marked in {
        "joins/*/*/rows.parquet": {"lift", "actions"},
        "joins/*/manifest.json": {"lift", "actions"},
        "catalogues/*/*/items.parquet": {"actions"},
        "models/*/manifest.json": {"explanation"},
        "evaluations/*/manifest.json": {"evaluations", "live_models"},
        "trials/*/checkpoints/progress.json": {"trials"},
    }.items():
        shutil.rmtree(
            tmp_path / "store" / LIFT_FOLDER, ignore_errors=True
        )  # which would spare the lift a read
        [file] = (tmp_path / "store").glob(pattern)
        content = file.read_bytes()
        file.write_bytes(content[:4] + bytes(len(content) - 12) + content[-8:])
        entry, html = ListEntry.of(ExperimentSummary(rig.store)), render(rig.store, "plotly.js")
        assert (
            set(marked_sections(html)) == set(ExperimentSummary(rig.store).as_json()["unreadable"]) == marked
        ), pattern
        assert str(file) in entry.error and entry.error in unescape(html)
        file.write_bytes(content)


@pytest.mark.slow
def test_every_figure_of_the_reward_includes_its_parts(tmp_path):
    rig = states.build(tmp_path, states.reward_with_parts)
    summary = ExperimentSummary(rig.store)
    first, second, _ = summary.joins
    wanted = [(join.reward_sum + 10 * ((join.reward_sum + 1) // 2)) / join.rows for join in (first, second)]
    drawn = {
        trace["name"]: trace
        for trace in charts.figures(summary, ActionNames(summary.titles))["reward"]["data"]
    }
    assert (
        drawn["mean reward"]["y"]
        == [window["reward"] for window in ExperimentSummary(rig.store).as_json()["windows"]]
        == [*wanted, None]
    )
    assert drawn["without its parts"]["y"] == [join.mean_reward for join in summary.joins]
    lows, heights = drawn["interval"]["base"], drawn["interval"]["y"]
    assert [low + height / 2 for low, height in zip(lows, heights, strict=True)] == pytest.approx(wanted)
    assert summary.latest_reward == summary.live_periods[0].mean_reward == wanted[1]
    assert sum(summary.actions.rewards.values()) == pytest.approx(sum(wanted) * first.rows)


def test_a_model_is_checked_again_once_its_files_change(rig):
    rig.configure(schedule=None).cycle(0, events=60)
    assert not check_condition(rig.store).findings
    file = max((rig.folder / "store/models").glob("*/*/*"), key=lambda path: path.stat().st_size)
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))
    assert [finding.kind for finding in check_condition(rig.store).findings] == ["model"]
    file.write_bytes(content)
    assert not check_condition(rig.store).findings


@pytest.mark.parametrize("gate", [True, False])
def test_no_model_is_promoted_until_the_feed_sends_more_than_zeros(rig, gate):
    rig.configure(gate=gate)
    assert rig.cycle(0, events=60, pay=lambda *_: 0)[0] == "reject"
    assert rig.state.serving.models == []
    assert rig.cycle(1)[0] == "promote"
    assert "no_rewards" not in {finding.kind for finding in check_condition(rig.store).findings}


@pytest.mark.slow
def test_a_rollback_button_names_both_models(tmp_path):
    rig = states.build(tmp_path, states.healthy)
    first, second = rig.state.numbers
    for live, target in ((second, first), (first, "uniform")):
        form = next(buttons(ExperimentSummary(rig.store))).form
        assert form == {"action": "rollback", "rollback_from": live, "model_id": target}
        deploy.rollback(rig.store, form["model_id"], "", live, rollback_from=form["rollback_from"])
    assert [button.form for button in buttons(ExperimentSummary(rig.store))] == [{"action": "freeze"}]


@pytest.mark.slow
def test_rolling_back_a_canary_leaves_the_live_models_period_whole(tmp_path):
    rig = states.build(tmp_path, states.canary)
    deploy.rollback(rig.store, None, "", "test", rollback_from=rig.state.serving.canary.model_id)
    [period] = ExperimentSummary(rig.store).live_periods
    assert (period.change.deployment, period.change.kind) == (rig.state.went_live, "promotion")


def test_names_that_start_or_end_alike_stay_apart():
    ids = ["x" * 60 + "1", "x" * 60 + "2", "x" * 30 + "1" + "x" * 30, "x" * 30 + "2" + "x" * 30, "p", "q"]
    names = ActionNames({action: action for action in ids} | {"p": "Socks", "q": "Socks"})
    assert len(set(map(names.short, ids))) == len(ids)
    assert len(names.short(ids[0])) < len(ids[0])


def test_features_that_changed_alike_share_a_sentence():
    def change(code, name):
        feature = Message.of("named_feature", name=name)
        return InputChange(message=Message.of(code, feature=feature), severe=True)

    changes = [*(change("feature_zero", name) for name in "abc"), change("feature_became_text", "d")]
    messages = list(_grouped(changes))
    assert [message.code for message in messages] == ["feature_zero", "features_alike", "feature_became_text"]
    assert messages[1].values == {"names": "b, c"} and messages[1].code in TEMPLATES


def test_an_open_bracket_is_reported_on_its_own_line(tmp_path):
    (file := tmp_path / "open.yaml").write_text("name: x\nactions: [a, b\n\nstore: s\n")
    with pytest.raises(ConfigError, match=r"open\.yaml, line 2: the \["):
        read_yaml(file)
