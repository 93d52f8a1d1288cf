"""The page's charts, as Plotly figures with `keys` for a legend. Plotly reads tags, so text is escaped."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from html import escape
from typing import Any

import numpy as np

from banditflow.report.history import PooledReward, ServedChange
from banditflow.report.names import ActionNames
from banditflow.store.ledger.profile import DELAY_EDGES
from banditflow.store.ledger.records import Join
from banditflow.store.ledger.state import State
from banditflow.times import show_clock, show_duration

Figure = dict[str, Any]
BLUE, GREEN, AMBER, RED, GREY, VIOLET = "#3b82f6", "#16a34a", "#f59e0b", "#ef4444", "#94a3b8", "#8b5cf6"
_MARKERS = {
    "promotion": ("triangle-up", "▲", GREEN),
    "canary": ("diamond", "◆", AMBER),
    "forced": ("star", "★", VIOLET),
    "rollback": ("triangle-down", "▼", RED),
}
_ACTION_COLOURS = (BLUE, AMBER, GREEN, RED, VIOLET, "#06b6d4", "#ec4899", "#a16207")


def reward(state: State, windows: Sequence[Join], changes: Sequence[ServedChange]) -> Figure:
    """Chart each window's mean reward, with a mark for each change of what is served."""
    times = [show_clock(join.start + (join.end - join.start) / 2) for join in windows]
    pooled = [PooledReward.of([join]) for join in windows]
    means, half_widths = np.array([(window.mean, window.half_width) for window in pooled]).T
    lowest = min(join.reward_range[0] for join in windows)
    highest = max(join.reward_range[1] for join in windows)
    band = {"x": times, "mode": "lines", "line": {"width": 0}, "hoverinfo": "skip"}
    traces = [
        band | {"y": np.minimum(means + half_widths, highest).tolist()},
        band
        | {
            "y": np.maximum(means - half_widths, lowest).tolist(),
            "fill": "tonexty",
            "fillcolor": f"{BLUE}33",
        },
        {"x": times, "y": means.tolist(), "name": "mean reward", "marker": {"color": BLUE}},
    ]
    keys = [("━", BLUE, "mean reward, with its 95% interval")]
    shown = [change for change in changes if change.first_served >= windows[0].start]
    for height, (kind, (symbol, sign, colour)) in enumerate(_MARKERS.items()):
        if marks := [mark for mark in shown if mark.kind == kind]:
            keys.append((sign, colour, kind))
            traces.append(
                {
                    # A change that no window shows yet stays at the edge, rather than stretch the axis.
                    "x": [show_clock(min(mark.first_served, windows[-1].end)) for mark in marks],
                    "y": [height] * len(marks),
                    "yaxis": "y2",
                    "name": kind,
                    "mode": "markers",
                    "marker": {"symbol": symbol, "color": colour, "size": 11},
                    "hovertext": [_escaped(state.numbered(str(mark.deployment.serving))) for mark in marks],
                    "hoverinfo": "text",
                }
            )
    lane = {"domain": [0, 0.16], "visible": False, "range": [-1, len(_MARKERS)], "fixedrange": True}
    x_axis: dict[str, Any] = {"anchor": "y2"}
    if len(windows) == 1:  # around one point, Plotly would count milliseconds
        margin = (windows[0].end - windows[0].start) / 10
        x_axis["range"] = [show_clock(windows[0].start - margin), show_clock(windows[0].end + margin)]
    return {
        "data": traces,
        "keys": keys,
        "layout": {"yaxis": {"domain": [0.18, 1]}, "yaxis2": lane, "xaxis": x_axis},
    }


def commonest_actions(windows: Sequence[Join]) -> list[str]:
    """Return the actions that get a colour in the chart of shares."""
    totals = sum((Counter(join.profile.actions) for join in windows if join.profile), Counter[str]())
    return [name for name, _ in totals.most_common(len(_ACTION_COLOURS))]


def action_shares(windows: Sequence[Join], shown: ActionNames) -> Figure:
    """Chart the commonest actions' shares of each window."""
    counts = [join.profile.actions if join.profile else {} for join in windows]
    names = commonest_actions(windows)
    series = [
        (shown.short(name), colour, [taken.get(name, 0) for taken in counts])
        for name, colour in zip(names, _ACTION_COLOURS, strict=False)
    ]
    rest = [
        join.rows - sum(taken.get(name, 0) for name in names)
        for join, taken in zip(windows, counts, strict=True)
    ]
    if any(rest):
        series.append(("all others", GREY, rest))
    return _stacked(windows, series)


def join_health(windows: Sequence[Join]) -> Figure:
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


def delays(windows: Sequence[Join]) -> Figure:
    """Chart how long rewards took to arrive."""
    totals = sum((Counter(join.profile.delays) for join in windows if join.profile), Counter[int]())
    starts = [edge for edge in (0, *DELAY_EDGES) if edge <= max([180, *totals])]
    labels = [*(f"≤ {show_duration(timedelta(seconds=edge))}" for edge in DELAY_EDGES), "longer"]
    counts = [totals[edge] for edge in starts]
    bars = {"type": "bar", "x": labels[: len(starts)], "y": counts, "marker": {"color": BLUE}}
    return {"data": [bars], "keys": [], "layout": {"yaxis": {"tickformat": ",d"}}}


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
            "x": [show_clock(join.start) for join in windows],
            "y": (counts / whole).round(4).tolist(),
            "name": _escaped(name),
            "marker": {"color": colour},
        }
        for name, colour, counts in series
    ]
    return {
        "data": traces,
        "keys": [("■", colour, name) for name, colour, _ in series],
        "layout": {"barmode": "stack", "yaxis": {"tickformat": ".0%" if shares else ",d"}},
    }


def _escaped(text: str) -> str:
    return escape(text, quote=False)  # Plotly would show the entities for quotes as they are
