import shlex
import sqlite3
from contextlib import closing
from importlib.resources import files

import pytest

from tests.rig import banditflow
from tests.test_docs import examples

BLOCKS = {language: examples(language, "campaign.md")[0] for language in ("sh", "yaml", "python")}


def test_the_manual_shows_the_files_that_the_demo_runs():
    demo = files("banditflow.demo.campaign")
    assert BLOCKS["yaml"] == demo.joinpath("campaign.yaml").read_text()
    assert BLOCKS["python"] == demo.joinpath("campaign.py").read_text()
    assert len(BLOCKS["python"].splitlines()) < 40


@pytest.mark.slow
def test_the_manuals_commands_run_a_campaign_from_sql_to_sql(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, *others = (shlex.split(line)[1:] for line in BLOCKS["sh"].splitlines())
    demo = banditflow(*first, "--windows", 8, process=True)
    status, explained, erased = (banditflow(*arguments) for arguments in others)
    assert demo["windows"][-1]["reward"] > 1.15 * demo["windows"][0]["reward"]
    assert "It changes unsubscribed by" in demo["windows"][-1]["sentence"]
    assert demo["windows"][1]["reward"] < 1.15 * demo["windows"][0]["reward"]  # sent before any model
    # The draws are not seeded, so it takes this many days for the gain to be sure in every run.
    assert status["lift"]["total"]["low"] > 0 and status["condition"] != "alarm"
    assert next(iter(explained["importances"])) in ("segment", "days_since_order")
    assert erased["decisions"] == 8
    with closing(sqlite3.connect(tmp_path / "banditflow-demo/include/warehouse.db")) as database:
        [(sent, earned)] = database.execute("select count(*), (select sum(margin) from orders) from sends")
        [(share,)] = database.execute(
            "select avg(action = 'coupon') from sends where model_id like 'model-%'"
        )
    assert sum(window["rows"] for window in status["windows"]) == sent
    assert sum(window["rows"] * window["reward"] for window in status["windows"]) == pytest.approx(earned)
    assert share == pytest.approx(0.2, abs=0.015)
