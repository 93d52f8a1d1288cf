"""The manual against the code. tests/live/test_tutorial.py follows the tutorial on a live Airflow."""

import json
import re
import shlex
import textwrap
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from pydantic import TypeAdapter

import banditflow
from banditflow import Experiment
from banditflow.airflow.form import Form
from banditflow.cli.commands import app
from banditflow.demo.home import init
from banditflow.errors import ConfigError
from banditflow.jobs.join.spec import LINE_STATUSES
from banditflow.steps import join
from banditflow.steps.options import JoinOptions
from banditflow.store.store import Store
from banditflow.times import SetClock, Span, now
from tests.promises.surface import fields
from tests.reference.files import SCHEMA, generated
from tests.rig import banditflow as command
from tests.serving.servers import in_thread, logged

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
MANUAL = "".join(page.read_text() for page in PAGES.values())
COMMANDS = typer.main.get_command(app).commands


def examples(language, page=None):
    text = PAGES[page].read_text() if page else MANUAL
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?) *```", text, re.S)]


def test_every_key_parameter_count_command_option_and_public_name_is_described():
    keys = {path.rpartition(".")[2] for path, _ in fields(Experiment)}
    names = {*keys, *Form.model_fields, *LINE_STATUSES, *COMMANDS, *banditflow.__all__}
    assert {name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", MANUAL)} == set()
    options = {
        option for command in COMMANDS.values() for parameter in command.params for option in parameter.opts
    }
    assert {option for option in options if option.startswith("--") and option not in MANUAL} == set()


def test_the_reference_and_the_schema_are_those_of_the_code():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert not stale, "Run `make docs`."


def editor(schema=SCHEMA):
    return jsonschema.Draft202012Validator(json.loads(schema.read_text()))


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        *(
            (line, True)
            for line in (
                "actions: 7",
                "schedule:",
                "gate: false",
                "gate: ${GATE:-false}",
                "catalogue: items.csv",
                "catalogue: {file: items.csv}",
                "sticky: 28d",
                "sticky: {duration: 28d}",
                "rewards:",
                "rewards: {wait: 1h30m, grace: 5}",
                "baseline:",
                "baseline: true",
                "learner: vw",
                "learner: {floor: 0.1}",
                "learner: {type: a.b:C, options: {depth: 3}}",
                "features: {text: query, ids: [1, user]}",
                "trials: {candidates: [vw, {grid: {seed: 1}}]}",
                "trials: {candidates: vw}",
                "aws: {cloudwatch: true}",
            )
        ),
        *(
            (line, False)
            for line in (
                "shedule: '@daily'",
                "split: 80",
                "gate: sometimes",
                "catalogue: [items.csv]",
                "sticky: always",
                "rewards: {wait: soon}",
                "rewards: {combine: median}",
                "learner: forest",
                "learner: {epsilon: 0.1}",
                "aws: {athena: {workgroup: x}}",
                "trials: {candidates: [{cpu: 1}]}",
            )
        ),
    ],
)
def test_the_schema_and_the_loader_agree(line, valid, tmp_path):
    (file := tmp_path / "x.yaml").write_text(f"name: x\nstore: x\n{line}")
    assert editor().is_valid(yaml.safe_load(file.read_text())) == valid
    with nullcontext() if valid else pytest.raises(ConfigError):
        Experiment.load(file)


def test_a_starter_names_a_schema_that_takes_it(tmp_path):
    config = init(tmp_path, "offers")[0]
    named = re.match(r"# yaml-language-server: \$schema=(.*)", config.read_text())[1]
    assert editor(config.parent / named).is_valid(yaml.safe_load(config.read_text()))


def test_each_key_in_a_table_exists_and_has_the_default_that_it_states():
    known, checked = list(fields(Experiment)), 0
    written = MANUAL.replace(PAGES["configuration.md"].read_text(), "")
    tables = re.findall(r"^\| Key(?: under `(\w+)`)? \| Default .*\n.*\n((?:\|.*\n)+)", written, re.M)
    for heading, rows in tables:
        for keys, defaults in re.findall(r"^\|(.*?)\|(.*?)\|", rows, re.M):
            paths = [f"{heading}.{key}".lstrip(".") for key in re.findall(r"`(.*?)`", keys)]
            assert set(paths) <= dict(known).keys()
            stated = re.findall(r"`(.*?)`", defaults)
            for path, value in zip(paths, stated, strict=False):
                candidates = [field for name, field in known if name == path]
                if re.sub(r"`.*?`|[, ]", "", defaults) == "" and value not in [f"{heading}.role"]:
                    given = value if value.startswith("@") else yaml.safe_load(value)
                    assert any(has_default(field, given) for field in candidates), (path, value)
                    checked += 1
    assert checked > 20


def has_default(field, given):
    return field.default == given or field.default == TypeAdapter(field.rebuild_annotation()).validate_python(
        given
    )


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", PAGES[name].read_text()):
        target = PAGES[name].parent / (file or name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("example", examples("yaml"), ids=lambda text: text.split(":")[0])
def test_each_yaml_example_is_a_valid_experiment(example, tmp_path):
    (file := tmp_path / "include/experiments/example.yaml").parent.mkdir(parents=True)
    file.write_text(example if "name:" in example[:5] else f"name: x\nstore: x\n{example}")
    assert Experiment.load(file).store.startswith((str(tmp_path), "gs://", "s3://"))
    assert editor().is_valid(yaml.safe_load(file.read_text()))


def test_each_command_example_has_known_options():
    lines = "".join(examples("sh")).replace("\\\n", " ").splitlines()
    calls = [shlex.split(line, comments=True) for line in lines if line.startswith("banditflow ")]
    assert len(calls) > 10
    for _, name, *arguments in calls:
        COMMANDS[name].make_parser(typer.Context(COMMANDS[name])).parse_args(arguments)


def test_the_example_dags_parse(parse, tmp_path, monkeypatch):
    config = tmp_path / "offers.yaml"
    config.write_text(examples("yaml", "README.md")[0])
    [folder, nightly], [hosted] = examples("python", "airflow.md"), examples("python", "installing.md")
    assert set(parse(folder.replace('"../include/experiments"', repr(str(tmp_path)))).dags) == {"offers"}
    batch = textwrap.indent(examples("python", "serving.md")[2], "    ")
    source = nightly + batch + hosted.replace('"experiments"', repr(str(tmp_path)))
    assert {name: len(dag.tasks) for name, dag in parse(source).dags.items()} == {"nightly": 4, "offers": 6}


def test_the_readmes_campaign_gives_an_order_to_its_customers_decision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("campaign.yaml").write_text(examples("yaml", "README.md")[-1])
    Path("customers.csv").write_text("unit_id,spend\nc1,7\nc2,14\n")
    command(*shlex.split(examples("sh", "README.md")[-1], comments=True)[1:])
    Path("orders").mkdir()
    Path("orders/today.csv").write_text(f"unit_id,timestamp,reward\nc2,{now().isoformat()},12.5\n")
    store = Store(Experiment.load("campaign.yaml"), SetClock(now() + timedelta(days=3)))
    span = Span(start=now() - timedelta(days=1), end=now())
    [joined] = join.run(store, JoinOptions(span, by_window=False))
    assert (joined.join.rows, joined.join.matched, joined.join.reward_sum) == (2, 1, 12.5)


def test_the_client_and_export_examples_run(rig, monkeypatch):
    rig.configure(actions=["a", "b", "banner"]).cycle(0)
    shown = []
    with in_thread(rig.store) as server:
        example = examples("python", "serving.md")[0].replace("http://127.0.0.1:8080", str(server.base_url))
        exec(example.replace("timeout=0.2", "timeout=60"), {"show": shown.append})
    assert [line["action"] for line in logged(rig, "decisions") if line.get("unit_id")] == shown

    monkeypatch.chdir(rig.folder)
    exec(examples("python", "serving.md")[1].replace("offers.yaml", rig.config.name), local := {})
    assert local["decision"].event_id in [line["event_id"] for line in logged(rig, "rewards")]
    command("export", rig.config, "--output", "model.tar.gz")
    contract, export = examples("python", "learners.md")
    assert contract in (ROOT / "include" / "learners" / "test_linear.py").read_text()
    exec(export, {})


@pytest.mark.slow
def test_the_routing_recipe_sends_only_hard_prompts_to_the_large_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (settings, _), code = (
        examples("yaml", "model-routing.md"),
        "".join(examples("python", "model-routing.md")),
    )
    for weight, for_hard in ((-20, "large"), (-100, "small")):
        Path("routing.yaml").write_text(settings.replace("-20", str(weight)))
        exec(code, local := {})
        right = [(task, "small") for task in local["EASY"]] + [(task, for_hard) for task in local["HARD"]]
        assert sum(local["routes"][route] for route in right) > 0.9 * local["routes"].total()


def test_the_simulation_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("offers.yaml").write_text(examples("yaml", "simulation.md")[0])
    exec(examples("python", "simulation.md")[0], local := {})
    assert local["result"].mean_reward > 0.8
    assert [path.name for path in tmp_path.iterdir()] == ["offers.yaml"]
