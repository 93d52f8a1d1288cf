"""The page's charts, as Plotly figures with a `legend` each. Plotly reads tags, so text is escaped."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from html import escape
from typing import Any

import numpy as np

from banditflow.evaluation.estimators import Z_95
from banditflow.monitoring.deployments import served_changes
from banditflow.monitoring.joins import reward_totals
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.report.names import ActionNames
from banditflow.store.ledger.profile import DELAY_EDGES
from banditflow.store.ledger.records import Join
from banditflow.times import MILLISECOND, show_clock, show_duration

Figure = dict[str, Any]
BLUE, GREEN, AMBER, RED, GREY, VIOLET = "#3b82f6", "#16a34a", "#f59e0b", "#ef4444", "#94a3b8", "#8b5cf6"
_MARKERS = {
    "promotion": ("triangle-up", "▲", GREEN),
    "canary": ("diamond", "◆", AMBER),
    "forced": ("star", "★", VIOLET),
    "rollback": ("triangle-down", "▼", RED),
    "held back": ("x", "✖", RED),
}
_ACTION_COLOURS = (BLUE, AMBER, GREEN, RED, VIOLET, "#06b6d4", "#ec4899", "#a16207")


def figures(summary: ExperimentSummary, names: ActionNames) -> dict[str, Figure]:
    """Return the charts of an experiment that has windows, by their ids on the page."""
    return {
        "reward": _reward(summary),
        "shares": _action_shares(summary.joins, summary.commonest_actions, names),
        "health": _join_health(summary.joins),
        "delays": _delays(summary.joins),
    }


def _reward(summary: ExperimentSummary) -> Figure:
    """Chart each window's mean reward, with a mark for each change of what is served."""
    windows, state = summary.joins, summary.state
    times = list(map(_middle, windows))
    means = list(map(summary.known_parts.mean_reward, windows))
    traces = [
        _intervals(list(filter(None, map(summary.known_parts.added_to, windows)))),
        {"x": times, "y": means, "name": "mean reward", "marker": {"color": BLUE}},
    ]
    legend = [("━", BLUE, "mean reward, with its 95% interval")]
    if summary.parts:  # the newest windows may still wait for a part
        name, line = "without its parts", {"color": GREY, "dash": "dot"}
        traces.append({"x": times, "y": [join.mean_reward for join in windows], "name": name, "line": line})
        legend.append(("┅", GREY, name))
    marks: dict[str, list[tuple[str, str]]] = {kind: [] for kind in _MARKERS}
    marks["held back"] = [
        (_middle(join), ", ".join(join.failed_checks)) for join in windows if join.failed_checks
    ]
    for change in served_changes(state):
        if change.kind in marks and change.first_served >= windows[0].start:
            # A change that no window shows yet stays at the edge, rather than stretch the axis.
            at = show_clock(min(change.first_served, windows[-1].end))
            marks[change.kind].append((at, state.numbered(str(change.deployment.serving))))
    for height, (kind, (symbol, glyph, colour)) in enumerate(_MARKERS.items()):
        if marks[kind]:
            legend.append((glyph, colour, kind))
            traces.append(
                {
                    "x": [at for at, _ in marks[kind]],
                    "y": [height] * len(marks[kind]),
                    "yaxis": "y2",
                    "name": kind,
                    "mode": "markers",
                    "marker": {"symbol": symbol, "color": colour, "size": 11},
                    "hovertext": [_escaped(text) for _, text in marks[kind]],
                    "hoverinfo": "text",
                }
            )
    marks_axis = {"domain": [0, 0.2], "visible": False, "range": [-1, len(_MARKERS)], "fixedrange": True}
    margin = (windows[-1].end - windows[0].start) / 20
    x_range = [show_clock(windows[0].start - margin), show_clock(windows[-1].end + margin)]
    has_marks = any(marks.values())
    x_axis = {"anchor": "y2" if has_marks else "y", "range": x_range}
    layout = {"yaxis": {"domain": [0.22 if has_marks else 0, 1]}, "yaxis2": marks_axis, "xaxis": x_axis}
    return {"data": traces, "legend": legend, "layout": layout}


def _intervals(windows: Sequence[Join]) -> Figure:
    """Return a trace with a bar for each window, which spans the 95% interval of its mean reward."""
    lowest = min((join.reward_range[0] for join in windows), default=0)
    highest = max((join.reward_range[1] for join in windows), default=0)
    totals = list(map(reward_totals, windows))
    lows = [max(total.mean - Z_95 * total.error, lowest) for total in totals]
    highs = [min(total.mean + Z_95 * total.error, highest) for total in totals]
    return {
        "type": "bar",
        "name": "interval",
        "x": list(map(_middle, windows)),
        "width": [(join.end - join.start) / MILLISECOND for join in windows],
        "base": lows,
        "y": np.subtract(highs, lows).tolist(),
        "marker": {"color": f"{BLUE}33", "line": {"width": 0}},
        "hoverinfo": "skip",
    }


def _action_shares(windows: Sequence[Join], actions: Sequence[str], names: ActionNames) -> Figure:
    """Chart these actions' shares of each window."""
    counts = [join.profile.actions if join.profile else {} for join in windows]
    series = [
        (names.short(action), colour, [taken.get(action, 0) for taken in counts])
        for action, colour in zip(actions, _ACTION_COLOURS, strict=False)
    ]
    rest = [
        join.rows - sum(taken.get(action, 0) for action in actions)
        for join, taken in zip(windows, counts, strict=True)
    ]
    if any(rest):
        series.append(("all others", GREY, rest))
    return _stacked(windows, series)


def _join_health(windows: Sequence[Join]) -> Figure:
    """Chart each window's decisions, and the lines that were set aside."""

    def lines(*statuses: str) -> list[int]:
        return [sum(map(join.lines, statuses)) for join in windows]

    series = [
        ("got a reward", GREEN, [join.matched for join in windows]),
        ("got none", GREY, [join.rows - join.matched for join in windows]),
        ("late", AMBER, lines("rewards_late")),
        ("duplicate", VIOLET, lines("decisions_duplicate", "decisions_conflicting", "rewards_duplicate")),
        ("malformed", RED, lines("malformed")),
    ]
    return _stacked(windows, series, shares=False)


def _delays(windows: Sequence[Join]) -> Figure:
    """Chart how long rewards took to arrive."""
    totals = sum((Counter(join.profile.delays) for join in windows if join.profile), Counter[int]())
    starts = [edge for edge in (0, *DELAY_EDGES) if edge <= max([180, *totals])]
    labels = [*(f"≤ {show_duration(timedelta(seconds=edge))}" for edge in DELAY_EDGES), "longer"]
    counts = [totals[edge] for edge in starts]
    bars = {"type": "bar", "x": labels[: len(starts)], "y": counts, "marker": {"color": BLUE}}
    return {"data": [bars], "legend": [], "layout": {"yaxis": {"tickformat": ",d"}}}


def _stacked(
    windows: Sequence[Join], series: Sequence[tuple[str, str, list[int]]], *, shares: bool = True
) -> Figure:
    # Bars show few windows best, and areas many.
    areas = {"stackgroup": "all", "mode": "lines", "line": {"width": 0}}
    shape = {"type": "bar"} if len(windows) <= 60 else areas
    whole = np.array([join.rows if shares else 1 for join in windows])
    traces = [
        shape
        | {
            "x": list(map(_middle, windows)),
            "y": (counts / whole).round(4).tolist(),
            "name": _escaped(name),
            "marker": {"color": colour},
        }
        for name, colour, counts in series
    ]
    return {
        "data": traces,
        "legend": [("■", colour, name) for name, colour, _ in series],
        "layout": {"barmode": "stack", "yaxis": {"tickformat": ".0%" if shares else ",d"}},
    }


def _middle(window: Join) -> str:
    return show_clock(window.start + (window.end - window.start) / 2)


def _escaped(text: str) -> str:
    return escape(text, quote=False)  # Plotly would show the entities for quotes as they are
