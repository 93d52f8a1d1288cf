"""A store that is replaced by an empty folder, under default settings, and one that is emptied on purpose."""

import json
import shutil

import pytest

from banditflow import LocalClient
from banditflow.cli.commands import app
from banditflow.demo.replay import forget_earlier_demo
from banditflow.errors import ConfigError, DataError
from banditflow.monitoring.condition import check_condition
from banditflow.serving.spool import Spool
from banditflow.steps import deploy
from banditflow.store.machine import spool_folder
from tests.rig import decision, hours
from tests.serving.servers import in_thread, logged, metric
from tests.serving.shop import ITEMS, stock
from tests.serving.test_batch import decide


def unmount(rig):
    """Leaves the mount point, and gives a function that checks it is empty and mounts the store again."""
    store = rig.folder / "store"
    store.rename(rig.folder / "disk"), store.mkdir(), rig.configure()

    def mount():
        assert not list(store.iterdir())
        (rig.folder / "disk").replace(store), rig.configure()

    return mount


def ids(rig):
    return [line["event_id"] for line in logged(rig, "decisions")]


def test_a_server_restarts_with_its_model_and_ships_once_the_store_is_back(rig):
    rig.configure(gate=False).cycle(0, events=20)
    live = rig.state.serving.live
    LocalClient(rig.config).close()
    mount = unmount(rig)
    with in_thread(rig.store) as http:
        assert http.post("/decide", json={"observation": [1, 0], "event_id": "x"}).json()["model_id"] == live
        assert metric(http, "model_stale") == 1
    with LocalClient(rig.config) as client:
        assert client.decide([1, 0], event_id="y").model_id == live
    mount()
    LocalClient(rig.config).close()
    assert ids(rig)[20:] == ["x", "y"]


def test_a_changed_catalogue_is_not_stored_in_the_mount_point(rig):
    LocalClient(stock(rig).config).close()
    mount = unmount(rig)
    with LocalClient(stock(rig, {"later": "red"}).config) as client:
        assert client.decide({"likes": "red"}).action in ITEMS
    mount()


def test_a_ledger_that_was_started_in_the_mount_point_is_not_followed(rig):
    LocalClient(rig.config).close()
    unmount(rig)
    deploy.set_frozen(rig.store, True, "", "a run on the empty mount")
    with in_thread(rig.store) as http:
        assert http.get("/model").json()["revision"] == 0


def test_a_machine_that_has_only_looked_at_the_store_does_not_start_to_serve(rig):
    deploy.set_frozen(rig.store, True, "", "me")
    check_condition(rig.store)
    mount = unmount(rig)
    with pytest.raises(DataError, match="accept-store"):
        LocalClient(rig.config)
    mount()


@pytest.mark.parametrize("logs", [{}, {"decisions": "outside"}])
def test_a_batch_is_refused_on_an_empty_mount(rig, logs):
    (rig.configure(logs=logs).folder / "contexts.csv").write_text("age\n31\n")
    decide(rig, name="first")
    mount = unmount(rig)
    for name in ("first", "second"):
        with pytest.raises(DataError, match="accept-store"):
            decide(rig, "refused.csv", name=name)
    mount()
    assert not (rig.folder / "refused.csv").exists()
    assert decide(rig, name="first")["repeated"]


def test_a_batch_is_refused_on_an_older_copy(rig):
    (rig.folder / "contexts.csv").write_text("age\n31\n")
    decide(rig, name="first")
    shutil.copytree(rig.folder / "store", rig.folder / "copy")
    deploy.set_frozen(rig.store, True, "", "me")
    decide(rig, name="second")
    shutil.rmtree(rig.folder / "store"), (rig.folder / "copy").rename(rig.folder / "store")
    with pytest.raises(DataError, match="accept-store"):
        decide(rig.configure(), name="third")


@pytest.mark.parametrize("by_a_demo", [False, True])
def test_a_store_starts_afresh_at_the_same_path(rig, capsys, by_a_demo):
    rig.configure(gate=False).cycle(0, events=20)
    check_condition(rig.store), LocalClient(rig.config).close()
    shutil.rmtree(rig.folder / "store")
    with LocalClient(rig.config) as client:
        assert client.decide([1, 0], event_id="waited").model_id
    if by_a_demo:
        forget_earlier_demo(rig.store)
    else:
        app(["accept-store", str(rig.config), "--json"], standalone_mode=False)
        assert json.loads(capsys.readouterr().out)["waiting_files"] == 1
    with LocalClient(rig.configure().config) as client:
        assert client.decide([1, 0], event_id="new").model_id is None
    assert ids(rig) == (["new"] if by_a_demo else ["waited", "new"])
    (rig.folder / "contexts.csv").write_text("age\n31\n")
    assert decide(rig)["rows"] == 1


def test_without_a_place_for_the_spool_a_batch_runs_and_a_server_names_the_setting(rig, monkeypatch):
    monkeypatch.delenv("BANDITFLOW_SPOOLS"), monkeypatch.setenv("HOME", str(rig.config))
    assert spool_folder(rig.store).is_relative_to(rig.config)
    (rig.folder / "contexts.csv").write_text("age\n31\n")
    assert decide(rig)["rows"] == 1
    with pytest.raises(ConfigError, match=r"serving\.spool"):
        LocalClient(rig.config)


def test_lines_that_were_spooled_inside_the_store_are_shipped(rig):
    line = json.dumps(decision("left behind")).encode() + b"\n"
    (waiting := rig.store.root / "spool/2025-03-01-00-1-abcd.decisions.jsonl").replace(line)
    Spool(rig.store).ship()
    assert list(rig.rows(rig.join())) == ["left behind"] and not waiting.exists()


def test_a_join_starts_no_ledger_in_an_empty_mount(rig):
    rig.log("decisions", [decision(1)])
    rig.join(), check_condition(rig.store)
    (rig.folder / "store").rename(rig.folder / "away"), (rig.folder / "store").mkdir()
    with pytest.raises(DataError, match="accept-store"):
        rig.configure().join(hours(2))
    assert not list((rig.folder / "store").iterdir())
