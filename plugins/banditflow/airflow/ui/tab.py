"""The routes of the Learning tab, and of the list of experiments."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from plotly import __version__ as plotly_version
from plotly.offline import get_plotlyjs

from banditflow.airflow.connections import open_store
from banditflow.airflow.ui.experiments import MAX_DAGS, VisibleExperiment, ask, everywhere, in_dag
from banditflow.config.experiment import Experiment, name_in
from banditflow.errors import BanditflowError, ConfigError
from banditflow.report import page
from banditflow.store.store import Store
from banditflow.times import now, show_times_in

JUDGED_AT_ONCE = 8
app = FastAPI(openapi_url=None)
_InDag = Annotated[list[VisibleExperiment], Depends(in_dag)]


@app.get("/experiments")
def experiments(
    readable: Annotated[tuple[list[VisibleExperiment], int], Depends(everywhere)],
) -> HTMLResponse:
    """List every experiment that the caller may read, worst first."""
    visible, unsearched = readable
    note = f"Only {MAX_DAGS:,} DAGs were searched, those tagged banditflow first." if unsearched else ""
    show_times_in("UTC")
    return HTMLResponse(
        page.overview(sorted(_entries(visible, "dags/"), key=lambda entry: entry.rank), now(), note)
    )


@app.get("/dags/{dag_id}")
def learning(dag_id: str, visible: _InDag, show: int | None = None) -> HTMLResponse:
    """Show a DAG's experiment. Of several, list them and show the worst, or the one asked for."""
    if not visible:
        return HTMLResponse(
            page.notice("This DAG has no banditflow tasks, so there is nothing to show here.")
        )
    entries = _entries(visible) if visible[1:] else []
    others = sorted(entries, key=lambda entry: entry.rank)
    worst = visible[entries.index(others[0])] if entries else visible[0]
    shown = next((experiment for experiment in visible if experiment.place == show), worst)
    back = "" if show is None else "../experiments"
    navigation = page.Navigation(quote(dag_id, safe="") + "/{}", others, back)
    try:
        return HTMLResponse(page.render(_opened(shown), f"../plotly.js?{plotly_version}", navigation))
    except (BanditflowError, OSError) as error:
        return HTMLResponse(page.notice(_unreadable(shown, error), others))


@app.get("/dags/{dag_id}/{output}")
def result(dag_id: str, output: str, visible: _InDag) -> HTMLResponse:
    """Show one join, model or evaluation of a DAG's experiments."""
    notice = f"No experiment of {dag_id} has a join, model or evaluation called {output}."
    for experiment in visible:
        try:
            if html := page.result(_opened(experiment), output, f"../{experiment.link}"):
                return HTMLResponse(html)
        except (BanditflowError, OSError) as error:
            notice = _unreadable(experiment, error)
    return HTMLResponse(page.notice(notice))


@app.get("/plotly.js")
async def plotly(request: Request) -> Response:
    """Serve Plotly to a caller who is logged in."""
    await ask(request, "dags?limit=1")
    return Response(
        get_plotlyjs(), media_type="text/javascript", headers={"Cache-Control": "private, max-age=31536000"}
    )


def _opened(experiment: VisibleExperiment) -> Store:
    if not experiment.config:
        raise ConfigError("This DAG names no fixed experiment file. Use `banditflow report CONFIG`.")
    return open_store(Experiment.load(experiment.config))


def _unreadable(experiment: VisibleExperiment, error: Exception) -> str:
    need = " The API server must be able to read the experiment's file and its store."
    return f"{str(error).rstrip('.')}.{need if experiment.config else ''}"


def _entries(visible: Sequence[VisibleExperiment], folder: str = "") -> list[page.ListEntry]:
    def entry(experiment: VisibleExperiment) -> page.ListEntry:
        try:
            return page.ListEntry.of(_opened(experiment), folder + experiment.link)
        except (BanditflowError, OSError) as error:
            name = (
                name_in(Path(experiment.config))
                if experiment.config and Path(experiment.config).is_file()
                else experiment.dag_id
            )
            return page.ListEntry(name, folder + experiment.link, _unreadable(experiment, error))

    with ThreadPoolExecutor(JUDGED_AT_ONCE) as pool:
        return list(pool.map(entry, visible))
