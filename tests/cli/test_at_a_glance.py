"""What a person in a hurry reads: models by their numbers, a status of one screen, and a curve."""

import json
import re
from datetime import timedelta

import pytest

from banditflow.cli.charts import HEIGHT, WIDTH, curve
from banditflow.monitoring.alerts import payload_of
from banditflow.steps import deploy
from banditflow.store.ledger.records import Alert, Finding
from banditflow.times import now, show_time
from tests.rig import START, hours

AN_ID = re.compile(r"(?<!id )model-[0-9a-f]{16}(?!\.tar)")


@pytest.fixture
def three(rig):
    """The ids of three models that went live in turn."""
    rig.configure(gate=False, learner="vw")
    for hour in range(3):
        rig.cycle(hour, events=40)
    return list(rig.state.models)


@pytest.mark.slow
def test_every_command_takes_a_number_and_shows_one(rig, three, command, monkeypatch):
    monkeypatch.chdir(rig.folder)
    one, two, newest = "1", "#2", "3"
    for (name, *arguments), expected in {
        ("evaluate", "--model", one): "Promote #1.",
        ("explain", "--model", two): "The choices of #2 depend",
        ("compare", two): "against #3",
        ("export", "--model", one): f"Wrote #1 to {rig.folder}/{three[0]}.tar.gz",
        ("rollback", "--from", "uniform"): "Error: Nothing was rolled back",
        ("rollback", "--from", newest, "--to", one): "serves #1.",
        ("rollback", "--from", two): "Nothing changes. #2 has been rolled back already: #1 is live.",
        ("train", "--parent", one): "after #1.",
        ("rollback", "--to", "4"): "Error: #4 has never been live",
        ("deploy", "--model", two, "--force"): "serves #2.",
    }.items():
        output = command(name, rig.config, *arguments)
        assert expected in output and not AN_ID.search(output), output
    assert rig.state.serving.live == three[1]
    as_json = command("status", rig.config, "--json")
    assert json.loads(as_json)["serving"] == three[1] and "#" not in as_json


@pytest.mark.parametrize(
    "usage",
    [
        "evaluate --model",
        "deploy --model",
        "explain --model",
        "export --model",
        "train --parent",
        "rollback --to",
        "rollback --from",
    ],
)
def test_an_unknown_model_is_named_with_its_option(rig, command, usage):
    name, option = usage.split()
    assert f"Error: {option}: test has no model '7'. Train one first." in command(name, rig.config, option, 7)


@pytest.mark.slow
def test_a_trial_is_listed_and_found_by_its_number(rig, command):
    rig.configure(trials={"candidates": ["default", "vw"]}).serve(0, events=60), rig.join()
    assert not AN_ID.search(command("train", rig.config))
    assert "#2 vw" in command("trials", rig.config)
    assert command("trials", rig.config, "--show", 2).startswith("vw (#2) is terminated")


@pytest.mark.slow
def test_an_alert_has_the_number_in_its_text_and_the_id_for_programs(rig, three):
    finding = Finding(kind="reward_drop", level="alarm", sentence=f"It fell under {three[1]}.", since=START)
    sent = payload_of(rig.store, Alert(id="1", finding=finding, cleared=False, at=START, owed=()))
    assert (sent["text"], sent["sentence"]) == ("Alarm in test: It fell under #2.", finding.sentence)


@pytest.mark.slow
def test_status_says_when_each_thing_happened(rig, command):
    rig.clock.time = promoted = now().replace(second=0, microsecond=0) - timedelta(days=2, hours=1)
    rig.cycle(0, events=20)
    rig.clock.time = frozen = promoted + timedelta(days=2) - timedelta(hours=2)
    deploy.set_frozen(rig.store, True, "a sale", "me")
    rig.cycle(1, events=20)
    deploy.exclude(rig.store, hours(5), "bots")
    output = command("status", rig.config)
    for line in (
        f"#1 (id {rig.state.serving.live}) is live since {show_time(promoted)} (2 days ago).",
        f"Frozen since {show_time(frozen)} (3 hours ago): a sale",
        "Last verdict, 3 hours ago: Promote #2 as a refit.",
        f"{show_time(promoted)}  Promote #1",
        f"{show_time(frozen)}  Not applied: Promote #2",
        f"{show_time(frozen)}  Exclude {hours(5)}",
    ):
        assert line in output


@pytest.mark.slow
def test_status_fits_a_screen_however_long_the_past(rig, command):
    rig.configure(learner="vw")
    for hour in range(6):
        rig.cycle(hour, events=40)
        deploy.set_frozen(rig.store, hour % 2 == 0, "a long\nstory " * 50, f"request {hour}")
    findings = len(json.loads(command("status", rig.config, "--json"))["findings"])
    for hour in range(20):
        deploy.exclude(rig.store, hours(-2 * hour - 1), "a long\nstory " * 50)
    first, *lines = command("status", rig.config).splitlines()
    assert sum(len(line) // 81 + 1 for line in [first, *lines[findings:]]) <= 24
    assert "  and 18 before; --json lists them all." in lines


@pytest.mark.slow
def test_an_exclusion_and_its_undoing_say_what_they_did(rig, three, command):
    def exclude(span, *undo):
        return command("exclude", rig.config, "--start", span.start, "--end", span.end, *undo)

    length = rig.state.length
    assert exclude(hours(1), "--undo") == f"Nothing changes. {hours(1)} is not excluded. No range is.\n"
    assert rig.state.length == length
    assert "\nWarning: #3 learned from that range, and is still served" in exclude(hours(1))
    assert exclude(hours(1)).startswith(f"Nothing changes. {hours(1)} is excluded already.\nWarning:")
    assert exclude(hours(7), "--undo").endswith(f"is not excluded. Excluded: {hours(1)}.\n")
    assert "Warning" not in exclude(hours(7))
    assert exclude(hours(0, 3), "--undo") == f"No longer excluded: {hours(1)}.\n"


@pytest.mark.slow
def test_a_long_run_ends_in_a_headline_a_curve_and_a_small_table(rig, command):
    (data := rig.folder / "data.csv").write_text("x,label\n" + "1,a\n-1,b\n" * 20)
    rig.configure(learner="vw", sticky="1d")  # labelled rows have no unit_id
    output = command("simulate", data, "--windows", 10, "--events", 30, "--config", rig.config)
    ending = output.partition("Regret")[0].strip().splitlines()
    assert re.fullmatch(r"The mean reward went from 0\.\d+ to (1|0\.\d+) in 10 windows\.", ending[0])
    assert re.search(r"\n +1 +0\.\d+  Promote #1 *\n", output) and not AN_ID.search(output)
    assert len(ending) <= 19 and max(map(len, ending)) <= 80


def test_a_curve_rises_with_its_values_and_keeps_its_size():
    assert curve([0.25, 0.5, 1]) == [
        "1 |            ██████",
        "  |            ██████",
        "  |      ▄▄▄▄▄▄██████",
        "  |▂▂▂▂▂▂████████████",
        "0 |██████████████████",
        "   window 1         3",
    ]
    for values in ([0, 0], [-3, -1], [-1e6, 1e6], range(1000)):
        lines = curve(list(values))
        assert len(lines) == HEIGHT + 1 and max(map(len, lines)) <= WIDTH + 12
