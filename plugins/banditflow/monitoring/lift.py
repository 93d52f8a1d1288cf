"""What the experiment has earned beyond the application's own rule, measured on the holdout."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from banditflow.evaluation.lift import MIN_UNITS, MIN_UNUSUAL, Group, lift_over
from banditflow.formatting import format_number, pluralize
from banditflow.store.ledger.state import State
from banditflow.store.reading import read_units
from banditflow.store.sources import source_of
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span

MAX_WINDOWS = 336
MAX_ROWS = 5_000_000


def lift(store: Store, state: State) -> dict[str, Any] | None:
    """Over the newest healthy windows, with raw rewards. None for an experiment without a holdout."""
    baseline = store.experiment.baseline
    if not baseline or not baseline.holdout:
        return None
    windows: list[tuple[Span, pa.Table]] = []
    for segment in reversed(state.usable(ALL_TIME)):
        if len(windows) >= MAX_WINDOWS or sum(table.num_rows for _, table in windows) >= MAX_ROWS:
            break
        if segment.join.rows:
            windows.append((segment.span, read_units(store, source_of(segment).part())))
    # Before the holdout began, there was nothing to compare with.
    while windows and not pc.any(windows[-1][1]["holdout"]).as_py():
        windows.pop()
    if not windows:
        return _unknown("no decision of the holdout is joined yet. Do requests carry a unit_id?")
    rows = pa.concat_tables([table for _, table in windows], promote_options="permissive")
    holdout, others = _group(rows.filter(pc.field("holdout"))), _group(rows.filter(~pc.field("holdout")))
    if not (gain := lift_over(holdout, others)):
        return _unknown(
            f"it takes {MIN_UNITS} units on each side, and {MIN_UNUSUAL} in the holdout whose rewards "
            f"stand out. The holdout has {pluralize(len(holdout.rewards), 'unit')}, and "
            f"the rest {len(others.rewards):,}."
        )
    span = Span(start=windows[-1][0].start, end=windows[0][0].end)
    share = f", or {gain.value / holdout.mean:+z.1%}" if holdout.mean > 0 else ""
    total = {name: each * others.decisions.sum() for name, each in gain}
    return gain.model_dump() | {
        "total": total,
        "start": span.start,
        "end": span.end,
        "holdout": _totals(holdout),
        "others": _totals(others),
        "sentence": f"Lift over the holdout: {_amount(gain.value)} a decision{share} (95% interval "
        f"{_amount(gain.low)} to {_amount(gain.high)}). {len(others.rewards):,} units earned "
        f"{format_number(others.mean)}, and {len(holdout.rewards):,} held out {format_number(holdout.mean)}, "
        f"from {span}. "
        f"In all that is {_amount(total['value'])} ({_amount(total['low'])} to {_amount(total['high'])}).",
    }


def _amount(gain: float) -> str:
    return format_number(gain, signed=True)


def _unknown(why: str) -> dict[str, Any]:
    return {"value": None, "low": None, "high": None, "sentence": f"The lift is not known yet: {why}"}


def _group(rows: pa.Table) -> Group:
    units = rows.group_by("unit_id").aggregate([("reward", "sum"), ("reward", "count")])
    return Group(units["reward_sum"].to_numpy(), units["reward_count"].to_numpy().astype(float))


def _totals(group: Group) -> dict[str, float]:
    return {"units": len(group.rewards), "decisions": int(group.decisions.sum()), "reward": group.mean}
