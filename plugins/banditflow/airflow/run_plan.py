"""What one DAG run is to do, worked out from its type, its dates and the form."""

from datetime import datetime, timedelta
from typing import Any, get_args

from airflow.sdk import CronDataIntervalTimetable
from pydantic import BaseModel

from banditflow.airflow.form import Form, Stage
from banditflow.config.experiment import Experiment, last_closed_window, windows_of
from banditflow.errors import ConfigError
from banditflow.steps.options import parse_range, refuse_future_end
from banditflow.times import ALL_TIME, EPOCH, MILLISECOND, Span, Windows, parse_span, utc


class RunPlan(BaseModel):
    kind: str  # Airflow's run type
    form: Form
    window: Span  # what must be closed before the run goes on
    catch_up: bool  # also join what was missed; if not, exactly the window
    training: Span

    @property
    def stages(self) -> tuple[Stage, ...]:
        form, stages = self.form, get_args(Stage)
        if form.action != "learn":
            return ("deploy",)
        usual = "evaluate" if self.kind == "backfill" else "deploy"
        last = usual if form.stop_after == "auto" else form.stop_after
        first = "evaluate" if form.model_id else "join"
        return stages[stages.index(first) : stages.index(last) + 1]

    @property
    def trains_without_news(self) -> bool:
        """Someone who starts a run by hand wants a model from the data there is."""
        return (self.kind == "manual" and self.catch_up) or bool(self.form.train_on)

    @property
    def chosen_by_hand(self) -> bool:
        """Whether a person chose the model or its data."""
        form = self.form
        return any((form.model_id, form.start, form.end, form.last_hours, form.train_on, form.parent))

    @property
    def evidence(self) -> Span:
        """A backfill must not see its future. Any other run is judged on the newest rows."""
        return self.training if self.kind == "backfill" else ALL_TIME


def plan_run(experiment: Experiment, context: Any, form: Form, now: datetime) -> RunPlan:
    dag_run = context["dag_run"]
    # Reprocessing turns a scheduled run into a backfill under its old id, so only the type tells.
    kind = str(getattr(dag_run.run_type, "value", dag_run.run_type))
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    tick, windows = utc(end or dag_run.run_after), windows_of(experiment)

    if kind == "backfill":
        if form.action != "learn" or any(
            (form.model_id, form.start, form.end, form.last_hours, form.all_data)
        ):
            raise ConfigError(
                "A backfill works on its own windows. Use a single run for an action, model or range."
            )
        window = Span(start=start, end=end) if start and start < end else windows.last_ended(tick)
        return RunPlan(
            kind=kind, form=form, window=window, catch_up=False, training=Span(start=EPOCH, end=window.end)
        )

    if kind == "scheduled":
        # The newest window to close before the next run. A long wait makes runs lag, not pile up.
        closing = last_closed_window(experiment, windows.tick_after(tick) - MILLISECOND)
        window = min(windows.last_ended(tick), closing, key=lambda span: span.end)
    else:
        dated = windows.last_ended(utc(context.get("logical_date") or now))
        window = min(last_closed_window(experiment, now), dated, key=lambda span: span.end)
    chosen = _chosen_range(experiment, form, window, now)
    reads_interval = kind == "manual" and form.action == "learn"
    if not chosen and reads_interval and (chosen := _typed_interval(context, experiment.timezone)):
        refuse_future_end(experiment, chosen.end, now)
    if chosen:
        training = ALL_TIME if form.all_data else chosen
        return RunPlan(kind=kind, form=form, window=chosen, catch_up=False, training=training)
    return RunPlan(kind=kind, form=form, window=window, catch_up=not form.rewards_location, training=ALL_TIME)


def _typed_interval(context: Any, zone: str) -> Span | None:
    """The data interval, if someone typed it into the trigger form rather than have it inferred."""
    timetable, date = getattr(context.get("dag"), "timetable", None), context.get("logical_date")
    if (
        not date
        or not isinstance(timetable, CronDataIntervalTimetable)
        or str(timetable.timezone) not in ("UTC", zone)
    ):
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
    if form.start or form.end or form.all_data:
        return parse_range(experiment, form.start, form.end, now, window.end)
    return None
