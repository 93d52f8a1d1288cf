"""The OpenAPI document. The routes parse their own bodies, for speed, so it is put together here."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from banditflow.config.experiment import Experiment
from banditflow.serving.requests import MAX_BATCH, MAX_REPORTED_KEYS, DecisionRequest, RewardRequest
from banditflow.serving.sagemaker_protocol import CSV, JSON, JSON_LINES

_Json = dict[str, Any]
_REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The server has a token, and the request lacks it.",
    "403": "A browser sent it for another site's page.",
    "413": "The request is too large.",
    "422": "A field is wrong; the message names it.",
    "503": "The spool is full, or the database of sticky actions is unavailable. Fall back.",
}


class _Answer(BaseModel):
    ignored: list[str] = Field(
        default_factory=list,
        max_length=MAX_REPORTED_KEYS,
        description="The request's unknown keys, if it had any.",
    )


class Place(BaseModel):
    """An action, with the probability with which it was chosen."""

    action: str | int
    action_prob: float


class DecisionResponse(_Answer):
    """The answer to a request for an action."""

    model_config = ConfigDict(title="Decision")
    action: str | int | None = Field(description="Null only beside an empty slate.")
    action_prob: float | None = Field(description="Null only beside an empty slate.")
    event_id: str
    model_id: str | None
    slate: list[Place] = Field(default_factory=list, description="With slots: each place, the best first.")
    passed_over: list[str | int] = Field(
        default_factory=list,
        description="Offered ids that are not in the catalogue, fail its rules, or were excluded.",
    )
    held_until: float | None = Field(
        None, description="With sticky: when the unit's action ends, in Unix time."
    )
    repeat_of: str | None = Field(None, description="With sticky: the earlier event that chose the action.")
    has_catalogue: bool = Field(
        False, description="With sticky: true if the actions are the items of a catalogue."
    )


class Receipt(_Answer):
    """The answer to a reward."""

    status: str


class ServingInfo(BaseModel):
    """The deployment that the server has loaded."""

    model_config = ConfigDict(title="Served")
    experiment: str
    model_id: str | None
    revision: int
    canary: dict[str, Any] | None
    catalogue_version: str | None = None


class RefusedItem(BaseModel):
    """A reward in an array that was not logged."""

    index: int = Field(description="Its place in the array, from 0.")
    detail: str


class Refusal(BaseModel):
    """Why a request was refused."""

    detail: str
    refused: list[RefusedItem] = Field(
        default_factory=list, description="Of an array of rewards, the only ones that were not logged."
    )
    logged: int = Field(0, description="How many of its other rewards were logged.")


def document(experiment: Experiment) -> _Json:
    """Return the document. Its schemas are named by their titles, which generated clients depend on."""
    shapes = (DecisionRequest, RewardRequest, DecisionResponse, Receipt, ServingInfo, Refusal)
    _, schemas = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template="#/components/schemas/{model}"
    )
    text = {"schema": {"type": "string"}}
    invocation = {"anyOf": [_ref(DecisionRequest), _ref(RewardRequest), {"type": "object"}]}
    return {
        "openapi": "3.1.0",
        "info": {"title": f"banditflow: {experiment.name}", "version": "1"},
        "components": {
            "schemas": {schema["title"]: schema for schema in schemas["$defs"].values()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "paths": {
            "/decide": _post(
                "Choose an action, or one for each item of an array",
                _content(_one_or_many(DecisionRequest), _decision_example(experiment)),
                {"200": _reply("Decided and logged.", _one_or_many(DecisionResponse))},
            ),
            "/reward": _post(
                "Report a reward, or an array of them",
                _content(_one_or_many(RewardRequest), {"event_id": "visit-1", "reward": 1}),
                {"200": _reply("Logged.", _ref(Receipt))},
            ),
            "/invocations": _post(
                "Decisions and rewards in the protocol of the SageMaker RL orchestrator",
                _content(invocation, _decision_example(experiment)) | {JSON_LINES: text, CSV: text},
                {
                    "200": {"description": "The answer to request_type, or a line for each line sent."},
                    "204": {"description": "The body was empty."},
                    "415": _reply("Another content type.", _ref(Refusal)),
                },
            ),
            "/model": _get("What is served", _reply("The live model and any canary.", _ref(ServingInfo))),
            "/metrics": _get(
                "Prometheus metrics", {"description": "Totals over all workers."}, needs_token=True
            ),
            "/ping": _get("Whether the server answers", {"description": "The server is up."}),
            "/execution-parameters": _get(
                "Limits, for SageMaker Batch Transform", {"description": "The limits."}
            ),
        },
    }


def _ref(shape: type[BaseModel]) -> _Json:
    return {"$ref": f"#/components/schemas/{shape.model_config.get('title', shape.__name__)}"}


def _one_or_many(shape: type[BaseModel]) -> _Json:
    many = {"type": "array", "items": _ref(shape), "minItems": 1, "maxItems": MAX_BATCH}
    return {"oneOf": [_ref(shape), many]}


def _decision_example(experiment: Experiment) -> _Json:
    """Return a request with the fields that this experiment needs. /docs would otherwise fill in all."""
    example: _Json = {"observation": {"age": 41, "city": "Lyon"}, "event_id": "visit-1"}
    if not (experiment.actions or experiment.catalogue):
        example["actions"] = ["a", "b"]
    if experiment.baseline:
        example["baseline_action"] = (experiment.actions or ["a"])[0]
    return example | {"unit_id": "customer-7"} if experiment.sticky else example


def _content(schema: _Json, example: _Json | None = None) -> _Json:
    return {JSON: {"schema": schema, "example": example} if example else {"schema": schema}}


def _reply(meaning: str, schema: _Json) -> _Json:
    return {"description": meaning, "content": _content(schema)}


def _post(summary: str, content: _Json, replies: _Json) -> _Json:
    refusals = {status: _reply(meaning, _ref(Refusal)) for status, meaning in _REFUSALS.items()}
    return {
        "post": {
            "summary": summary,
            "security": [{}, {"token": []}],
            "requestBody": {"required": True, "content": content},
            "responses": replies | refusals,
        }
    }


def _get(summary: str, reply: _Json, *, needs_token: bool = False) -> _Json:
    security: list[_Json] = [{}, {"token": []}] if needs_token else []
    return {"get": {"summary": summary, "security": security, "responses": {"200": reply}}}
