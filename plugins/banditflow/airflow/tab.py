"""The Learning tab's routes. Airflow leaves a plugin's routes open, so each asks for its login."""

from collections.abc import Callable
from pathlib import Path

from airflow.api_fastapi.core_api.security import get_user, requires_access_dag
from airflow.models.serialized_dag import SerializedDagModel
from fastapi import Depends, FastAPI, Response
from fastapi.responses import HTMLResponse
from plotly import __version__ as plotly_version
from plotly.offline import get_plotlyjs

from banditflow.airflow.reach import open_store
from banditflow.errors import BanditflowError
from banditflow.experiment import Experiment
from banditflow.report import page
from banditflow.store.store import Store

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])


@app.get("/dags/{dag_id}", dependencies=[Depends(requires_access_dag("GET"))])
def learning(dag_id: str) -> HTMLResponse:
    return _about(dag_id, lambda store: page.render(store, f"../plotly.js?{plotly_version}", linked=dag_id))


@app.get("/dags/{dag_id}/{output}", dependencies=[Depends(requires_access_dag("GET"))])
def result(dag_id: str, output: str) -> HTMLResponse:
    return _about(dag_id, lambda store: page.result(store, output, linked=dag_id))


@app.get("/plotly.js")
def plotly() -> Response:
    return Response(
        get_plotlyjs(), media_type="text/javascript", headers={"Cache-Control": "private, max-age=31536000"}
    )


def _about(dag_id: str, render: Callable[[Store], str]) -> HTMLResponse:
    """The experiment is found through the DAG whose permission was checked, never through the request."""
    config = next(iter(_configs(dag_id)), None)
    if not config:
        return HTMLResponse(
            page.notice(f"{dag_id} has no banditflow tasks, so there is nothing to show here.")
        )
    if "{{" in config or not config.lower().endswith((".yaml", ".yml")):
        return HTMLResponse(
            page.notice("This DAG names no fixed experiment file. Use `banditflow report CONFIG`.")
        )
    try:
        return HTMLResponse(render(open_store(Experiment.load(config))))
    except (BanditflowError, OSError) as error:
        return HTMLResponse(
            page.notice(f"The API server must be able to read the experiment and its store. {error}")
        )


def _configs(dag_id: str) -> list[str]:
    """The `config` of each of the DAG's banditflow tasks."""
    serialized = SerializedDagModel.get(dag_id)
    if not serialized or not serialized.data:
        return []
    dag = serialized.data["dag"]
    return [
        str(Path(dag["fileloc"]).parent / task["config"])
        for task in (each["__var"] for each in dag["tasks"])
        if task.get("_task_module", "").startswith("banditflow.") and isinstance(task.get("config"), str)
    ]
