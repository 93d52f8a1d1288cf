"""The trigger form: the arguments of all the steps, and the few that concern a whole run."""

from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, Self, get_args

from airflow.sdk import Param
from pydantic import Field, model_validator

from banditflow.steps.options import SCRATCH, DeployArguments, JoinArguments, TrainArguments

Stage = Literal["join", "train", "evaluate", "deploy"]
_SOURCE = "The run's parameters"
_SECTIONS = {
    None: ("action", "stop_after", "reason"),
    "Data": ("start", "end", "last_hours", "all_data", "rewards_location", "ignore_checks"),
    "Training": ("split", "parent", "from_scratch", "train_on"),
    "Deploy or roll back": ("model_id", "rollback_from", "release", "force"),
}
_ACTION_LABELS = {
    "learn": "Learn: catch up, train, judge, deploy",
    "rollback": "Roll back to the previous model",
    "freeze": "Freeze what is served",
    "unfreeze": "Unfreeze",
    "exclude": "Exclude a time range of bad data",
    "include": "Undo an exclusion",
}
_STAGE_LABELS = {"auto": "deploy (a backfill: evaluate)"} | {stage: stage for stage in get_args(Stage)}
_WIDGETS: dict[str, dict[str, Any]] = {
    "action": {"values_display": _ACTION_LABELS},
    "stop_after": {"values_display": _STAGE_LABELS},
    "reason": {"maxLength": 1000},
}
# The only fields that may go with a named model or an action, besides `reason`.
_ALLOWED_WITH = {
    "model_id": {"model_id", "force", "stop_after"},
    "rollback": {"model_id", "rollback_from", "release"},
    "freeze": set(),
    "unfreeze": set(),
    "exclude": {"start", "end"},
    "include": {"start", "end"},
}


class Form(JoinArguments, TrainArguments, DeployArguments):
    """What a person filled in when they triggered a run."""

    stop_after: Literal["auto", Stage] = Field(
        "auto",
        title="Go as far as",
        description="A backfill deploys only if you choose deploy here. "
        'Its dialog sends this form only if you tick "Override parameters on existing runs".',
    )
    last_hours: float | None = Field(
        None,
        gt=0,
        le=100_000,
        title="Last N hours",
        description="Join again the last N hours of closed windows, and train on those alone.",
    )
    all_data: bool = Field(False, title="All data", description="Join all logs again under today's rules.")

    @classmethod
    def filled(cls, params: dict[str, Any], declared: Collection[str] = ()) -> Self:
        """Check a run's parameters.

        Other keys belong to the DAG's owner. One that is not `declared` and resembles a field is a typo.
        """
        typos = [
            name
            for name in params
            if name not in declared and get_close_matches(name, cls.model_fields, cutoff=0.8)
        ]
        return cls.from_text({name: params.get(name) for name in (*cls.model_fields, *typos)}, _SOURCE)

    def with_ids(self, id_of: Callable[[str, str, Collection[str]], str | None]) -> Self:
        """Return a copy that names each model by its id, so that an unknown one ends the run at once."""
        policies = self.fixed_policies
        keywords_by_field = {"parent": (SCRATCH,), "model_id": policies, "rollback_from": policies}
        ids = {}
        for name, keywords in keywords_by_field.items():
            if model := getattr(self, name):
                ids[name] = id_of(model, describe_field(name), keywords)
        return self.model_copy(update=ids)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if sum(map(bool, (self.has_range, self.last_hours, self.all_data))) > 1:
            raise ValueError("choose one of start and end, last_hours and all_data")
        if self.action in ("exclude", "include") and not (self.start and self.end):
            raise ValueError(f"{self.action} needs both start and end")
        purpose = "model_id" if self.action == "learn" and self.model_id else self.action
        if purpose in _ALLOWED_WITH:
            changed = set(self.model_dump(exclude_defaults=True))
            if unused := changed - {"action", "reason", *_ALLOWED_WITH[purpose]}:
                raise ValueError(f"{', '.join(sorted(unused))} cannot be combined with {purpose}")
        if purpose == "model_id" and self.stop_after in ("join", "train"):
            raise ValueError(
                f"a named model is only judged and deployed, so stop_after cannot be {self.stop_after}"
            )
        return self


def describe_field(name: str) -> str:
    """Write a field as the REST API spells it, and as the form shows it."""
    [section] = (section for section, names in _SECTIONS.items() if name in names)
    where = f"the form's section {section}" if section else "the form"
    return f'{name} ("{Form.model_fields[name].title}" in {where})'


def form_params() -> dict[str, Param]:
    """Return one Airflow Param for each field of the form, in the order in which they are shown."""
    return {name: _param(name, section) for section, names in _SECTIONS.items() for name in names}


def _param(name: str, section: str | None) -> Param:
    """Turn a field's JSON Schema into the subset that Airflow's form can show."""
    schema = _field_schemas()[name] | _WIDGETS.get(name, {})
    for variant in schema.pop("anyOf", ()):
        if variant["type"] != "null":
            schema |= variant
    if schema["default"] in (None, []):  # the form marks a field as required unless it may be null
        schema |= {"default": None, "type": ["null", schema["type"]]}
    if "maximum" in schema:  # the form silently clamps to a plain maximum, but enforces one in allOf
        schema["allOf"] = [{"maximum": schema.pop("maximum")}]
    if section:
        schema["section"] = section
    return Param(**schema)


@cache
def _field_schemas() -> dict[str, dict[str, Any]]:
    return dict(Form.model_json_schema()["properties"])
