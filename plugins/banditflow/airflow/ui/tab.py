"""The Learning tab's routes. Airflow leaves them open, so each asks its REST API with the caller's login."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import httpx
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from plotly import __version__ as plotly_version
from plotly.offline import get_plotlyjs

from banditflow.airflow.connections import open_store
from banditflow.airflow.operators.common import CONFIG_PARAM
from banditflow.config.experiment import Experiment
from banditflow.errors import BanditflowError
from banditflow.report import page
from banditflow.store.store import Store

app = FastAPI(openapi_url=None)


async def _ask(request: Request, route: str) -> Any:
    """Within this process: no request leaves it."""
    login = [(name, value) for name, value in request.headers.raw if name in (b"authorization", b"cookie")]
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(request.scope["airflow"]), trust_env=False
    ) as client:
        answer = await client.get(f"http://localhost/api/v2/{route}", headers=login)
    if not answer.is_success:
        raise HTTPException(answer.status_code, answer.reason_phrase)
    return answer.json()


async def _config(request: Request, dag_id: str) -> str | None:
    """The experiment is found through the DAG that the caller may read, never through the request."""
    route = f"dags/{quote(dag_id, safe='').replace('.', '%2E')}"
    folder = Path((await _ask(request, route))["fileloc"]).parent
    for task in (await _ask(request, f"{route}/tasks"))["tasks"]:
        if param := (task["params"] or {}).get(CONFIG_PARAM):
            return str(folder / param["value"])
    return None


_Config = Annotated[str | None, Depends(_config)]


@app.get("/dags/{dag_id}")
def learning(dag_id: str, config: _Config) -> HTMLResponse:
    return _about(config, lambda store: page.render(store, f"../plotly.js?{plotly_version}", linked=dag_id))


@app.get("/dags/{dag_id}/{output}")
def result(dag_id: str, output: str, config: _Config) -> HTMLResponse:
    return _about(config, lambda store: page.result(store, output, linked=dag_id))


@app.get("/plotly.js")
async def plotly(request: Request) -> Response:
    await _ask(request, "dags?limit=1")
    return Response(
        get_plotlyjs(), media_type="text/javascript", headers={"Cache-Control": "private, max-age=31536000"}
    )


def _about(config: str | None, render: Callable[[Store], str]) -> HTMLResponse:
    if not config:
        notice = "This DAG has no banditflow tasks, so there is nothing to show here."
    elif "{{" in config or not config.lower().endswith((".yaml", ".yml")):
        notice = "This DAG names no fixed experiment file. Use `banditflow report CONFIG`."
    else:
        try:
            return HTMLResponse(render(open_store(Experiment.load(config))))
        except (BanditflowError, OSError) as error:
            notice = f"The API server must be able to read the experiment and its store. {error}"
    return HTMLResponse(page.notice(notice))
