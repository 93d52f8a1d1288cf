"""The public names are documented, and rest on nothing private in Airflow."""

import ast
import inspect
from pathlib import Path

import pytest

import banditflow
from tests.promises.surface import is_task, members, parameters, project_classes

PUBLIC_IN_AIRFLOW = {
    "airflow.dag_processing.dagbag",
    "airflow.plugins_manager",
    "airflow.providers.amazon.aws.hooks.base_aws",
    "airflow.providers.common.compat.openlineage.facet",
    "airflow.providers.common.compat.sdk",
    "airflow.providers.common.sql.hooks.sql",
    "airflow.providers.openlineage.extractors",
    "airflow.providers.standard.operators.hitl",
    "airflow.providers.standard.triggers.hitl",
    "airflow.providers.standard.triggers.temporal",
    "airflow.sdk",
    "airflow.sdk.exceptions",
    "airflow.triggers.base",
}
# Not public. The tab asks these whether to show its buttons, since no route says who may trigger a DAG.
RIGHTS_IN_AIRFLOW = {
    "airflow.api_fastapi.auth.managers.models.resource_details",
    "airflow.api_fastapi.core_api.security",
}


def undocumented(function, doc):
    names = [parameter.name for parameter in parameters(function) if parameter.name != "kwargs"]
    return [name for name in names if f":param {name}:" not in doc and f"`{name}`" not in doc]


@pytest.mark.parametrize("name", banditflow.__all__)
def test_every_public_argument_is_documented(name):
    thing = getattr(banditflow, name)
    assert thing.__doc__
    if is_task(thing):
        assert ":param config:" in thing.__doc__
        docs = "".join(base.__doc__ or "" for base in project_classes(thing))
        for base in project_classes(thing):
            assert undocumented(base.__init__, thing.__doc__ if base is thing else docs) == []
    elif name not in ("BanditflowError", "Encoder"):
        assert undocumented(thing, thing.__doc__) == []
    for member in members(name, thing) if inspect.isclass(thing) else ():
        if callable(method := getattr(thing, member)):
            assert undocumented(method, inspect.getdoc(method) or "") == [], member


def test_only_public_parts_of_airflow_are_imported():
    # These two set up the Airflow that `up` starts, and no user's Airflow imports them.
    paths = Path(banditflow.__file__).parent.rglob("*.py")
    of_up = ("demo/preloaded_airflow.py", "demo/task_logs.py")
    trees = (ast.parse(path.read_text()) for path in paths if not path.as_posix().endswith(of_up))
    imported = {
        getattr(node, "module", None) or alias.name
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    of_airflow = {name for name in imported if name.partition(".")[0] == "airflow"}
    assert of_airflow == PUBLIC_IN_AIRFLOW | RIGHTS_IN_AIRFLOW
