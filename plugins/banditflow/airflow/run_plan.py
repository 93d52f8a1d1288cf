"""Plan a DAG run from its type, its dates and the form, and describe the plan in the run's log."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, get_args

from airflow.sdk import CronDataIntervalTimetable
from pydantic import BaseModel

from banditflow.airflow.form import Form, Stage
from banditflow.config.experiment import Experiment, last_closed_window, windows_of
from banditflow.errors import ConfigError
from banditflow.steps.options import parse_range, refuse_future_end
from banditflow.times import ALL_TIME, EPOCH, MILLISECOND, Span, Windows, parse_span, utc

_OVERRIDE_HINT = 'tick "Override parameters on existing runs"'
_ACTIONS = {
    "rollback": "roll back",
    "freeze": "freeze what is served",
    "unfreeze": "unfreeze what is served",
    "exclude": "exclude {}",
    "include": "undo the exclusion of {}",
}


class RunPlan(BaseModel):
    """What one DAG run is to do. The sensor makes it, and the other tasks read it from XCom."""

    kind: str  # Airflow's run type
    form: Form
    window: Span  # must be closed before the run goes on
    catch_up: bool  # also join what was missed; if not, exactly the window
    training: Span  # the time whose rows may be learned
    store: str = ""  # as the sensor's worker read it

    def as_json(self) -> dict[str, Any]:
        """Return the plan as XCom and task state hold it."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The steps that this run covers, in order."""
        form, stages = self.form, get_args(Stage)
        if form.action != "learn":
            return ("deploy",)
        default_last = "evaluate" if self.kind == "backfill" else "deploy"
        last = default_last if form.stop_after == "auto" else form.stop_after
        first = "evaluate" if form.model_id else "join"
        return stages[stages.index(first) : stages.index(last) + 1]

    @property
    def trains_without_new_rows(self) -> bool:
        """Whether to train after an empty join. Whoever starts a run by hand wants a model anyway."""
        return (self.kind == "manual" and self.catch_up) or bool(self.form.train_on)

    @property
    def chosen_by_hand(self) -> bool:
        """Whether a person chose the model or its data."""
        form = self.form
        return any((form.model_id, form.has_range, form.last_hours, form.train_on, form.parent))

    @property
    def evidence(self) -> Span:
        """The time whose rows may judge the model. A backfill must not see its own future."""
        return self.training if self.kind == "backfill" else ALL_TIME


def plan_run(experiment: Experiment, context: Any, form: Form, now: datetime) -> RunPlan:
    """Work out which window the run joins, and which time it learns from."""
    dag_run = context["dag_run"]
    # Reprocessing turns a scheduled run into a backfill under its old id, so only the type tells.
    kind = str(getattr(dag_run.run_type, "value", dag_run.run_type))
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    tick, windows = utc(end or dag_run.run_after), windows_of(experiment)

    if kind == "backfill":
        if form.action != "learn" or any((form.model_id, form.has_range, form.last_hours, form.all_data)):
            raise ConfigError(
                "A backfill works on its own windows. Use a single run for an action, model or range."
            )
        window = Span(start=start, end=end) if start and start < end else windows.last_ended(tick)
        training = Span(start=EPOCH, end=window.end)
        return RunPlan(kind=kind, form=form, window=window, catch_up=False, training=training)

    if kind == "scheduled":
        # Take the newest window that closes before the next run. So a long wait does not pile up runs.
        closing = last_closed_window(experiment, windows.tick_after(tick) - MILLISECOND)
        window = min(windows.last_ended(tick), closing, key=lambda span: span.end)
    else:
        dated_window = windows.last_ended(utc(context.get("logical_date") or now))
        window = min(last_closed_window(experiment, now), dated_window, key=lambda span: span.end)
    chosen = _chosen_range(experiment, form, window, now)
    if not chosen and kind == "manual" and form.action == "learn":
        chosen = _explicit_interval(context, experiment.timezone)
        if chosen:
            refuse_future_end(experiment, chosen.end, now)
    if chosen:
        training = ALL_TIME if form.all_data else chosen
        return RunPlan(kind=kind, form=form, window=chosen, catch_up=False, training=training)
    return RunPlan(kind=kind, form=form, window=window, catch_up=not form.rewards_location, training=ALL_TIME)


def _explicit_interval(context: Any, zone: str) -> Span | None:
    """Return the data interval if someone typed it into the form; None if Airflow inferred it."""
    timetable, date = getattr(context.get("dag"), "timetable", None), context.get("logical_date")
    if not date or not isinstance(timetable, CronDataIntervalTimetable):
        return None
    if str(timetable.timezone) not in ("UTC", zone):
        return None
    interval = parse_span(context["data_interval_start"], context["data_interval_end"])
    inferred = [
        Windows(timetable.expression, str(timetable.timezone)).last_ended(utc(at))
        for at in (date, context["dag_run"].run_after)
    ]
    return None if interval in inferred else interval


def _chosen_range(experiment: Experiment, form: Form, window: Span, now: datetime) -> Span | None:
    if form.last_hours:
        return Span(start=window.end - timedelta(hours=form.last_hours), end=window.end)
    if form.action == "include":  # an exclusion can be undone however far it reaches
        return parse_span(form.start, form.end, experiment.timezone)
    if form.has_range or form.all_data:
        return parse_range(experiment, form.start, form.end, now, window.end)
    return None


def describe_run(run: RunPlan, conf: Mapping[str, Any] | None, *, has_form: bool) -> str:
    """Say what a run will do, and why. `conf` is what the run came with, without the DAG's defaults."""
    form, backfill = run.form, run.kind == "backfill"
    deciding_field = None
    if form.action != "learn":
        deciding_field = "action"
    elif form.stop_after != "auto":
        deciding_field = "stop_after"
    if deciding_field:
        source = "its form" if deciding_field in (conf or {}) else "the DAG's own default"
        why = f"{source} says {deciding_field}: {getattr(form, deciding_field)}."
    elif not has_form:
        why = "that is the default, and this DAG has no form."
    elif conf:
        why = 'that is the default, and its form leaves "Go as far as" alone.'
    else:
        why = "that is the default, and it came without parameters."
    if backfill and not has_form:
        why += " To join only, give continual_learning_group form=True."
    elif backfill and deciding_field:
        why += f" A reprocessed run keeps its earlier parameters unless you {_OVERRIDE_HINT}."
    elif backfill:
        why += f' To join only, set "Go as far as" to join in the Backfill dialog, and {_OVERRIDE_HINT}.'
    return f"This {run.kind.replace('_', '-')} run will {_describe_work(run)}. Why: {why}"


def describe_task(run: RunPlan, work: str, arguments: Mapping[str, Any]) -> str:
    """Say what a task outside the loop will do. It follows its arguments, and ignores the form."""
    values = {name: str(value) for name, value in arguments.items() if value and name != "config"}
    window = "" if values.keys() & {"start", "end"} else f", for {run.window}"
    listing = ", ".join(f"{name}={value!r}" for name, value in values.items())
    how = f"by its own arguments: {listing}" if values else "by the defaults, since it has no arguments"
    role = f"this task is the step to {work} and no other"
    return f"In this {run.kind.replace('_', '-')} run{window}, {role}. It goes {how}."


def _describe_work(run: RunPlan) -> str:
    form = run.form
    first, *rest = run.stages
    if form.action != "learn":
        return _ACTIONS[form.action].format(run.window)
    missed = " and any window that was missed" if run.catch_up else ""
    start = f"join {run.window}{missed}" if first == "join" else f"evaluate {form.model_id}"
    if not rest:
        return f"{start}, and do nothing else"
    *middle, last = rest
    condition = " by force" if form.force else " if the evidence allows"
    ending = condition if last == "deploy" else ", but not deploy"
    return f"{start}, then {', '.join(middle)}{' and ' if middle else ''}{last}{ending}"
