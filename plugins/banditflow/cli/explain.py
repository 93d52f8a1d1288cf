"""Commands that ask about a model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from banditflow.cli.charts import bar
from banditflow.cli.common import ConfigPath, Json, answer, model_option, open_store, table
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.tables.feature_summary import some_of

if TYPE_CHECKING:
    from banditflow.learners.base import Contexts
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
    from banditflow.steps import explain as why

    store = open_store(config)
    model = store.ledger.id_of(model, "--model")
    found = why.explain(store, model, None if observation is None else _situation(store, observation))
    answer(as_json, found, *_shown(found))


def compare(
    config: ConfigPath,
    other: Annotated[
        str, typer.Argument(metavar="OTHER", help="Another YAML file, or a model's number or id.")
    ],
    as_json: Json = False,
) -> None:
    """Estimate what other settings would gain on the same rows. Nothing is stored."""
    from banditflow.steps import explain as why

    store = open_store(config)
    if re.fullmatch(r"model-[0-9a-f]+|#?[0-9]+", other):
        model_id = store.ledger.model(other, "OTHER").id
        found = why.compare(store, model_id, model_id)
    else:
        found = why.compare(store, Experiment.load(other), Path(other).name)
    answer(as_json, found, found["sentence"])


def _situation(store: "Store", text: str) -> "Contexts":
    from banditflow.serving.requests import DecisionRequest, RequestError, parse_json, validated
    from banditflow.serving.resolved_request import contexts_of, resolve_request
    from banditflow.store.catalogues import items_in_use

    experiment = store.experiment.model_copy(update={"baseline": None})
    items = items_in_use(store)
    try:
        given = parse_json(text.encode(errors="replace"), "It")
        body = given if isinstance(given, dict) and "observation" in given else {"observation": given}
        return contexts_of([resolve_request(validated(DecisionRequest, body), experiment, items)])
    except RequestError as error:
        raise ConfigError(
            f"--observation: {str(error).rstrip('.')}. "
            'Write it like {"age": 41}, or {"observation": {"age": 41}, "actions": ["a", "b"]}.'
        ) from None


def _shown(found: dict[str, Any]) -> Iterator[RenderableType]:
    model = found["model_id"]
    if actions := found.get("actions"):
        yield "{} would choose {action} with probability {probability:.0%}.".format(model, **actions[0])
        rows = (
            (
                each["action"],
                f"{each['probability']:.1%}",
                None if each["expected_reward"] is None else f"{each['expected_reward']:.4g}",
                "; ".join(
                    f"{why['feature']} = {str(why['value'])[:30]} ({100 * why['effect']:+.0f} points)"
                    for why in each["reasons"]
                ),
            )
            for each in actions[:SHOWN]
        )
        yield table(["Action", "Probability", "Expected reward", "Main reasons"], rows)
        if found["unknown"]:
            yield f"No recent decision has {some_of(found['unknown'])}. Check the spelling."
        return
    if not (ranked := list(found["importances"].items())):
        yield f"The choices of {model} depend on no feature."
    else:
        yield f"The choices of {model} depend most on {ranked[0][0]}, by {found['rows']:,} recent decisions."
        yield table(
            ["Feature", "Importance", ""],
            ((name, f"{share:.0%}", bar(share, 20)) for name, share in ranked[:SHOWN]),
        )
    groups = (
        (
            each["who"],
            f"{each['share']:.0%}",
            ", ".join(f"{name} {share:.0%}" for name, share in each["actions"].items()),
        )
        for each in found["audiences"]
    )
    yield table(["Who", "Of the decisions", "Get"], groups)
