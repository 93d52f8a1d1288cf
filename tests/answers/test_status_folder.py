"""`status` on a folder of experiments."""

import json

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
