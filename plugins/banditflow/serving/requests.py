"""The bodies that the server accepts, with their limits, and the report of unknown keys."""

import json
import logging
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from itertools import chain, islice
from typing import Annotated, Any, Self, TypeVar

from prometheus_client import Counter
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    GetPydanticSchema,
    PlainValidator,
    StrictBool,
    StrictInt,
    StrictStr,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import from_json, to_json

from banditflow.config.section import explain, nearest
from banditflow.errors import BanditflowError
from banditflow.schema import MAX_ACTIONS, MAX_DEPTH, MAX_NAME, MAX_REWARD, MAX_SLOTS
from banditflow.tables import repeated_keys
from banditflow.times import read_event_time

MAX_BODY_BYTES = 6 * 2**20  # as on SageMaker
MAX_BATCH = 10_000
MAX_FEATURES = 100_000
MAX_EXCLUDED = 10_000
FIELD_ALIASES = {"eventId": "event_id", "excludedActions": "exclude"}  # Azure Personalizer's
_Body = TypeVar("_Body", bound=BaseModel)
log = logging.getLogger(__name__)
MAX_REPORTED_KEYS = 20  # unknown keys that one answer lists
MAX_LOGGED_KEYS = 1000  # unknown keys that one worker warns of
MAX_KEY_LENGTH = 100  # characters of an unknown key that are shown


class RequestError(BanditflowError):
    """A request that is refused, with its HTTP status."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


def _within_limits(features: list[Any] | dict[str, Any]) -> list[Any] | dict[str, Any]:
    """Check the features' count, depth and whole numbers, one level of nesting at a time."""
    values = features.values() if isinstance(features, dict) else features
    count = 0
    for _ in range(MAX_DEPTH):
        count += len(values)
        if count > MAX_FEATURES:
            raise ValueError(f"send at most {MAX_FEATURES:,} features")
        containers = []
        for value in values:
            if type(value) is int:
                if abs(value) > 1e308:  # the join would refuse it
                    raise ValueError("send numbers within 1e308 of zero, and longer ids as text")
            elif isinstance(value, (list, dict)):
                containers.append(value.values() if isinstance(value, dict) else value)
        if not containers:
            return features
        values = list(chain.from_iterable(containers))
    raise ValueError(f"nest features at most {MAX_DEPTH} deep")


def _read_timestamp(value: object) -> datetime:
    """Return a reward's time. One without a zone is later read in the experiment's zone."""
    try:
        moment = read_event_time(value)
    except ValueError:
        raise ValueError("give ISO 8601, or a Unix time in seconds or finer") from None
    if not isinstance(moment, datetime):
        raise ValueError("that is a date: add the time of day, or leave timestamp out")
    return moment


def _with_message(message: str) -> GetPydanticSchema:
    """Give a union one error message, where pydantic would give one for each of its members."""
    return GetPydanticSchema(
        lambda kind, build: {**build(kind), "custom_error_type": "kind", "custom_error_message": message}
    )


_Features = Annotated[
    list[Any] | dict[str, Any], _with_message("give an array or an object"), AfterValidator(_within_limits)
]
_Text = Annotated[StrictStr, Field(min_length=1, max_length=MAX_NAME)]
_Number = Annotated[
    StrictInt, Field(gt=-(10 ** (MAX_NAME - 1)), lt=10**MAX_NAME), WithJsonSchema({"type": "integer"})
]
_NAME_ADVICE = f"give text of 1 to {MAX_NAME} characters or a whole number"
_Name = Annotated[_Text | _Number, _with_message(_NAME_ADVICE)]
_Menu = Annotated[list[_Name], Field(min_length=1, max_length=MAX_ACTIONS)]
_BaselineAction = Annotated[_Name | _Menu, _with_message(f"{_NAME_ADVICE}; with slots, a list of them")]
_Timestamp = Annotated[datetime, PlainValidator(_read_timestamp, json_schema_input_type=float | datetime)]
_ActionFeatures = Annotated[
    list[_Features] | dict[str, _Features],
    _with_message(f"give each action an array or an object, nested at most {MAX_DEPTH} deep"),
]


class DecisionRequest(BaseModel):
    """A request for an action."""

    observation: _Features = Field(
        description="An array, or an object of named numbers and categories.",
        examples=[{"age": 41, "city": "Lyon"}],
    )
    actions: _Menu | None = Field(None, description="The eligible actions; by default, all.")
    action_features: _ActionFeatures | None = Field(
        None, description="In the order of the actions, or by name."
    )
    event_id: _Name | None = Field(
        None, description="Give one, and a retry gets the same answer. It may be spelled eventId."
    )
    baseline_action: _BaselineAction | None = Field(
        None, description="What the application's own rule would do; with slots, a list."
    )
    unit_id: _Name | None = Field(None, description="Whom the decision is for, such as a customer.")
    exclude: list[_Name] | None = Field(
        None,
        max_length=MAX_EXCLUDED,
        description="Actions that must not be chosen. It may be spelled excludedActions.",
    )
    slots: StrictInt | None = Field(None, ge=1, le=MAX_SLOTS, description="How many actions to choose.")


class RewardRequest(BaseModel):
    """A reward, a guardrail's metric, or a notice that an action was not shown."""

    event_id: _Name | None = Field(None, description="That of the decision. It may be spelled eventId.")
    reward: float | None = Field(
        None, ge=-MAX_REWARD, le=MAX_REWARD, description="Higher is better.", examples=[1]
    )
    timestamp: _Timestamp | None = Field(None, description="When it was earned; by default, now.")
    reward_id: _Name | None = Field(None, description="Tells several rewards for one event from retries.")
    shown: StrictBool | None = Field(None, description="False says that the action never reached anyone.")
    metric: _Name | None = Field(
        None, description="One of `rewards.parts` or `guardrails`, which this number counts for."
    )
    action: _Name | None = Field(None, description="The item that earned it.")
    unit_id: _Name | None = Field(None, description="Who earned it, under `rewards.match: unit_id`.")

    @model_validator(mode="after")
    def _require_id_and_value(self) -> Self:
        if self.event_id is None and self.unit_id is None:
            raise ValueError("event_id is missing")
        if self.reward is None and self.shown is not False:
            raise ValueError("reward is missing: send a number, or shown: false")
        return self


def parse_json(content: bytes, what: str = "The body") -> Any:
    """Parse a body, or raise RequestError. A feature whose key is repeated keeps all its values."""
    try:
        parsed, has_repeated_keys = repeated_keys.parse(content.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(f"{what} is not JSON: {error}.", 400) from None
    if has_repeated_keys:
        for body in parsed if isinstance(parsed, list) else [parsed]:
            for field, expand in (
                ("observation", repeated_keys.expand),
                ("action_features", repeated_keys.expand_by_action),
            ):
                if isinstance(body, dict) and field in body:
                    body[field] = expand(body[field])
    return parsed


def as_received(body: object) -> Any:
    """Pass a body through JSON, so that each value is the feature that it would be on a server."""
    try:
        return from_json(to_json(body))
    except ValueError:  # such as for a lone surrogate, which gets the server's message
        return parse_json(json.dumps(body).encode())


@cache
def keys_of(shape: type[BaseModel]) -> frozenset[str]:
    """Return the keys that a kind of request may have, in all spellings."""
    aliases = (alias for alias, field in FIELD_ALIASES.items() if field in shape.model_fields)
    return frozenset((*shape.model_fields, *aliases))


def validated(shape: type[_Body], body: object, place: str = "") -> _Body:
    """Return the body as a request, or raise RequestError. `place` says where in a batch it is."""
    if not isinstance(body, dict):
        raise RequestError(f"{place}Send a JSON object, not {repr(body)[:80]}.")
    for alias, field in FIELD_ALIASES.items():
        if body.get(alias) is not None and alias in keys_of(shape):
            if body.get(field) is not None and _as_texts(body[field]) != _as_texts(body[alias]):
                raise RequestError(
                    f"{place}{field} is {repr(body[field])[:80]}, but {alias}, which means the same, is "
                    f"{repr(body[alias])[:80]}: send one of them"
                )
            body = body | {field: body[alias]}
    try:
        return shape.model_validate(body)
    except ValidationError as error:
        raise RequestError(place + explain(error)) from None


def _as_texts(names: object) -> object:
    return set(map(str, names)) if isinstance(names, list) else str(names)


def require_batch_size(bodies: list[Any]) -> None:
    """Raise RequestError if a batch is empty or too long."""
    if not 1 <= len(bodies) <= MAX_BATCH:
        raise RequestError(f"The batch has {len(bodies):,} items: send 1 to {MAX_BATCH:,}.")


def validated_batch(shape: type[_Body], bodies: list[Any]) -> list[_Body]:
    """Return each body as a request, or raise RequestError for the first that is wrong."""
    require_batch_size(bodies)
    return [validated(shape, body, f"Item {number}: ") for number, body in enumerate(bodies, 1)]


class UnknownKeys:
    """Counts the unknown keys of requests, and warns of each once."""

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._logged: set[tuple[type[BaseModel], str]] = set()

    def report(self, shape: type[BaseModel], bodies: Iterable[dict[str, Any]]) -> dict[str, list[str]]:
        """Log and count the bodies' unknown and repeated keys, and return the field to add to the answer."""
        known, keys = keys_of(shape), []
        for body in bodies:
            if type(body) is not dict or not known.issuperset(body):  # a subclass has repeated keys
                repeated = set(repeated_keys.repeated_keys(body))
                keys += [key for key in body if key not in known or key in repeated]
        if not keys:
            return {}
        self._counter.inc(len(keys))
        listed = list(islice(dict.fromkeys(key[:MAX_KEY_LENGTH] for key in keys), MAX_REPORTED_KEYS))
        for key in listed:
            if (shape, key) not in self._logged and len(self._logged) < MAX_LOGGED_KEYS:
                self._logged.add((shape, key))
                kind = "reward" if shape is RewardRequest else "decision"
                log.warning("A %s request has the key %r, %s", kind, key, _advice(key, known))
        return {"ignored": listed}


def _advice(key: str, known: frozenset[str]) -> str:
    if key in known:
        return "more than once. Only its last value counts."
    return f"which is ignored; {nearest(key, sorted(known))}"
