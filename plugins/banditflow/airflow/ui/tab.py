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
from banditflow.report import overview, page
from banditflow.store.store import Store
from banditflow.times import now, show_times_in

JUDGED_AT_ONCE = 8
app = FastAPI(openapi_url=None)
_InDag = Annotated[list[VisibleExperiment], Depends(in_dag)]


@app.get("/experiments")
def experiments(
    readable: Annotated[tuple[list[VisibleExperiment], int], Depends(everywhere)],
) -> HTMLResponse:
    found, unsearched = readable
    note = f"Only {MAX_DAGS:,} DAGs were searched, those tagged banditflow first." if unsearched else ""
    show_times_in("UTC")
    return HTMLResponse(page.overview(overview.worst_first(_lines(found, "dags/")), now(), note))


@app.get("/dags/{dag_id}")
def learning(dag_id: str, found: _InDag, show: int | None = None) -> HTMLResponse:
    """Of several experiments, a line for each, and the page of the worst or of the one asked for."""
    if not found:
        return HTMLResponse(
            page.notice("This DAG has no banditflow tasks, so there is nothing to show here.")
        )
    lines = _lines(found) if found[1:] else []
    others = overview.worst_first(lines)
    worst = found[lines.index(others[0])] if lines else found[0]
    shown = next((each for each in found if each.place == show), worst)
    back = "" if show is None else "../experiments"
    setting = page.Setting(quote(dag_id, safe="") + "/{}", others, back)
    try:
        return HTMLResponse(page.render(_opened(shown), f"../plotly.js?{plotly_version}", setting))
    except (BanditflowError, OSError) as error:
        return HTMLResponse(page.notice(_unreadable(shown, error), others))


@app.get("/dags/{dag_id}/{output}")
def result(dag_id: str, output: str, found: _InDag) -> HTMLResponse:
    notice = f"No experiment of {dag_id} has a join, model or evaluation called {output}."
    for each in found:
        try:
            if html := page.result(_opened(each), output, f"../{each.link}"):
                return HTMLResponse(html)
        except (BanditflowError, OSError) as error:
            notice = _unreadable(each, error)
    return HTMLResponse(page.notice(notice))


@app.get("/plotly.js")
async def plotly(request: Request) -> Response:
    await ask(request, "dags?limit=1")
    return Response(
        get_plotlyjs(), media_type="text/javascript", headers={"Cache-Control": "private, max-age=31536000"}
    )


def _opened(found: VisibleExperiment) -> Store:
    if not found.config:
        raise ConfigError("This DAG names no fixed experiment file. Use `banditflow report CONFIG`.")
    return open_store(Experiment.load(found.config))


def _unreadable(found: VisibleExperiment, error: Exception) -> str:
    need = " The API server must be able to read the experiment's file and its store."
    return f"{str(error).rstrip('.')}.{need if found.config else ''}"


def _lines(found: Sequence[VisibleExperiment], folder: str = "") -> list[overview.Line]:
    def line(each: VisibleExperiment) -> overview.Line:
        try:
            return overview.line(_opened(each), folder + each.link)
        except (BanditflowError, OSError) as error:
            name = name_in(Path(each.config)) if each.config and Path(each.config).is_file() else each.dag_id
            return overview.Line(name, folder + each.link, "unknown", _unreadable(each, error))

    with ThreadPoolExecutor(JUDGED_AT_ONCE) as pool:
        return list(pool.map(line, found))
