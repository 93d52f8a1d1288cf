"""The experiments that a caller may read. Airflow leaves our routes open, so its REST API is asked."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from fastapi import HTTPException, Request

from banditflow.airflow.operators.base import CONFIG_PARAM

MAX_DAGS = 1000


@dataclass(frozen=True)
class VisibleExperiment:
    """An experiment in a DAG that the caller may read."""

    dag_id: str
    place: int  # among the DAG's experiments
    config: str | None  # none if the DAG names no fixed file

    @property
    def link(self) -> str:
        return f"{quote(self.dag_id, safe='')}?show={self.place}"


async def ask(request: Request, route: str) -> Any:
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
    """Return a DAG's experiments. Their files come from the DAG, and never from the request."""
    return await _in(request, await ask(request, _route(dag_id)))


async def everywhere(request: Request) -> tuple[list[VisibleExperiment], int]:
    """Return each experiment once, and how many DAGs were not searched. Untagged DAGs may have one too."""
    dags: dict[str, Any] = {}
    for query in ("tags=banditflow&", ""):
        offset, total = 0, 1
        while offset < min(total, MAX_DAGS):
            answer = await ask(request, f"dags?{query}order_by=dag_id&limit=100&offset={offset}")
            dags |= {dag["dag_id"]: dag for dag in answer["dags"]}
            offset, total = offset + (len(answer["dags"]) or MAX_DAGS), answer["total_entries"]
    by_file: dict[str, VisibleExperiment] = {}
    for dag in list(dags.values())[:MAX_DAGS]:
        try:
            for experiment in await _in(request, dag):
                by_file.setdefault(experiment.config or experiment.dag_id, experiment)
        except HTTPException as error:
            if error.status_code not in (403, 404):  # not the caller's to read, or deleted meanwhile
                raise
    return list(by_file.values()), max(total - MAX_DAGS, 0)


async def _in(request: Request, dag: dict[str, Any]) -> list[VisibleExperiment]:
    configs: dict[str | None, None] = {}
    for task in (await ask(request, f"{_route(dag['dag_id'])}/tasks"))["tasks"]:
        named = str((task["params"] or {}).get(CONFIG_PARAM, {}).get("value", ""))
        if "{{" not in named and named.lower().endswith((".yaml", ".yml")):
            configs[os.path.realpath(Path(dag["fileloc"]).parent / named)] = None
        elif named or (not task["is_mapped"] and _needs_config(task)):
            configs[None] = None
    return [VisibleExperiment(dag["dag_id"], place, config) for place, config in enumerate(configs)]


def _needs_config(task: dict[str, Any]) -> bool:
    """Return whether this is a banditflow task that should name a file, which `approve` does not."""
    module = str((task["class_ref"] or {}).get("module_path"))
    return module.startswith("banditflow.") and module != "banditflow.airflow.operators.approve"


def _route(dag_id: str) -> str:
    return f"dags/{quote(dag_id, safe='').replace('.', '%2E')}"
