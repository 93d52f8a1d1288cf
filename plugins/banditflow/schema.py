"""The fields, types and limits of a decision and a reward.

The server, both joins, the readers of tables and the joined rows take them from here. This module imports
nothing of the project, so that the client can import it.
"""

from typing import Literal, NamedTuple

MAX_ACTIONS = 1000
MAX_SLOTS = 10
MAX_NAME = 1000  # characters of an id or an action
MAX_REWARD = 1e15
MIN_PROBABILITY = 1e-6
MAX_DEPTH = 8  # of nested features
MAX_LINE_BYTES = 4 * 2**20
CATALOGUE_VERSION = "catalogue-[0-9a-f]{16}"  # a join carries any other value, but does not look it up

Role = Literal["decisions", "rewards"]
Kind = Literal[
    "name", "names", "time", "number", "numbers", "integer", "flag", "features", "per_action", "slate"
]


class Field(NamedTuple):
    """One field of a log line."""

    name: str
    kind: Kind
    required: bool = False
    # A carried field is copied unchanged from request to log to joined row. It is a name, a number or a flag.
    carried: bool = False
    fault: str = ""  # the message for a line in which it is wrong


DECISION = (
    Field("event_id", "name", required=True, fault="event_id is missing"),
    Field("timestamp", "time", required=True, fault="timestamp is not ISO 8601 or a Unix time"),
    Field("observation", "features", required=True, fault="observation is not an array or object"),
    Field("action", "name", required=True, fault="action is not among the actions"),
    Field("action_prob", "number", required=True, fault="action_prob is not between 1e-6 and 1"),
    Field("actions", "names", fault=f"actions is not a list of up to {MAX_ACTIONS} different actions"),
    Field("action_probs", "numbers", fault="action_probs does not agree with actions and action_prob"),
    Field("action_features", "per_action", fault="action_features does not have one entry for each action"),
    Field("sample_prob", "number", fault="sample_prob is not between 0 and 1"),
    Field("model_id", "name", carried=True),
    Field("revision", "integer", carried=True),
    Field("baseline_action", "name", carried=True),
    Field("unit_id", "name", carried=True),
    Field("holdout", "flag", carried=True),
    Field("catalogue_version", "name", carried=True),
    Field(
        "slate",
        "slate",
        fault=f"slate is not up to {MAX_SLOTS} different items of actions with probabilities, led by action",
    ),
    Field("random_actions", "integer", carried=True),
    # Add a new field last, since the digests of joined rows depend on this order.
)
_DECISION_FIELDS = {field.name: field for field in DECISION}
REWARD = (
    _DECISION_FIELDS["event_id"],
    Field("reward", "number", required=True, fault="reward is not a number within 1e15 of zero"),
    _DECISION_FIELDS["timestamp"]._replace(required=False),
    Field("reward_id", "name"),
    Field("shown", "flag"),
    Field("metric", "name"),
    _DECISION_FIELDS["action"]._replace(required=False),
    _DECISION_FIELDS["unit_id"],
)
OF_ROLE: dict[Role, tuple[Field, ...]] = {"decisions": DECISION, "rewards": REWARD}
FIELDS = {field.name: field for field in (*DECISION, *REWARD)}
CARRIED = tuple(field for field in DECISION if field.carried)
