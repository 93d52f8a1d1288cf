import json
import re
from html import unescape

import pytest

from banditflow.formatting import format_number
from banditflow.monitoring.lift.measure import measure_lift
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.report.entries import ListEntry
from banditflow.report.evaluations import latest_evaluations
from banditflow.report.page import overview, render
from banditflow.steps import deploy, evaluate
from tests.histories import history, logged
from tests.rig import Rig, banditflow, hours

NASTY = "</script><script>window.hacked = true</script><b>"


def figures(html):
    return json.loads(re.search(r'id="figures">(.*)</script>', html)[1])


def test_the_charts_hold_what_was_logged(rig):
    rig.configure(gate=False)
    rig.cycle(0, events=200, pay=lambda seen, action: 2 if action == "a" else None, delay=20)
    rig.cycle(1, events=100, pay=lambda seen, action: 2, delay=2)
    deploy.rollback(rig.store, None, "", "test")
    rig.clock.time = hours(2).end
    html, paid = render(rig.store, "plotly.js"), rig.state.timeline[0].join.matched
    drawn = {
        name: {trace.get("name"): trace for trace in figure["data"]} for name, figure in figures(html).items()
    }

    share = paid / 200
    assert drawn["reward"]["mean reward"]["y"] == pytest.approx([2 * share, 2])
    reach = 1.96 * 2 * (share * (1 - share) / 200) ** 0.5
    assert drawn["reward"]["interval"]["base"] == pytest.approx([2 * share - reach, 2], abs=1e-4)
    assert drawn["reward"]["promotion"]["x"][0] == "2025-03-01 01:30"
    assert drawn["reward"]["rollback"]["x"] == ["2025-03-01 02:00"]
    assert drawn["shares"]["a"]["y"][0] == pytest.approx(share)
    assert drawn["health"]["got none"]["y"] == [200 - paid, 0]
    assert dict(zip(*(drawn["delays"][None][axis] for axis in "xy"), strict=True))["≤ 30s"] == paid
    assert "All is well" in html


@pytest.mark.slow
def test_a_model_that_follows_a_rollback_to_uniform_names_that_rival(rig):
    rig.cycle(0, events=1000)
    deploy.rollback(rig.store, "uniform", "", "test")
    assert rig.cycle(1, events=3000)[0] == "promote"
    html = render(rig.store, "plotly.js")
    assert re.search(r"it earned \+[\d.]+% against the uniform policy", html)
    assert "passes if it can lose" not in html  # it surely earned more


def test_trouble_is_named(rig):
    rig.cycle(0), rig.cycle(1, pay=lambda *_: None)
    html = render(rig.store, "plotly.js")
    assert "reward feed looks dead" in html
    assert "Is the DAG paused" in html


def test_the_list_shows_what_is_live_and_the_worst_finding(rig, tmp_path):
    rig.cycle(0, events=30)
    deploy.set_frozen(rig.store, True, "", "test")
    (tmp_path / "new/store").mkdir(parents=True)
    entries = [
        ListEntry.of(ExperimentSummary(Rig(tmp_path / "new", baseline=True).store)),
        ListEntry("unreadable", NASTY),
        ListEntry.of(summary := ExperimentSummary(rig.store)),
    ]
    entries.sort(key=lambda entry: entry.rank)
    assert [entry.condition for entry in entries] == ["alarm", "unknown", "waiting"]
    html = overview(entries, rig.clock.time)
    assert re.findall(r'"Live">(.*)</td>', html) == ["#1 (frozen)", "", "the baseline rule"]
    assert summary.condition.findings[0].sentence in unescape(html) and NASTY not in html


def test_with_a_holdout_the_headline_is_the_lift(rig):
    rows = [row | {"unit_id": f"u{n}", "holdout": n % 2 == 0} for n, row in enumerate(history(0, 200))]
    logged(rig.configure(baseline={"holdout": 0.5}), 0, rows)
    gained = sum(-row["reward"] if row["holdout"] else row["reward"] for row in rows)
    html = render(rig.store, "plotly.js")
    total = measure_lift(rig.store).total
    assert total.low < gained < total.high and f">{format_number(total.value, signed=True)} reward" in html
    assert "on 100 decisions since 2025-03-01 00:00 UTC" in html


def test_users_text_stays_text(rig):
    rig.configure(actions=["a", NASTY]).cycle(0)
    deploy.exclude(rig.store, hours(5), NASTY)
    html = render(rig.store, "plotly.js")
    assert "<b>" not in html
    assert "<b>" not in json.dumps(figures(html))


@pytest.mark.slow
def test_the_command_writes_one_file_that_needs_no_other(rig):
    output = rig.folder / "report.html"
    banditflow("report", rig.config, "--output", output)
    assert f"{rig.store.root} is missing" in output.read_text()
    rig.cycle(0)
    banditflow("report", rig.config, "--output", output)
    assert "<script src" not in output.read_text()
    assert output.stat().st_size > 10**6


@pytest.mark.slow
def test_the_live_model_stays_live_when_it_is_judged_against_the_logs(rig):
    rig.cycle(0, events=60)
    evaluate.run(rig.store, rig.state.serving.live, against_logs=True)
    (_, _, [outcome]), *_ = latest_evaluations(ExperimentSummary(rig.store))
    assert outcome.words == "was live already"
    table = re.search(r'id="evaluations".*?</table>', render(rig.store, "plotly.js"), re.DOTALL)[0]
    assert re.findall(r">over ([^<]*)</div>", table) == ["the logging policy", "the uniform policy"]
