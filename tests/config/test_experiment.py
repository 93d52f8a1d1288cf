from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditflow import BanditflowError, Experiment
from banditflow.times import ALL_TIME, Windows, parse_duration, parse_span, parse_time, show_duration
from tests.rig import HOUR, START, hours

MINIMAL = "name: offers\nstore: ./store\n"


def load(tmp_path, text):
    (tmp_path / "offers.yaml").write_bytes(text.encode())
    return Experiment.load(tmp_path / "offers.yaml")


def test_a_bare_heading_switches_a_section_on_in_a_file_but_none_leaves_it_off_in_python(tmp_path):
    experiment = load(tmp_path, MINIMAL + "trials:\nbaseline: true\nray: false\n")
    assert (experiment.trials.max_failures, experiment.baseline.explore, experiment.ray) == (3, 0.1, None)
    assert Experiment.model_validate(experiment.model_dump()) == experiment


def test_paths_are_relative_to_the_file_and_a_count_means_one_to_n(tmp_path):
    text = (
        MINIMAL
        + "actions: 3\nlogs: {rewards: [../r, 's3://b/p/']}\nrewards: {wait: 1h 30m}\ngate: off\nhealth:\n"
    )
    experiment = load(tmp_path, "\ufeff" + text.replace("\n", "\r\n"))
    assert (experiment.store, experiment.actions) == (str(tmp_path / "store"), (1, 2, 3))
    assert experiment.logs.rewards == (str(tmp_path.parent / "r"), "s3://b/p")
    assert (experiment.rewards.wait, experiment.gate.enabled) == (timedelta(minutes=90), False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shedule: '@daily'", "unknown key 'shedule' .*'@daily'.*did you mean 'schedule'"),
        ("rewards: {wiat: 5m}", "rewards: unknown key 'wiat'.*did you mean 'wait'"),
        ("rewards: {wait: soon}", "rewards.wait is 'soon': write a duration"),
        ("rewards: {combine: avg}", "rewards.combine is 'avg'.*'mean'"),
        ("rewards: {default: .nan}", "rewards.default is nan"),
        ("rewards: 10m", "rewards is '10m': this is a section"),
        ("split: 80", "split is 80.*less than or equal to 1"),
        ("actions: [yes, no]", "actions is .*in quotes"),
        ("actions: [1, '1']", "each action once"),
        ("actions: 99999999999999", "2 to 1000"),
        ("schedule: hourly", "schedule is 'hourly': give a cron"),
        ("schedule: 0 0 31 2 *", "give a cron"),
        *(
            (f"schedule: '{cron}'", "sixth field is seconds.*five fields")
            for cron in (
                "0 */15 * * * *",
                "0 */5 * * * */2",
                "0 0 9 * * MON-FRI",
                "0 0 9 * * 1-5",
                "0 0 9 * * 0",
                "0 9 * * ? 2030",
            )
        ),
        ("schedule: 'R * * * *'", "give a cron"),
        ("schedule: @hourly", "line 3.*quote"),
        ("learner: {type: vw, epsilon: 2}", "learner.epsilon is 2"),
        ("learner: forest", "learner is .*forest"),
        ("serving: {url: 'http://me:pw@host'}", "without credentials"),
        ("name: again", "line 3: 'name' is given twice"),
    ],
)
def test_bad_configuration_names_file_key_and_value(tmp_path, text, message):
    with pytest.raises(BanditflowError, match=f"offers.yaml.*{message}"):
        load(tmp_path, MINIMAL + text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "holds no experiment"), ("name: a b\nstore: x", "name is 'a b'"), ("name: x", "store is missing")],
)
def test_an_incomplete_file(tmp_path, text, message):
    with pytest.raises(BanditflowError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "text", ["2025-03-01", "2025-03-01t01:00+01:00", "2025-03-01 00:00:00z", "1740787200"]
)
def test_times(text):
    assert parse_time(text, "start") == START


@given(st.sampled_from(["@hourly", "*/7 * * * *", "30 2 * * 1", "* * * * * */20"]), st.integers(0, 10**9))
def test_every_instant_lies_in_one_window(cron, milliseconds):
    windows, moment = Windows(cron), START + timedelta(milliseconds=milliseconds)
    window = windows.around(moment)
    assert window.start <= moment < window.end
    assert windows.around(window.start) == windows.last_ended(window.end) == window


def test_a_range_is_split_at_the_ticks():
    assert list(Windows("@hourly").split(hours(0.5, 2.25))) == [hours(0.5, 1), hours(1), hours(2, 2.25)]
    assert Windows("@daily").around(START + 5 * HOUR) == hours(0, 24)


@pytest.mark.parametrize("text", ["0s", "0.25s", "10m", "1h30m", "2d5s"])
def test_a_duration_is_shown_as_it_is_written(text):
    assert show_duration(parse_duration(text)) == text


@pytest.mark.parametrize(
    ("cron", "usual"),
    [
        ("*/15 * * * * 5", "15m"),
        ("*/15 6-17 * * 1-5", "15m"),
        ("*/7 * * * *", "7m"),
        ("0 9 * * 1-5", "1d"),
        ("* * * * * */20", "20s"),
    ],
)
def test_the_usual_window_is_not_the_overnight_gap(tmp_path, cron, usual):
    assert Windows(load(tmp_path, f"{MINIMAL}schedule: '{cron}'").schedule).median_length == parse_duration(
        usual
    )


def test_the_ends_of_the_calendar_mean_no_limit():
    assert parse_span("0001-01-01T00:00+05:00", "9999-12-31T23:59-05:00") == ALL_TIME
