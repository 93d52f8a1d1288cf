"""The trigger form. One class gives its Params and checks what was filled in."""

from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, get_args

from airflow.sdk import Param
from pydantic import Field, ValidationError, model_validator

from banditflow.config.health import Check
from banditflow.config.section import Section, explain
from banditflow.errors import ConfigError
from banditflow.steps.options import RULES, SCRATCH, Action

Stage = Literal["join", "train", "evaluate", "deploy"]
_TEXT = ["null", "string"]
_Model = Annotated[str, Field(coerce_numbers_to_str=True)]  # its id or number


class Form(Section):
    action: Action = "learn"
    stop_after: Stage | Literal["auto"] = "auto"
    reason: str | None = None
    start: str | None = None
    end: str | None = None
    last_hours: float | None = Field(None, gt=0, le=100_000)
    all_data: bool = False
    rewards_location: str | None = None
    ignore_checks: tuple[Check, ...] = ()
    split: float | None = Field(None, gt=0, le=1)
    parent: _Model | None = None
    from_scratch: bool = False
    train_on: tuple[str, ...] = ()
    model_id: _Model | None = None
    rollback_from: _Model | None = None
    force: bool = False

    @classmethod
    def filled(cls, params: dict[str, Any], declared: Collection[str] = ()) -> Self:
        """The form sends an untouched field as null, an empty text or an empty list.

        Other keys are the DAG owner's business, unless one is not `declared` and is nearly one of ours.
        """
        slips = [
            name
            for name in params
            if name not in declared and get_close_matches(name, cls.model_fields, cutoff=0.8)
        ]
        given = {name: params.get(name) for name in (*cls.model_fields, *slips)}
        trimmed = {name: value.strip() if isinstance(value, str) else value for name, value in given.items()}
        try:
            return cls.model_validate(
                {name: value for name, value in trimmed.items() if value not in (None, "", [])}
            )
        except ValidationError as error:
            raise ConfigError(f"The run's parameters: {explain(error)}") from None

    def with_ids(self, id_of: Callable[[str, str, Collection[str]], str | None]) -> Self:
        """With an id for each model that is named. So an unknown one ends the run before any work."""
        rules = RULES if self.action == "rollback" else ()
        ids = {
            name: id_of(named, f"The run's parameters: {name} ({_title(name)})", besides)
            for name, besides in {"parent": (SCRATCH,), "model_id": rules, "rollback_from": rules}.items()
            if (named := getattr(self, name))
        }
        return self.model_copy(update=ids)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        chosen = {
            name for name in self.model_fields_set if getattr(self, name) != Form.model_fields[name].default
        }
        if sum(map(bool, (self.start or self.end, self.last_hours, self.all_data))) > 1:
            raise ValueError("choose one of start and end, last_hours and all_data")
        if self.parent and self.from_scratch:
            raise ValueError("choose either parent or from_scratch")
        if self.action in ("exclude", "include") and not (self.start and self.end):
            raise ValueError(f"{self.action} needs both start and end")
        if self.rollback_from and self.action != "rollback":
            raise ValueError("rollback_from needs the action rollback")
        purpose = "model_id" if self.action == "learn" and self.model_id else self.action
        if unused := chosen - {"action", "reason", *_USES.get(purpose, chosen)}:
            raise ValueError(f"{', '.join(sorted(unused))} cannot be combined with {purpose}")
        if purpose == "model_id" and self.stop_after in ("join", "train"):
            raise ValueError(
                f"a named model is only judged and deployed, so stop_after cannot be {self.stop_after}"
            )
        return self


_USES = {
    "model_id": {"model_id", "force", "stop_after"},
    "rollback": {"model_id", "rollback_from"},
    "freeze": set(),
    "unfreeze": set(),
    "exclude": {"start", "end"},
    "include": {"start", "end"},
}


def _title(name: str) -> str:
    return f'"{form_params()[name].schema["title"]}" in the form'


def _up_to(most: float) -> dict[str, Any]:
    """Airflow's form would silently lower a number to a plain `maximum`. Within `allOf` it is refused."""
    return {"exclusiveMinimum": 0, "allOf": [{"maximum": most}]}


def form_params() -> dict[str, Param]:
    def param(
        name: str, title: str, section: str | None, description: str, **schema: Any
    ) -> tuple[str, Param]:
        default = Form.model_fields[name].default
        placed: dict[str, Any] = {"section": section} if section else {}
        return name, Param(None if default == () else default, description, title=title, **placed, **schema)

    data, training, deploying = "Data", "Training", "Deploy or roll back"
    actions = {
        "learn": "Learn: catch up, train, judge, deploy",
        "rollback": "Roll back to the previous model",
        "freeze": "Freeze what is served",
        "unfreeze": "Unfreeze",
        "exclude": "Exclude a time range of bad data",
        "include": "Undo an exclusion",
    }
    stages = {"auto": "deploy (a backfill: evaluate)"} | {stage: stage for stage in get_args(Stage)}
    checks = list(get_args(Check))
    numbered = "Give its number, such as 12, or its id."
    # fmt: off
    return dict([
        param("action", "What to do", None,
              "Excluding takes its start and end from the Data section. "
              "Airflow holds a run until its logical date, so never set that in the future.",
              type="string", enum=list(actions), values_display=actions),
        param("stop_after", "Go as far as", None, "A backfill deploys only if you choose deploy here.",
              type="string", enum=list(stages), values_display=stages),
        param("reason", "Reason", None, "Kept in the ledger with the change, beside your name.",
              type=_TEXT, maxLength=1000),
        param("start", "Start", data, "Join again from this time, and train on that range alone.",
              type=_TEXT, format="date-time"),
        param("end", "End", data, "The end of that range; by default, the end of the last closed window.",
              type=_TEXT, format="date-time"),
        param("last_hours", "Last N hours", data, "The same, for the hours up to the last closed window.",
              type=["null", "number"], **_up_to(100_000)),
        param("all_data", "All data", data, "Join all logs again under today's rules.", type="boolean"),
        param("rewards_location", "Rewards location", data,
              "Read rewards from this folder or bucket prefix instead of the experiment's.", type=_TEXT),
        param("ignore_checks", "Ignore health checks", data, "Learn from this run's windows even so.",
              type=["null", "array"], examples=checks, items={"type": "string", "enum": checks}),
        param("split", "Split", training, "The share of rows to train on, such as 0.8. The rest is evidence.",
              type=["null", "number"], **_up_to(1)),
        param("parent", "Parent model", training, f"By default, the newest model that fits. {numbered}",
              type=_TEXT),
        param("from_scratch", "From scratch", training, "Train without a parent.", type="boolean"),
        param("train_on", "Train on", training,
              "Join ids, or places with joined Parquet files, one a line; by default, all joined windows.",
              type=["null", "array"], items={"type": "string"}),
        param("model_id", "Model", deploying,
              f"Judge and deploy this model instead of a new one; or roll back to it. {numbered}",
              type=_TEXT),
        param("rollback_from", "Roll back from", deploying,
              "The model at fault. Its descendants go too. By default, the one live now.",
              type=_TEXT),
        param("force", "Force", deploying, "Deploy whatever the evidence says.", type="boolean"),
    ])
    # fmt: on
