"""The page, the list and `status` agree on every state."""

import re
from html import unescape

import pytest

from banditflow.config.loading import read_yaml
from banditflow.errors import ConfigError
from banditflow.messages.message import TEMPLATES, Message
from banditflow.monitoring.condition import check_condition
from banditflow.monitoring.findings import _grouped
from banditflow.monitoring.summary import ExperimentSummary, status
from banditflow.report.buttons import buttons
from banditflow.report.names import ActionNames
from banditflow.report.page import ListEntry, render
from banditflow.steps import deploy
from banditflow.store.ledger.join_stats import InputChange
from tests.report import states


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "condition", "codes", "marked"),
    [
        (states.healthy, "ok", [], []),
        (states.missing_store, "waiting", [], []),
        (states.emptied_model, "alarm", ["model_damaged"], []),
        (states.only_zeros, "alarm", ["always_zero"], []),
        (states.lost_rows, "ok", [], ["earned", "actions"]),
        (states.damaged_manifest, "ok", [], ["evaluations", "reigns"]),
    ],
)
def test_all_surfaces_agree(tmp_path, state, condition, codes, marked):
    store = states.build(tmp_path, state).store
    entry, html, content = ListEntry.of(store, ""), render(store, "plotly.js"), status(store)
    assert entry.condition == content["condition"] == condition
    assert [finding.messages[0].code for finding in entry.summary.condition.findings] == codes
    assert entry.sentence in unescape(html)
    sections = re.findall(r'<section id="(\w+)">(.*?)</section>', html, re.S)
    assert [name for name, text in sections if "bad fault" in text] == marked
    assert content.get("store_missing", False) == (state is states.missing_store)
    assert (str(store.root) in entry.sentence) == (state in (states.missing_store, states.emptied_model))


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
        deploy.rollback(rig.store, form["model_id"], "", live, seen=form["rollback_from"])
    assert [button.form for button in buttons(ExperimentSummary(rig.store))] == [{"action": "freeze"}]


def test_names_that_start_or_end_alike_stay_apart():
    ids = ["x" * 60 + "1", "x" * 60 + "2", "x" * 30 + "1" + "x" * 30, "x" * 30 + "2" + "x" * 30, "p", "q"]
    names = ActionNames(ids, {"p": "Socks", "q": "Socks"})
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
