"""The slim wheel's lists, and its advice. .ci/suites/wheels.sh installs and runs it."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WHOLE, SLIM = (
    tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"] for folder in (".", "slim")
)


def test_it_has_the_same_version_and_floors_and_lacks_only_airflow():
    extras = SLIM["optional-dependencies"]
    slim = {*SLIM["dependencies"], *extras["serve"], *extras["report"][1:]}
    assert slim == {
        requirement
        for requirement in WHOLE["dependencies"]
        if not re.match("apache-airflow|sqlalchemy|sqlglot", requirement)
    }
    assert all(extras[name] == WHOLE["optional-dependencies"][name] for name in ("azure", "gcs", "postgres"))
    assert all(SLIM[key] == WHOLE[key] for key in ("version", "requires-python", "scripts"))


def test_both_images_pin_every_library_alike_and_hold_the_users_learners():
    pinned = set(
        re.findall(r"(?m)^([\w-]+)==", (ROOT / "constraints.txt").read_text().lower().replace("_", "-"))
    )
    assert {re.match(r"[\w-]+", requirement)[0] for requirement in WHOLE["dependencies"]} <= pinned
    _, *images = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    assert len(images) == 2
    for image in images:
        assert "-c /tmp/source/constraints.txt -r /tmp/source/requirements.txt" in image
        [project] = re.findall(r"PYTHONPATH=(\S+)", image)
        assert re.search(rf"COPY .*(include|include/learners) {project}/\1\n", image)
    assert "!include/learners" in (ROOT / ".dockerignore").read_text().split()


@pytest.mark.parametrize(
    ("absent", "code", "advice"),
    [
        ("typer", "main()", "./slim[serve]"),
        ("numpy", "from banditflow import LocalClient", "./slim[serve]"),
        ("airflow", "from banditflow import TrainModelOperator", "the whole of banditflow"),
        ("airflow", "sys.argv += ['demo']; main()", "the whole of banditflow"),
        ("gcsfs", "sys.argv += ['status', 'x.yaml']; main()", ".[gcs]"),
    ],
)
def test_a_missing_part_is_named_with_what_to_install(tmp_path, absent, code, advice):
    (tmp_path / "x.yaml").write_text("name: x\nstore: gs://bucket/x")
    script = f"import sys; sys.modules[{absent!r}] = None; from banditflow.cli import main; {code}"
    error = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    ).stderr
    assert f"This needs {absent}, which is not installed" in error.splitlines()[-1]
    assert advice in error
    assert ("Traceback" in error) == ("main()" not in code)
    assert [path.name for path in tmp_path.iterdir()] == ["x.yaml"]
