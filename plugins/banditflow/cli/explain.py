"""The commands `explain` and `compare`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from banditflow.cli.charts import bar
from banditflow.cli.common import ConfigPath, Json, answer, model_option, open_store, table
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.tables.feature_summary import truncated_list

if TYPE_CHECKING:
    from banditflow.learners.base import Contexts
    from banditflow.learners.policy import Policy
    from banditflow.store.store import Store

SHOWN = 10


def explain(
    config: ConfigPath,
    model: Annotated[str | None, model_option("By default the live model, or else the newest.")] = None,
    observation: Annotated[
        str | None, typer.Option(metavar="JSON", help="Features, or a whole body of /decide.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say which features a model's choices depend on, and who gets which action."""
    from banditflow.steps import explain as step

    store = open_store(config)
    model = store.ledger.id_of(model, "--model")
    result = step.explain(store, model, None if observation is None else _parse_request(store, observation))
    answer(as_json, result, *(_show_model(result) if observation is None else _show_request(result)))


def compare(
    config: ConfigPath,
    other: Annotated[
        str, typer.Argument(metavar="OTHER", help="Another YAML file, or a model's number or id.")
    ],
    as_json: Json = False,
) -> None:
    """Estimate what other settings, or another model, would gain on the same rows. Nothing is stored."""
    from banditflow.steps import explain as step

    store = open_store(config)
    if re.fullmatch(r"model-[0-9a-f]+|#?[0-9]+", other):
        model_id = store.ledger.model(other, "OTHER").id
        result = step.compare(store, model_id, name=model_id)
    else:
        result = step.compare(store, Experiment.load(other), Path(other).name)
    answer(as_json, result, result["sentence"])


def _parse_request(store: "Store", text: str) -> Callable[["Policy"], "Contexts"]:
    from banditflow.serving.requests import DecisionRequest, RequestError, parse_json, validated
    from banditflow.serving.resolved_request import contexts_of, resolve_request
    from banditflow.store.catalogues import items_in_use

    experiment = store.experiment.model_copy(
        update={"baseline": None}
    )  # so that no baseline_action is needed
    items = items_in_use(store)
    try:
        parsed = parse_json(text.encode(errors="replace"), "It")
        body = parsed if isinstance(parsed, dict) and "observation" in parsed else {"observation": parsed}
        request = resolve_request(validated(DecisionRequest, body), experiment, items)
    except RequestError as error:
        raise ConfigError(
            f"--observation: {str(error).rstrip('.')}. "
            'Write it like {"age": 41}, or {"observation": {"age": 41}, "actions": ["a", "b"]}.'
        ) from None
    if request.is_empty:
        raise ConfigError("--observation: catalogue.where and exclude leave none of its items. Offer others.")
    return lambda policy: contexts_of(
        [request.shortlisted(policy, request.observation, 0) if request.whole else request]
    )


def _show_request(result: dict[str, Any]) -> Iterator[RenderableType]:
    best, rows = result["actions"][0], []
    yield f"{result['model_id']} would choose {best['action']} with probability {best['probability']:.0%}."
    for action in result["actions"][:SHOWN]:
        reward = None if action["expected_reward"] is None else f"{action['expected_reward']:.4g}"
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
    yield table(["Segment", "Share", "Actions"], audiences)
