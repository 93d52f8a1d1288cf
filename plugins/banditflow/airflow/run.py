"""What one DAG run is to do, worked out from its type, its dates and the form."""

from datetime import datetime, timedelta
from typing import Any, get_args

from airflow.sdk import CronDataIntervalTimetable
from pydantic import BaseModel

from banditflow.airflow.form import Form, Stage
from banditflow.errors import ConfigError
from banditflow.experiment import Experiment, last_closed_window, windows_of
from banditflow.times import ALL_TIME, EPOCH, MILLISECOND, Span, Windows, parse_span, utc


class Run(BaseModel):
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
        last = (
            form.stop_after
            if form.stop_after != "auto"
            else "evaluate"
            if self.kind == "backfill"
            else "deploy"
        )
        first = "evaluate" if form.model_id else "join"
        return stages[stages.index(first) : stages.index(last) + 1]


def plan_run(experiment: Experiment, context: Any, form: Form, now: datetime) -> Run:
    dag_run = context["dag_run"]
    # Reprocessing turns a scheduled run into a backfill under its old id, so only the type tells.
    kind = str(getattr(dag_run.run_type, "value", dag_run.run_type))
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    tick, windows = utc(end or dag_run.run_after), windows_of(experiment)

    if kind == "backfill":
        if (
            form.action != "learn"
            or form.model_id
            or form.start
            or form.end
            or form.last_hours
            or form.all_data
        ):
            raise ConfigError(
                "A backfill works on its own windows. Use a single run for an action, model or range."
            )
        window = Span(start=start, end=end) if start and start < end else windows.last_ended(tick)
        return Run(
            kind=kind, form=form, window=window, catch_up=False, training=Span(start=EPOCH, end=window.end)
        )

    if kind == "scheduled":
        # The newest window to close before the next run. A long wait makes runs lag, not pile up.
        closing = last_closed_window(experiment, windows.tick_after(tick) - MILLISECOND)
        window = min(windows.last_ended(tick), closing, key=lambda span: span.end)
    else:
        dated = windows.last_ended(utc(context.get("logical_date") or now))
        window = min(last_closed_window(experiment, now), dated, key=lambda span: span.end)
    if chosen := _chosen_range(form, window) or (_typed_interval(context) if kind == "manual" else None):
        return Run(
            kind=kind,
            form=form,
            window=chosen,
            catch_up=False,
            training=ALL_TIME if form.all_data else chosen,
        )
    return Run(kind=kind, form=form, window=window, catch_up=not form.rewards_location, training=ALL_TIME)


def _typed_interval(context: Any) -> Span | None:
    """The data interval, if someone typed it into the trigger form rather than have it inferred."""
    timetable, date = getattr(context.get("dag"), "timetable", None), context.get("logical_date")
    if not date or not isinstance(timetable, CronDataIntervalTimetable) or str(timetable.timezone) != "UTC":
        return None
    interval = parse_span(context["data_interval_start"], context["data_interval_end"])
    inferred = [
        Windows(timetable.expression).last_ended(utc(at)) for at in (date, context["dag_run"].run_after)
    ]
    return None if interval in inferred else interval


def _chosen_range(form: Form, window: Span) -> Span | None:
    if form.last_hours:
        return Span(start=window.end - timedelta(hours=form.last_hours), end=window.end)
    if form.start or form.end or form.all_data:
        return parse_span(form.start, form.end or window.end)
    return None
