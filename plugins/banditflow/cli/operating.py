"""Serving, looking, and stepping in."""

from collections.abc import Iterator
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from rich.console import RenderableType

from banditflow.cli.common import (
    TIME_HELP,
    Commands,
    ConfigPath,
    Json,
    Reason,
    answer,
    open_store,
    request_owner,
    table,
)
from banditflow.times import Span, parse_span, show_time


def serve(
    config: ConfigPath,
    host: str = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default that of serving.url, or 8080.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes that answer requests.")] = 1,
) -> None:
    """Answer /decide and /reward, log both, and follow the ledger to each new model."""
    from banditflow.serving.process import serve as run

    url = open_store(config).experiment.serving.url
    run(config, host, port if port is not None else (url and urlsplit(url).port) or 8080, workers)


def status(config: ConfigPath, as_json: Json = False) -> None:
    """Show what is served and why, the latest windows, and anything that went wrong."""
    from banditflow.steps.status import status as read

    found = read(open_store(config))
    answer(as_json, found, *_shown(found))


def rollback(
    config: ConfigPath,
    to: Annotated[
        str | None, typer.Option(metavar="ID", help="An earlier live model, 'baseline' or 'uniform'.")
    ] = None,
    seen: Annotated[
        str | None, typer.Option("--from", metavar="ID", help="Change nothing unless this model is live.")
    ] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Go back to the previous model. No later run brings back this one or its descendants."""
    from banditflow.steps import deploy

    outcome = deploy.rollback(open_store(config), to, reason, request_owner(), seen=seen)
    answer(as_json, outcome.summary(), outcome.sentence)


def freeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Keep what is served as it is. Runs go on joining, training and judging."""
    _set_frozen(config, True, reason, as_json)


def unfreeze(config: ConfigPath, reason: Reason = "", as_json: Json = False) -> None:
    """Let runs deploy again."""
    _set_frozen(config, False, reason, as_json)


def exclude(
    config: ConfigPath,
    start: Annotated[str, typer.Option(help=TIME_HELP)],
    end: Annotated[str, typer.Option(help="The first instant that is not excluded.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let this range back in.")] = False,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Build and judge later models without a range of bad data."""
    from banditflow.steps import deploy

    sentence = deploy.exclude(open_store(config), parse_span(start, end), reason, undo=undo)
    answer(as_json, {"sentence": sentence}, sentence)


def _set_frozen(config: ConfigPath, frozen: bool, reason: str, as_json: bool) -> None:
    from banditflow.steps import deploy

    outcome = deploy.set_frozen(open_store(config), frozen, reason, request_owner())
    answer(as_json, outcome.summary(), outcome.sentence)


def _shown(found: dict[str, Any]) -> Iterator[RenderableType]:
    def span(item: dict[str, Any]) -> Span:
        return Span(start=item["start"], end=item["end"])

    yield "{experiment} serves {serving}. Revision {revision}, debt {debt:.1%}.".format_map(found)
    yield (
        f"Joined until {show_time(found['joined_until'])} UTC."
        if found["joined_until"]
        else "Nothing is joined yet."
    )
    if found["lift"]:
        yield found["lift"]["sentence"]
    for evaluation in found["evaluations"][-1:]:
        yield f"Last verdict: {evaluation['sentence']}"
    sections: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("Latest windows", "Window", "Rows", "Matched", "Mean reward"): [
            (span(each), each["rows"], each["matched"], f"{each['reward'] or 0:.4g}")
            for each in found["windows"]
        ],
        ("Imported history", "Import", "File", "Rows", "Mean reward"): [
            (each["id"], each["file"], each["rows"], f"{each['reward_sum'] / each['rows']:.4g}")
            for each in found["imports"][-10:]
        ],
        ("Latest changes", "Revision", "UTC", "Cause", "Serves"): [
            (
                each["revision"],
                show_time(each["at"]),
                each["cause"] + (f": {each['reason']}" if each["reason"] and each["cause"] != "gate" else ""),
                each["serving"],
            )
            for each in found["deployments"]
        ],
        ("Held back by health checks", "Window", "Finding"): [
            (span(each), " ".join(each["problems"].values())) for each in found["held_back"][-5:]
        ],
        ("Excluded", "Range", "Reason"): [(span(each), each["reason"]) for each in found["excluded"]],
        ("Jobs that are running, failed or stopped", "Job", "Started, UTC", "Outcome", "Why"): [
            (job["output"], show_time(job["started"]), job["outcome"], job["error"]) for job in found["jobs"]
        ],
    }
    for (title, *headings), rows in sections.items():
        if rows:
            yield from ("", table(headings, rows, title))


COMMANDS: Commands = [serve, status, rollback, freeze, unfreeze, exclude]
