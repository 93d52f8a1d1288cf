"""The manual against the code."""

import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from banditflow import Experiment
from banditflow.airflow.form import Form
from banditflow.cli import app
from banditflow.jobs.join import FATES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)


def keys(section):
    for name, field in section.model_fields.items():
        kinds = [field.annotation, *get_args(field.annotation)]
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        yield name
        for kind in inner:
            yield from keys(kind)


def test_every_key_parameter_count_and_command_is_described():
    commands = [command.name or command.callback.__name__.rstrip("_") for command in app.registered_commands]
    names = {*keys(Experiment), *Form.model_fields, *FATES, *commands}
    assert {name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", MANUAL)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_experiment_and_the_example_dag_load(parse, tmp_path):
    (tmp_path / "offers.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGES[0].read_text(), re.S)[1])
    assert Experiment.load(tmp_path / "offers.yaml").name == "offers"
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "airflow.md").read_text(), re.S)[1]
    assert len(parse(example).dags["nightly"].tasks) == 3
