"""`status` on a folder of experiments."""

import json
import socket

from tests.rig import banditflow


def test_each_experiment_has_its_status_and_a_broken_one_hides_no_other(tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.yaml").write_text(f"name: {name}\nstore: ./{name}\nactions: [a, b]\n")
    experiments = banditflow("status", tmp_path)["experiments"]
    assert experiments["two"].items() >= banditflow("status", tmp_path / "two.yaml").items()

    (tmp_path / "three.yaml").write_text("name: three\nactions: [a\n")
    (tmp_path / "two_again.yaml").write_text("name: two\nstore: ./other\n")
    done = banditflow("status", tmp_path, check=False)
    conditions = [
        (name, status["condition"]) for name, status in json.loads(done.stdout)["experiments"].items()
    ]
    assert done.returncode == 1 and conditions[1:] == [
        ("three", "unknown"),
        ("one", "waiting"),
        ("two", "waiting"),
    ]
    assert conditions[0] == (str(tmp_path / "two_again.yaml"), "unknown")


def test_a_ledger_that_cannot_be_read_is_an_alarm_as_on_the_tab(rig, monkeypatch):
    (rig.folder / "other.yaml").write_text("name: other\nstore: ./other\naws: {dynamodb: {table: away}}\n")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with socket.socket() as refusing:  # it is bound, and does not listen
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        done = banditflow("status", rig.folder, check=False)
    statuses = json.loads(done.stdout)["experiments"]
    shown = [(name, status["condition"], "error" in status) for name, status in statuses.items()]
    assert (done.returncode, shown) == (1, [("other", "alarm", True), ("test", "waiting", False)])
