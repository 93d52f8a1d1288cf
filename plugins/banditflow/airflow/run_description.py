"""The first line of a run's log: what it will do, and why."""

from collections.abc import Mapping
from typing import Any

from banditflow.airflow.run_plan import RunPlan

_OVERRIDE = 'tick "Override parameters on existing runs"'
_ACTIONS = {
    "rollback": "roll back",
    "freeze": "freeze what is served",
    "unfreeze": "unfreeze what is served",
    "exclude": "exclude {}",
    "include": "undo the exclusion of {}",
}


def of_run(run: RunPlan, conf: Mapping[str, Any] | None, *, has_form: bool) -> str:
    """`conf` is what the run came with, without the DAG's defaults."""
    form, backfill = run.form, run.kind == "backfill"
    deciding = "action" if form.action != "learn" else "stop_after" if form.stop_after != "auto" else None
    if deciding:
        source = "its form" if deciding in (conf or {}) else "the DAG's own default"
        why = f"{source} says {deciding}: {getattr(form, deciding)}."
    elif not has_form:
        why = "that is the default, and this DAG has no form."
    elif conf:
        why = 'that is the default, and its form leaves "Go as far as" alone.'
    else:
        why = "that is the default, and it came without parameters."
    if backfill and not has_form:
        why += " To join only, give continual_learning_group form=True."
    elif backfill and deciding:
        why += f" A reprocessed run keeps its earlier parameters unless you {_OVERRIDE}."
    elif backfill:
        why += f' To join only, set "Go as far as" to join in the Backfill dialog, and {_OVERRIDE}.'
    return f"This {_kind(run)} run will {_work(run)}. Why: {why}"


def of_task(run: RunPlan, work: str, arguments: Mapping[str, Any]) -> str:
    """For an operator or sensor outside the loop, which goes by its arguments and not by the form."""
    given = {name: str(value) for name, value in arguments.items() if value and name != "config"}
    window = "" if given.keys() & {"start", "end"} else f", for {run.window}"
    listed = ", ".join(f"{name}={value!r}" for name, value in given.items())
    how = f"by its own arguments: {listed}" if given else "by the defaults, since it has no arguments"
    return f"In this {_kind(run)} run{window}, this task is the step to {work} and no other. It goes {how}."


def _kind(run: RunPlan) -> str:
    return run.kind.replace("_", "-")


def _work(run: RunPlan) -> str:
    form, (first, *rest) = run.form, run.stages
    if form.action != "learn":
        return _ACTIONS[form.action].format(run.window)
    missed = " and any window that was missed" if run.catch_up else ""
    start = f"join {run.window}{missed}" if first == "join" else f"evaluate {form.model_id}"
    if not rest:
        return f"{start}, and do nothing else"
    *middle, last = rest
    ending = (
        ", but not deploy" if last != "deploy" else " by force" if form.force else " if the evidence allows"
    )
    return f"{start}, then {', '.join(middle)}{' and ' if middle else ''}{last}{ending}"
