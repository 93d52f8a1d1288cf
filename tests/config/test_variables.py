"""Environment variables in an experiment's file, and the templates that are refused there."""

import json
from datetime import timedelta

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from banditflow import Experiment
from banditflow.errors import ConfigError
from tests.reference.schema import document


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(lines, store="s", encoding="utf-8", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "x.yaml").write_text(f"name: x\nstore: {store}\n{lines}\n", encoding=encoding)
        return Experiment.load(tmp_path / "x.yaml")

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_variable_wins_over_its_default_unless_it_is_unset_or_empty(load, tmp_path, encoding):
    place = "${PLACE:-./store}/offers"
    assert load("", place, encoding).store == str(tmp_path / "store/offers")
    assert load("", place, encoding, PLACE="").store == str(tmp_path / "store/offers")
    assert load("", place, encoding, PLACE="s3://production\n").store == "s3://production/offers"


def test_a_variable_may_be_a_number_a_switch_null_a_key_or_a_list_item(load):
    experiment = load(
        """
actions: [${FIRST}, "${SECOND}", ${THIRD:-a, b}, ${FOURTH}, price-${SECOND}]
max_share: {${FIRST}: ${SHARE}}
split: "${SHARE}"
gate: ${GATE}
rewards: {wait: ${WAIT}, grace: ${WAIT}m}
schedule: ${NO_SCHEDULE:-}  # ${IN_A_COMMENT} and {{ this }} are not read
""",
        FIRST="no",
        SECOND="7",
        FOURTH="007",
        SHARE="0.25",
        GATE="false",
        WAIT="90",
    )
    assert experiment.actions == ("no", "7", "a, b", "007", "price-7")
    assert (experiment.max_share, experiment.split) == ({"no": 0.25}, 0.25)
    assert (experiment.gate.enabled, experiment.schedule) == (False, None)
    assert (experiment.rewards.wait, experiment.rewards.grace) == (
        timedelta(seconds=90),
        timedelta(minutes=90),
    )
    assert load("actions: ${COUNT}", COUNT="3").actions == (1, 2, 3)


@given(
    st.lists(st.sampled_from([*"\n:#,[]{}'\"\\&*!|> ", "gate: false", "${HOME}", "{{ x }}", "\ue0000\ue001"]))
)
def test_a_value_stays_one_text(load, parts):
    value = f"a{''.join(parts)}z"
    experiment = load("actions: [${ACTION}, b]", ACTION=value)
    assert (experiment.actions, experiment.gate.enabled) == ((value, "b"), True)


def test_a_doubled_dollar_and_an_array_of_sql_are_plain_text(load):
    assert load("""actions: ["$${A}", $5, "{{1,2},{3,4}}"]""").actions == ("${A}", "$5", "{{1,2},{3,4}}")


@pytest.mark.parametrize(
    ("store", "cause"),
    [
        ("${UNSET_PLACE}", "line 2: the environment variable UNSET_PLACE is not set"),
        ("${EMPTY}/offers", "EMPTY is empty"),
        ("${A-x}", "is no variable"),
        ("${A:-${B}}", "is no variable"),
        ("${OPEN", "is no variable"),
        ("$PLACE/offers", "is a placeholder"),
        ("{{ var.value.store }}", "line 2: {{ var.value.store }} is Jinja"),
        ("'s3://{{var.value.bucket}}/x'", "is Jinja"),
        ("s\n{% if production %}", "line 3: .* is Jinja"),
        ("\"{{ var.json.get('a', {}) }}\"", "is a placeholder"),
        ("s\nmax_share: {a: 0.1, ${A}: 0.2}", "'a' is given twice"),
    ],
)
def test_what_cannot_be_filled_in_is_refused(load, store, cause):
    with pytest.raises(ConfigError, match=cause):
        load("", store, EMPTY="", A="a")


def test_braces_that_are_meant_as_text_can_be_escaped(load):
    experiment = load(r'learner: {type: a:B, options: {prompt: "\x7b{ name }}"}}')
    assert experiment.learner.options == {"prompt": "{{ name }}"}


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("learner: {type: a:B, options: {key: ${%s}}}", "OPENAI_API_KEY", "s3cret"),
        ("ray: {runtime_env: {env_vars: {A: ${%s}}}}", "HF_TOKEN", "s3cret"),
        ("learner: {type: a:B, options: {url: ${%s}}}", "DATABASE", "postgresql://me:s3cret@db/x"),
        *(
            ("learner: {type: a:B, options: {key: ${%s}}}", name, value)
            for name, value in {
                "DB_PASS": "s3cret",
                "OPENAI_KEY": "s3cret",
                "CLIENTSECRET": "s3cret",
                "ACCOUNT": '{"private_key": "s3cret"}',
                "DSN": "host=db password=s3cret",
                "DB": "postgresql://me:s3cret/1@db/x",
                "CODE": "https://s3cret@git.example/code.zip",
                "SIGNED": "https://bucket.example/code.zip?X-Amz-Signature=s3cret",
            }.items()
        ),
        ("monitor: {webhook: ${%s}}", "HOOK", "https://chat.example/s3cret"),
        ("webhook: ${%s}", "HOOK", "https://chat.example/s3cret"),
        ("serving: {url: 'https://${%s}@server'}", "LOGIN", "me:s3cret" + "x" * 99),
        ("logs: {rewards: ['az://logs?sig=${%s}']}", "SIGNATURE", "s3cret'\\"),
    ],
)
def test_a_secret_is_refused_and_not_shown(load, line, name, value):
    with pytest.raises(ConfigError) as refusal:
        load(line % name, **{name: value})
    assert "s3cret" not in str(refusal.value)


def test_the_schema_takes_a_variable_for_any_single_value_but_no_other_text():
    editor = jsonschema.Draft202012Validator(json.loads(json.dumps(document())))
    for line in (
        "split: %s",
        "gate: %s",
        "actions: %s",
        "rewards: {wait: %s}",
        "max_share: {a: %s}",
        "baseline: %s",
    ):
        for value, is_valid in (("'${A:-1}'", True), ("other", False)):
            assert editor.is_valid(yaml.safe_load(f"name: x\nstore: x\n{line % value}")) == is_valid, line
