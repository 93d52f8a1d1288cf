"""`retire` with a local store. tests/backends/aws/test_retire.py has AWS."""

import json
import re
import shutil
from pathlib import Path

import pytest

from banditflow import LocalClient
from banditflow.errors import RetiredError
from banditflow.report.page import render
from banditflow.retention import delete_store
from banditflow.steps import monitor
from banditflow.store.assignments.assignments import Assignments
from banditflow.store.assignments.sql import TABLE
from banditflow.store.assignments.table import Assignment, Insertion
from tests.airflow.test_dag import green, run  # noqa: F401
from tests.live.airflow import sql
from tests.rig import START, Rig, banditflow


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def live(rig):
    rig.configure(gate=False).cycle(0, events=60)
    return rig


def test_retiring_stops_deploys_keeps_the_data_and_can_be_undone(live):
    before, model = files(live.folder / "store"), live.state.serving.live
    planned = banditflow("retire", live.config, "--dry-run")
    assert files(live.folder / "store") == before

    done = banditflow("retire", live.config, "--reason", "the offer ended")
    assert done | {"dry_run": True} == planned and done["removed"] == []
    assert (
        f"the store {live.store.root}" in done["kept"] and before.keys() < files(live.folder / "store").keys()
    )
    length = live.state.length
    assert banditflow("retire", live.config) == done and live.state.length == length

    status = banditflow("status", live.config, "--check")
    assert (status["condition"], status["findings"], status["live_model_id"]) == ("retired", [], model)
    assert status["deployments"][-1]["reason"] == "the offer ended" and "Retired" in render(live.store)
    live.cycle(1, events=60)
    assert banditflow("deploy", live.config, "--force", check=False).returncode == 1
    assert live.state.serving.live == model

    banditflow("unfreeze", live.config)
    live.cycle(2, events=60)
    assert live.state.serving.live != model and banditflow("status", live.config)["condition"] != "retired"


def test_a_frozen_experiment_can_be_retired_and_its_open_alerts_clear(live):
    alerts = []
    banditflow("freeze", live.config)
    monitor.run(live.store, receivers={"notifier 1": alerts.append})
    opened = {alert["key"] for alert in alerts}
    banditflow("retire", live.config)
    assert monitor.run(live.store, receivers={"notifier 1": alerts.append}).name == "retired"
    assert opened and {alert["key"] for alert in alerts if alert["state"] == "cleared"} == opened


def test_deleting_the_store_leaves_what_is_not_ours(live):
    store, outside = live.folder / "store", live.folder / "outside"
    theirs = ["notes.txt", "models/orders.sql", "in/customers.csv", "other/ledger/0000000001.json"]
    theirs += ["queries/revenue.sql", "cache/prices.bin", "ledger/2026.xlsx", "specs", "lift/floors.csv"]
    theirs += ["trials/ledger/0000000001.json", "in/nested/store-id", "in/nested/decisions/today"]
    shutil.rmtree(store / "specs", ignore_errors=True)
    for path in (*(store / name for name in (*theirs, "in/clicks/today")), outside / "orders"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    (store / "decisions/link").symlink_to(outside), (store / "scratch").symlink_to(outside)
    live.configure(logs={"rewards": ["store/rewards", "store/in/clicks", "store/in/nested", "outside"]})
    before = files(store)
    planned = banditflow("retire", live.config, "--delete-store", "--dry-run")
    assert files(store) == before

    done = banditflow("retire", live.config, "--delete-store")
    assert done | {"dry_run": True} == planned
    assert set(files(store)) == {*theirs, "ledger/deleted"} and set(files(outside)) == {"orders"}
    assert all(any(str(place) in kept for kept in done["kept"]) for place in (outside, store / "notes.txt"))
    assert banditflow("retire", live.config, "--delete-store") == done | {"removed": []}
    assert banditflow("status", live.config)["condition"] == "retired"
    assert "retired" in banditflow("unfreeze", live.config, check=False).stderr


@pytest.mark.slow
def test_nothing_that_banditflow_wrote_is_taken_for_a_users_file(rig):
    (rig.folder / "units.csv").write_text("unit_id,age\nann,1\nbo,2\n")
    rig.configure(sticky="28d", max_share={"a": 0.5})
    banditflow("decide", rig.config, rig.folder / "units.csv", rig.folder / "out.csv", "--batch", "first")
    rig.configure(sticky=None, max_share={})
    rig.configure(gate=False, trials={"candidates": [{"name": "one"}]}).cycle(0, events=60)
    banditflow("erase", rig.config, "--unit", "ann")
    banditflow("doctor", rig.config, check=False), banditflow("accept-store", rig.config)
    written = {name.partition("/")[0] for name in files(rig.folder / "store")}
    assert written >= {"assignments", "sticky", "batches", "erased", "cache", "limits", "lift"}
    banditflow("retire", rig.config, "--delete-store")
    assert set(files(rig.folder / "store")) == {"ledger/deleted"}


def test_a_deletion_that_was_cut_short_is_finished_by_the_next(live, monkeypatch):
    def remove_one(files):
        if "ledger" in files[0].path:
            files[0].remove()
            raise OSError("The disk has gone.")
        original(files)

    original = delete_store.remove_files
    with monkeypatch.context() as patch:
        patch.setattr(delete_store, "remove_files", remove_one)
        first = banditflow("retire", live.config, "--delete-store", check=False)
    assert first.returncode == 1 and json.loads(first.stdout)["unfinished"] == ["The disk has gone."]
    assert banditflow("retire", live.config, "--delete-store")["removed"] == [f"{live.store.root}/ledger"]
    assert set(files(live.folder / "store")) == {"ledger/deleted"}


@pytest.mark.parametrize("settings", [{"name": "other"}, {"store": "."}])
def test_a_store_that_is_another_experiments_or_holds_the_file_is_not_deleted(live, settings):
    live.configure(**settings)
    before = files(live.folder)
    assert banditflow("retire", live.config, "--delete-store", check=False).returncode == 1
    assert files(live.folder) == before


@pytest.mark.parametrize("options", [(), ("--dry-run",), ("--delete-store",)])
def test_a_store_that_was_never_used_is_not_retired(rig, options):
    done = banditflow("retire", rig.config, *options, check=False)
    assert done.returncode == 1 and str(rig.store.root) in done.stderr
    assert not (rig.folder / "store").exists()


def test_a_store_that_only_has_logs_is_retired(rig):
    rig.serve(0, events=5)
    banditflow("retire", rig.config)
    assert rig.state.retirement


@pytest.mark.parametrize("machine", ["has served", "is new"])
def test_no_server_starts_on_a_deleted_store(live, machine, tmp_path, monkeypatch):
    LocalClient(live.config).close()
    banditflow("retire", live.config, "--delete-store")
    if machine == "is new":
        monkeypatch.setenv("BANDITFLOW_SPOOLS", str(tmp_path / "other-spools"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other-cache"))
    with pytest.raises(RetiredError):
        LocalClient(live.config)
    assert set(files(live.folder / "store")) == {"ledger/deleted"}


def test_each_documented_part_of_a_store_is_deleted():
    table = (Path(__file__).parents[2] / "docs/formats.md").read_text().partition("## ")[0]
    paths = re.findall(r"`([\w-]+)[^`]*`", "".join(re.findall(r"^\|(.*?)\|", table, re.M)))
    assert len(paths) > 15 and set(paths) <= {*delete_store.FOLDERS, *delete_store.DELETED_WHOLE}


@pytest.mark.slow
def test_sticky_actions_go_only_with_the_store_and_only_this_experiments(tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_UNITS", postgres)
    sticky = {"duration": "1d", "postgres": "units"}
    ours, theirs = (Rig(tmp_path / name, name=name, sticky=sticky) for name in ("ours", "theirs"))
    for rig in (ours, theirs):
        with Assignments(rig.store) as stored:
            stored.require_marker()
            stored.insert([Insertion(Assignment(stored.key("ann"), "1", 1e12, None, "{}"))])
    held = f"SELECT experiment FROM {TABLE} ORDER BY 1"
    banditflow("retire", ours.config)
    assert sql(postgres, held) == 2 * [("ours",)] + 2 * [("theirs",)]  # a marker and a unit each

    ours.configure(sticky=None)
    assert any("sticky" in kept for kept in banditflow("retire", ours.config)["kept"])
    before = files(ours.folder / "store")
    refused = banditflow("retire", ours.config, "--delete-store", check=False)
    assert refused.returncode == 1 and json.loads(refused.stdout)["unfinished"]
    assert files(ours.folder / "store") == before

    banditflow("retire", ours.configure(sticky=sticky).config, "--delete-store")
    assert sql(postgres, held) == 2 * [("theirs",)]
    assert banditflow("retire", ours.config, "--delete-store")["removed"] == []


@pytest.mark.slow
@pytest.mark.xdist_group("dag")
def test_the_dag_of_a_retired_experiment_skips_its_work(rig, run):  # noqa: F811
    rig.configure(retention="3650d").serve(0)
    banditflow("retire", rig.config)
    length = rig.state.length
    assert green(run(1, start=START.isoformat())) <= {"wait_for_window", "prune"}
    assert rig.state.length == length and run.state == "success"

    assert "deploy" in green(run(action="unfreeze"))
    assert not rig.state.retirement

    banditflow("retire", rig.config, "--delete-store")
    assert green(run(3)) == {"wait_for_window"} and run.state == "success"
    assert set(files(rig.folder / "store")) == {"ledger/deleted"}
