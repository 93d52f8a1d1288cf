"""`validate`, and the checks that `doctor` shares with it."""

import json

import pytest

from tests.rig import banditflow

FAULTS = {
    "split: 2": "split is 2",
    "split: [": "line ",
    "split: ${UNSET_SPLIT}": "UNSET_SPLIT",
    "learner: no_such_module:Learner": "no_such_module",
    "trials: {candidates: [default, 'json:Missing']}": "Missing",
    "catalogue: missing.csv": "missing.csv",
    "catalogue: twice.csv": "twice.csv",
    "aws: {athena: {database: logs}}": "aws.athena",
}


def test_every_fault_of_a_folder_is_listed_and_no_store_is_touched(tmp_path):
    (tmp_path / "twice.csv").write_text("id,price\na,1\na,2\n")
    (tmp_path / "items.csv").write_text("id,price\na,1\nb,2\n")
    (tmp_path / "a.yaml").write_text("name: a\nstore: store\ncatalogue: items.csv")
    (tmp_path / "b.yml").write_text("name: b\nstore: s3://away/b\ncatalogue: s3://away/items.csv")
    assert banditflow("validate", tmp_path, tmp_path / "a.yaml") == {"experiments": ["a", "b"], "errors": []}

    texts = {f"name: x{n}\nstore: x{n}\n{line}": cause for n, (line, cause) in enumerate(FAULTS.items())}
    texts |= {"name: a\nstore: other": "name is 'a'", "name: c\nstore: store": "store is"}
    for number, text in enumerate(texts):
        (tmp_path / f"x{number:02}.yaml").write_text(text)
    done = banditflow("validate", tmp_path, check=False)
    result = json.loads(done.stdout)
    assert (done.returncode, result["experiments"]) == (1, ["a", "b"])
    for fault, cause in zip(result["errors"], texts.values(), strict=True):
        assert fault["error"].startswith(fault["file"])
        assert cause in fault["error"]
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


@pytest.mark.parametrize("name", [".", "missing.yaml"])
def test_a_path_without_an_experiment_does_not_pass(tmp_path, name):
    done = banditflow("validate", tmp_path / name, check=False)
    assert (done.returncode, len(json.loads(done.stdout)["errors"])) == (1, 1)


def test_doctor_checks_the_learner_and_the_catalogue_too(rig):
    rig.configure(actions=None, catalogue="missing.csv", learner="no_such_module:Learner")
    checks = json.loads(banditflow("doctor", rig.config, check=False).stdout)["checks"]
    assert [check["setting"] for check in checks if not check["ok"]] == ["learner", "catalogue"]
