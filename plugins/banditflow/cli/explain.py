"""The commands `explain` and `compare`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from banditflow.cli.charts import bar
from banditflow.cli.common import ConfigPath, Json, model_option, open_store, print_result, table
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.formatting import format_number, truncated_list

if TYPE_CHECKING:
    from banditflow.learners.base import Contexts
    from banditflow.learners.policy import Policy
    from banditflow.store.store import Store

SHOWN = 10


def explain(
    config: ConfigPath,
    model: Annotated[
        str | None, model_option("The model to explain; by default the live one, or else the newest.")
    ] = None,
    observation: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Explain one request: its features, or a whole body of /decide."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which features a model's choices depend on, and who gets which action."""
    from banditflow.steps import explain as step

    store = open_store(config)
    model = store.ledger.id_of(model, "--model")
    result = step.explain(store, model, None if observation is None else _parse_request(store, observation))
    print_result(as_json, result, *(_show_model(result) if observation is None else _show_request(result)))


def compare(
    config: ConfigPath,
    others: Annotated[
        list[str], typer.Argument(metavar="OTHER...", help="Other YAML files; or models, by number or id.")
    ],
    as_json: Json = False,
) -> None:
    """Rank other settings, or other models, by what they would gain on the same rows. Nothing is stored."""
    from banditflow.steps import explain as step
    from banditflow.store.ledger.state import number_in

    store = open_store(config)
    models = [name for name in others if re.fullmatch("model-[0-9a-f]+", name) or number_in(name) is not None]
    if files := [other for other in others if other not in models]:
        if models:
            raise ConfigError(
                f"{files[0]} is a file, and {models[0]} a model. Give only files, or only models."
            )
        names = [Path(file).name for file in files]
        names = names if len(set(names)) == len(set(files)) else files
        ranking = step.compare(store, dict(zip(names, map(Experiment.load, files), strict=True)))
    else:
        ids = [store.ledger.model(model, "OTHER").id for model in models]
        ranking = step.compare(store, dict(zip(ids, ids, strict=True)))
    lines = [f"{rank}. {entry['sentence']}" for rank, entry in enumerate(ranking, 1)]
    caution = "The first of several tends to look better than it is. The gate will judge it on new rows."
    print_result(
        as_json,
        ranking[0] | {"ranking": ranking},
        *([*lines, caution] if lines[1:] else [ranking[0]["sentence"]]),
    )


def _parse_request(store: "Store", text: str) -> Callable[["Policy"], "Contexts"]:
    from banditflow.serving.requests import DecisionRequest, RequestError, parse_json, validated
    from banditflow.serving.resolved_request import resolve_request
    from banditflow.store.catalogues import items_in_use

    experiment = store.experiment.model_copy(update={"baseline": None})  # so it needs no baseline_action
    items = items_in_use(store)
    try:
        parsed = parse_json(text.encode(errors="replace"), "It")
        body = parsed if isinstance(parsed, dict) and "observation" in parsed else {"observation": parsed}
        resolved = resolve_request(validated(DecisionRequest, body), experiment, items)
    except RequestError as error:
        raise ConfigError(
            f"--observation: {str(error).rstrip('.')}. "
            'Write it like {"age": 41}, or {"observation": {"age": 41}, "actions": ["a", "b"]}.'
        ) from None
    if resolved.is_empty:
        raise ConfigError("--observation: catalogue.where and exclude leave none of its items. Offer others.")
    return resolved.contexts_for


def _show_request(result: dict[str, Any]) -> Iterator[RenderableType]:
    best, rows = result["actions"][0], []
    yield f"{result['model_id']} would choose {best['action']} with probability {best['probability']:.0%}."
    for action in result["actions"][:SHOWN]:
        expected = action["expected_reward"]
        reward = None if expected is None else format_number(expected, digits=4, padded=True)
        reasons = "; ".join(
            f"{reason['feature']} = {str(reason['value'])[:30]} ({100 * reason['effect']:+.0f} points)"
            for reason in action["reasons"]
        )
        rows.append((action["action"], f"{action['probability']:.1%}", reward, reasons))
    yield table(["Action", "Probability", "Expected reward", "Main reasons"], rows)
    if result["unknown"]:
        yield f"No recent decision has {truncated_list(result['unknown'])}. Check the spelling."


def _show_model(result: dict[str, Any]) -> Iterator[RenderableType]:
    model, audiences = result["model_id"], []
    if ranked := list(result["importances"].items()):
        yield f"The choices of {model} depend most on {ranked[0][0]}, by {result['rows']:,} recent decisions."
        rows = [(name, f"{share:.0%}", bar(share, 20)) for name, share in ranked[:SHOWN]]
        yield table(["Feature", "Importance", ""], rows)
    else:
        yield f"The choices of {model} depend on no feature."
    for audience in result["audiences"]:
        actions = ", ".join(f"{name} {share:.0%}" for name, share in audience["actions"].items())
        audiences.append((audience["who"], f"{audience['share']:.0%}", actions))
    yield ""
    yield table(["Segment", "Share", "Actions"], audiences)
