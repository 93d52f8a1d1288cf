"""What the command prints: no control codes of users' text, and no traceback for an ordinary mistake."""

import json
import logging

import pytest

from banditflow.formatting import escape_controls
from tests.rig import START, decision

NASTY = "\x1b[2J\x9b31m\r\x07\u202e"


def test_control_codes_are_spelled_out_in_text_tables_errors_logs_and_json(rig, command):
    rig.log("decisions", [decision(1)])
    (rig.store.root / f"rewards/{NASTY}").replace(b"{\n")
    command("freeze", rig.config, "--reason", NASTY)
    outputs = [
        command("status", rig.config),
        command("status", rig.config, "--json"),
        command("join", rig.config, "--start", START.isoformat(), "--end", "2025-03-01T01:00"),
        command("status", rig.folder / NASTY),
        logging.root.handlers[0].format(logging.makeLogRecord({"msg": NASTY})),
    ]
    for output in outputs:
        assert "\\u001b[2J" in output
        assert not set(output) & set("\x1b\x9b\r\x07\u202e")
    assert json.loads(outputs[1])["deployments"][0]["reason"] == NASTY
    assert escape_controls("Köln\t東京\n\udcff") == "Köln\t東京\n\\udcff"


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ("", ["join", "--start", "0001-01-01", "--end", "2025-01-01"], "There are no decisions"),
        ("", ["join", "--start", "2025-01-01", "--end", "9999-12-31"], "is in the future"),
        ("", ["exclude", "--start", "0001-01-01", "--end", "9999-12-31"], "is in the future"),
        ("", ["exclude", "--start", "0001-01-01", "--end", "9999-12-31", "--undo"], "is not excluded"),
        (
            "logs: {rewards: ~nobody-at-all/x}",
            ["status"],
            "logs.rewards.0 is '~nobody-at-all/x': there is no",
        ),
        ("", ["train", "--train-on", "~nobody-at-all"], "--train-on is '~nobody-at-all'"),
        ("serving: {url: 'http://host:port'}", ["serve"], "serving.url is 'http://host:port'"),
        ("", ["freeze", "--reason", "caf\udce9"], "frozen"),
        ("", ["rollback", "--from", ""], "roll back from is empty"),
        ("schedule: '0 0 29 2 *'", ["join"], "There are no decisions"),
        ("aws: {dynamodb: {table: ledger}}", ["status"], "Error: AWS: Could not connect"),
        (f"actions: {'[' * 5000}", ["status"], "Error: "),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ordinary_mistake_ends_in_a_message(tmp_path, command, monkeypatch, settings, arguments, message):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    (config := tmp_path / "offers.yaml").write_text(f"name: offers\nstore: store\n{settings}")
    assert message in command(arguments[0], config, *arguments[1:])


@pytest.mark.parametrize(
    ("source", "message"),
    [("def mine(:", "SyntaxError: invalid syntax (mine.py, line 1)"), ("\n1 / 0", "mine.py, line 2)")],
)
def test_a_learner_that_fails_on_import_is_named_with_its_line(rig, command, monkeypatch, source, message):
    (rig.folder / "mine.py").write_text(source)
    monkeypatch.syspath_prepend(rig.folder)
    rig.serve(0, events=20), rig.join()
    assert message in command("train", rig.configure(learner="mine:Mine").config)
