"""The server and LocalClient reload their files."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from banditflow import LocalClient
from banditflow.errors import ConfigError
from banditflow.serving import reloading, served_files
from banditflow.serving.access import Access
from banditflow.serving.engine import Engine
from banditflow.serving.requests import DecisionRequest
from banditflow.serving.served_files import MultiExperimentApp, OneExperimentApp
from tests.rig import Rig, banditflow
from tests.serving.servers import app_in_thread, as_process, connect, eventually, free_port, logged, metric


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    for module in (reloading, served_files):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(reloading, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(served_files, "DELETED_SECONDS", 0.3)


def ask(http, name=""):
    """Return the action, or else the status."""
    answer = http.post(f"{name and '/'}{name}/decide", json={"observation": [1]})
    return answer.json()["action"] if answer.is_success else answer.status_code


def test_a_change_is_loaded_and_a_broken_or_missing_file_is_not(rig):
    with app_in_thread(OneExperimentApp(rig.config, Access())) as http:
        for step, damage in enumerate([lambda: rig.config.write_text("name: [test"), rig.config.unlink]):
            damage()
            eventually(lambda: metric(http, "file_stale") == 1)
            assert ask(http) in ("a", "b", "c", "d0", "e0")
            rig.configure(actions=[f"d{step}", f"e{step}"])
            eventually(lambda: metric(http, "file_stale") == 0)
            assert ask(http) in (f"d{step}", f"e{step}")
        assert metric(http, "decisions_total") == 4
    assert len(logged(rig, "decisions")) == 4


@pytest.mark.slow
def test_a_folders_files_come_change_break_move_and_go(tmp_path):
    def write(file, name, action):
        (folder / file).write_text(
            f"{{name: {name}, store: ../{name}/store, actions: [{action}1, {action}2]}}"
        )

    (folder := tmp_path / "experiments").mkdir()
    write("x.yaml", "x", "old")
    with app_in_thread(MultiExperimentApp([folder], Access())) as http:
        assert (ask(http, "x")[:3], ask(http, "y")) == ("old", 404)
        write("y.yaml", "y", "new")
        write("a-copy.yaml", "x", "copy")
        eventually(lambda: ask(http, "y") in ("new1", "new2"))
        (folder / "y.yaml").write_text("name: [")
        eventually(lambda: metric(http, "file_stale", experiment="y"))
        assert (ask(http, "x")[:3], ask(http, "y")[:3]) == ("old", "new")

        (folder / "a-copy.yaml").unlink()
        eventually(lambda: ask(http, "none") == 404)
        (folder / "x.yaml").rename(folder / "renamed.yaml")
        write("renamed.yaml", "x", "now")
        eventually(lambda: ask(http, "x").startswith("now"))  # a status would have no such method

        folder.rename(tmp_path / "unmounted")
        eventually(lambda: metric(http, "file_stale", experiment="x"))
        assert not threading.Event().wait(0.5) and ask(http, "x").startswith("now")
        (tmp_path / "unmounted").rename(folder)
        decided = metric(http, "decisions_total", experiment="y")
        (folder / "y.yaml").unlink()
        eventually(lambda: http.get("/y/model").status_code == 404)
        assert 'experiment="y"' not in http.get("/metrics").text
        eventually(lambda: len(logged(Rig(tmp_path / "y"), "decisions")) == decided)


def test_the_lines_of_a_deleted_file_wait_for_its_store(rig, tmp_path):
    rig.configure(serving={"flush": "1h"}, rewards={"grace": "1h"})
    with app_in_thread(MultiExperimentApp([tmp_path], Access())) as http:
        ask(http, "test")
        (tmp_path / "store").rename(tmp_path / "away")
        rig.config.unlink()
        eventually(lambda: http.get("/test/model").status_code == 404)
        (tmp_path / "away").rename(tmp_path / "store")
        eventually(lambda: logged(rig, "decisions"))


def test_a_request_that_outlasts_its_engine_is_shipped_by_the_next(rig):
    old = Engine(rig.store)
    old.close()
    old.decide([DecisionRequest(observation=[1])])
    Engine(rig.store).close()
    assert len(logged(rig, "decisions")) == 1


def test_a_relative_store_does_not_move_with_a_link_to_the_file(tmp_path):
    first, link = Rig(tmp_path / "first"), tmp_path / "current"
    link.symlink_to(first.folder)
    with app_in_thread(app := OneExperimentApp(link / first.config.name, Access())) as http:
        eventually(app._reloader.attempted.is_set)
        second = Rig(tmp_path / "second", actions=["d", "e"])
        link.unlink(), link.symlink_to(second.folder)
        eventually(lambda: metric(http, "file_stale") == 1)
        assert ask(http) in "abc"
        second.configure(store=str(first.store.root))
        eventually(lambda: ask(http) in "de")
    assert not (second.folder / "store").exists()


@pytest.mark.parametrize("by", ["link", "working folder", "release", "commit", "port"])
def test_a_restart_in_a_new_checkout_does_not_start_on_an_empty_store(tmp_path, monkeypatch, by):
    def start(rig):
        link.unlink(missing_ok=True), link.symlink_to(rig.folder)
        monkeypatch.chdir(link), monkeypatch.setenv("PWD", str(link))
        path = {"link": link / rig.config.name, "working folder": Path(rig.config.name)}.get(by, rig.config)
        OneExperimentApp(path, Access(), 8080 if by == "port" else None)._reloader.stop()
        return path

    names = {"release": ["releases/1", "releases/2"], "commit": ["a" * 40, "b" * 40]}.get(by, ["old", "new"])
    old, new = (Rig(tmp_path / name, sticky="28d") for name in names)
    link = tmp_path / "current"
    start(old)
    with pytest.raises(ConfigError, match=f"from {old.store.root} to {new.store.root}"):
        start(new)
    assert not (new.folder / "store").exists()
    banditflow("accept-store", new.config)
    start(new), start(old)


def test_a_client_and_a_batch_notice_a_new_checkout_but_not_a_moved_store_or_another_project(tmp_path):
    old, new, other = (Rig(tmp_path / name, sticky="28d") for name in ("releases/1", "releases/2", "other"))
    (contexts := tmp_path / "contexts.csv").write_text("unit_id,age\nkim,41\n")
    with LocalClient(old.config) as client:
        first = client.decide([1], unit_id="kim")
    LocalClient(other.config).close()
    with pytest.raises(ConfigError, match="accept-store"):
        LocalClient(new.config)
    assert (
        "accept-store" in banditflow("decide", new.config, contexts, tmp_path / "o.csv", check=False).stderr
    )
    (old.folder / "store").rename(new.folder / "store")
    with LocalClient(new.config) as client:
        assert client.decide([1], unit_id="kim").repeat_of == first.event_id


def test_a_catalogue_moves_with_a_link_to_a_file_that_has_not_changed(tmp_path):
    for checkout, items in (("first", "id\na\nb\n"), ("second", "id\nd\ne\n")):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "items.csv").write_text(items)
        (tmp_path / checkout / "shop.yaml").write_text(
            f"name: shop\nstore: {tmp_path}/store\ncatalogue: ./items.csv\n"
        )
    (link := tmp_path / "current").symlink_to("first")
    with app_in_thread(app := OneExperimentApp(link / "shop.yaml", Access())) as http:
        eventually(app._reloader.attempted.is_set)
        (tmp_path / "next").symlink_to("second"), (tmp_path / "next").replace(link)
        eventually(lambda: ask(http) in "de")


def test_a_local_client_follows_its_file_but_not_an_experiment(rig):
    with LocalClient(rig.config) as by_file, LocalClient(rig.store.experiment) as fixed:
        rig.configure(actions=["d", "e"])
        eventually(lambda: by_file.decide([1]).action in "de")
        assert fixed.decide([1]).action in "abc"


@pytest.mark.slow
def test_two_workers_load_changes_under_load_and_lose_no_line(tmp_path):
    (folder := tmp_path / "experiments").mkdir()
    rig, done = Rig(tmp_path / "test", store=str(tmp_path / "test/store")), threading.Event()
    answers = []

    def keep_asking():
        with connect(port) as http:
            while not done.wait(0.01):
                body, closing = {"observation": [1]}, {"Connection": "close"}
                answers.append(
                    http.post("/test/decide", json=body, headers=closing).raise_for_status().json()
                )

    shutil.copy(rig.config, folder)
    with as_process(folder, port := free_port(), "--workers", "2") as server, ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_asking) for _ in range(3)]
        try:
            for menu in ("de", "fg", "hi"):
                shutil.copy(rig.configure(actions=list(menu)).config, folder)
                eventually(lambda menu=menu: {answer["action"] for answer in answers[-100:]} == set(menu))
        finally:
            done.set()
        [caller.result() for caller in callers]
        server.terminate(), server.wait(60)
    assert sorted(line["event_id"] for line in logged(rig, "decisions")) == sorted(
        answer["event_id"] for answer in answers
    )
