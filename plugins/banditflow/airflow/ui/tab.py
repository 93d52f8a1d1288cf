"""The routes of the Learning tab, and of the list of experiments.

Airflow leaves a plugin's routes open, so its REST API is asked which DAGs the caller may read.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import httpx
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from plotly import __version__ as plotly_version
from plotly.offline import get_plotlyjs
from pydantic import ValidationError

from banditflow.airflow.connections import open_store
from banditflow.airflow.experiment_file import CONFIG_PARAM, DagExperiment
from banditflow.airflow.local_folders import local_folders, require_outside_checkout
from banditflow.airflow.variable_memory import VariableMemory
from banditflow.config.experiment import Experiment
from banditflow.config.section import resolve_location
from banditflow.errors import BanditflowError, ConfigError
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.report import page
from banditflow.report.buttons import TriggerableDag
from banditflow.report.entries import READER_THREADS, ListEntry
from banditflow.store.store import Store
from banditflow.times import now, show_times_in

MAX_DAGS = 1000
_REFUSALS = {
    401: "You are signed out.",
    403: "You may not read this DAG and its task instances, or your session has ended.",
    404: "Airflow has no such DAG.",
}
app = FastAPI(openapi_url=None)


@dataclass(frozen=True)
class VisibleExperiment:
    """An experiment in a DAG that the caller may read."""

    dag_id: str
    index: int  # among the DAG's experiments
    dag_file: str  # on the DAG processor's disk
    config: DagExperiment

    @property
    def file(self) -> Path:
        """The experiment's file, or else the DAG's. This machine may not have it."""
        return (
            Path(self.dag_file).parent / self.config.file if self.config.file else Path(self.dag_file)
        ).resolve()

    @property
    def identity(self) -> tuple[str, str]:
        """What is equal where several tasks or DAGs use one experiment."""
        if self.config.fault:
            return self.config.name or self.dag_id, self.config.fault
        return self.config.name, resolve_location(self.config.settings["store"], self.file.parent)

    @property
    def link(self) -> str:
        return f"{quote(self.dag_id, safe='')}?show={self.index}"


async def call_api(request: Request, route: str) -> Any:
    """Call Airflow's REST API with the caller's login. The request stays within this process."""
    login = [(name, value) for name, value in request.headers.raw if name in (b"authorization", b"cookie")]
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(request.scope["airflow"]), trust_env=False
    ) as client:
        answer = await client.get(f"http://localhost/api/v2/{route}", headers=login)
    if not answer.is_success:
        raise HTTPException(answer.status_code, answer.reason_phrase)
    return answer.json()


async def in_dag(request: Request, dag_id: str) -> list[VisibleExperiment]:
    """Return a DAG's experiments. Their settings come from the DAG, and never from the request."""
    return await _experiments_in(request, await call_api(request, _route(dag_id)))


async def in_all_dags(request: Request) -> tuple[list[VisibleExperiment], int]:
    """Return each experiment once, and how many DAGs were not searched. Untagged DAGs may have one too."""
    dags: dict[str, Any] = {}
    for query in ("tags=banditflow&", ""):
        offset, total = 0, 1
        while offset < min(total, MAX_DAGS):
            answer = await call_api(request, f"dags?{query}order_by=dag_id&limit=100&offset={offset}")
            dags |= {dag["dag_id"]: dag for dag in answer["dags"]}
            offset, total = offset + (len(answer["dags"]) or MAX_DAGS), answer["total_entries"]
    by_identity: dict[tuple[str, str], VisibleExperiment] = {}
    for dag in list(dags.values())[:MAX_DAGS]:
        try:
            for experiment in await _experiments_in(request, dag):
                by_identity.setdefault(experiment.identity, experiment)
        except HTTPException as error:
            if error.status_code not in (403, 404):  # not the caller's to read, or deleted meanwhile
                raise
    return list(by_identity.values()), max(total - MAX_DAGS, 0)


async def _experiments_in(request: Request, dag: dict[str, Any]) -> list[VisibleExperiment]:
    experiments: dict[tuple[str, str], VisibleExperiment] = {}
    for task in (await call_api(request, f"{_route(dag['dag_id'])}/tasks"))["tasks"]:
        if param := (task["params"] or {}).get(CONFIG_PARAM):
            try:
                config = DagExperiment.model_validate_json(param["value"])
            except ValidationError:
                config = DagExperiment(fault="The DAG processor has another release of banditflow.")
            experiment = VisibleExperiment(dag["dag_id"], len(experiments), dag["fileloc"], config)
            experiments.setdefault(experiment.identity, experiment)
    return list(experiments.values())


def _route(dag_id: str) -> str:
    return f"dags/{quote(dag_id, safe='').replace('.', '%2E')}"


_InDag = Annotated[list[VisibleExperiment], Depends(in_dag)]


async def triggerable(
    request: Request, dag_id: str, visible: _InDag, user: GetUserDep
) -> TriggerableDag | None:
    """Return the DAG, if the caller may trigger it and its form concerns one experiment only.

    This only decides whether buttons are shown. They call Airflow's API, which checks the right itself.
    """
    try:
        await run_in_threadpool(requires_access_dag("POST", DagAccessEntity.RUN, dag_id), request, user)
    except HTTPException:
        return None
    dag = await call_api(request, f"{_route(dag_id)}/details")
    if len(visible) != 1 or "rollback_from" not in (dag["params"] or {}):
        return None
    tasks = (await call_api(request, f"{_route(dag_id)}/tasks"))["tasks"]
    modules = [(task["class_ref"] or {}).get("module_path") or "" for task in tasks]
    return TriggerableDag(
        dag_id, dag["is_paused"], not all(name.startswith("banditflow.") for name in modules)
    )


@app.exception_handler(HTTPException)
def refused(request: Request, error: HTTPException) -> HTMLResponse:
    """Say in a page, and not in JSON, why Airflow refuses the caller."""
    text = _REFUSALS.get(error.status_code, f"Airflow answers {error.status_code}: {error.detail}.")
    home = request.scope["root_path"].removesuffix("/banditflow") + "/"
    return HTMLResponse(page.notice(text, home if error.status_code == 401 else ""), error.status_code)


@app.get("/experiments")
def experiments(
    readable: Annotated[tuple[list[VisibleExperiment], int], Depends(in_all_dags)],
) -> HTMLResponse:
    """List every experiment that the caller may read, worst first."""
    visible, unsearched = readable
    note = f"Only {MAX_DAGS:,} DAGs were searched, those tagged banditflow first." if unsearched else ""
    show_times_in("UTC")
    entries = sorted(_entries(visible, "dags/"), key=lambda entry: entry.rank)
    return HTMLResponse(page.overview(entries, now(), note, page.Navigation("../")))


@app.get("/dags/{dag_id}")
def learning(
    dag_id: str,
    visible: _InDag,
    dag: Annotated[TriggerableDag | None, Depends(triggerable)],
    show: int | None = None,
) -> HTMLResponse:
    """Show a DAG's experiment. Of several, list them and show the worst, or the one asked for."""
    if not visible:
        return HTMLResponse(
            page.notice("This DAG has no banditflow tasks, so there is nothing to show here.")
        )
    entries = _entries(visible) if visible[1:] else []
    others = sorted(entries, key=lambda entry: entry.rank)
    worst = visible[entries.index(others[0])] if entries else visible[0]
    shown = next((experiment for experiment in visible if experiment.index == show), worst)
    back = "" if show is None else "../experiments"
    navigation = page.Navigation("../../", quote(dag_id, safe="") + "/{}", others, back, dag)
    try:
        return HTMLResponse(page.render(_store_of(shown), f"../plotly.js?{plotly_version}", navigation))
    except (BanditflowError, OSError) as error:
        return HTMLResponse(page.unopened(_unopened(shown, error), navigation))


@app.get("/dags/{dag_id}/{output}")
def result(dag_id: str, output: str, visible: _InDag) -> HTMLResponse:
    """Show one join, model or evaluation of a DAG's experiments."""
    notice = f"No experiment of {dag_id} has a join, model or evaluation called {output}."
    for experiment in visible:
        try:
            if html := page.result(_store_of(experiment), output, f"../{experiment.link}"):
                return HTMLResponse(html)
        except (BanditflowError, OSError) as error:
            notice = str(error)
    return HTMLResponse(page.notice(notice))


@app.get("/plotly.js")
async def plotly(request: Request) -> Response:
    """Serve Plotly to a caller who is logged in."""
    await call_api(request, "dags?limit=1")
    return Response(
        get_plotlyjs(), media_type="text/javascript", headers={"Cache-Control": "private, max-age=31536000"}
    )


def _store_of(visible: VisibleExperiment) -> Store:
    """Open the store by the settings in the DAG. Neither the YAML file nor a worker's disk is needed."""
    if visible.config.fault:
        raise ConfigError(visible.config.fault)
    experiment = Experiment.parse(visible.config.settings, visible.file, {"base": visible.file.parent})
    for setting, path in local_folders(experiment):
        require_outside_checkout(setting, path, visible.dag_file)
    store = open_store(experiment)
    store.memory = VariableMemory(store, read_only=True)
    if not visible.file.exists():  # so a missing file says nothing about the workers
        if store.root.is_local and not store.root.exists():
            raise ConfigError(f"The store {store.root} is a folder that this machine does not have.")
        store.sees_catalogue = not experiment.catalogue or "://" in experiment.catalogue.file
    return store


def _unopened(experiment: VisibleExperiment, error: Exception, folder: str = "") -> ListEntry:
    """Return the line of an experiment that cannot be opened."""
    config, link = experiment.config, folder + experiment.link
    if config.fault and config.name:  # a fault that is not a file's has no name
        return ListEntry.of_broken_file(config.name, config.fault, link)
    advice = "" if config.fault else " The API server must be able to read the experiment's store."
    return ListEntry(config.name or experiment.dag_id, f"{str(error).rstrip('.')}.{advice}", link)


def _entries(visible: Sequence[VisibleExperiment], folder: str = "") -> list[ListEntry]:
    def entry(experiment: VisibleExperiment) -> ListEntry:
        try:
            return ListEntry.of(ExperimentSummary(_store_of(experiment)), folder + experiment.link)
        except (BanditflowError, OSError) as error:
            return _unopened(experiment, error, folder)

    with ThreadPoolExecutor(READER_THREADS) as pool:
        return list(pool.map(entry, visible))
