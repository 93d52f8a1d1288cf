"""How every benchmark prints: a figure, its peer, its bar, and whether the bar is met."""

import os
import platform
import time
from collections.abc import Callable


def heading(title: str) -> None:
    print(f"\n{title} ({os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()})")
    _line("Case", "banditflow", "Peer", "Bar", "")


def figure(
    case: str,
    value: float,
    *,
    peer: str = "",
    at_most: float | None = None,
    at_least: float | None = None,
    form: str = "{:.3g}",
) -> None:
    """`form` shows the value and its bars, such as "{:.1%}" or "{:.2f} s"."""
    limits = {"at least": at_least, "at most": at_most}
    bars = [f"{words} {form.format(limit)}" for words, limit in limits.items() if limit is not None]
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    _line(case, form.format(value), peer, ", ".join(bars), ("met" if met else "MISSED") if bars else "")


def remark(case: str, *, peer: str = "") -> None:
    """Print a line that has no figure of ours."""
    _line(case, "", peer, "", "")


def cpu_seconds(work: Callable[[], object]) -> float:
    """Processor time of all this process's threads, which other load on the machine hardly changes."""
    start = time.process_time()
    work()
    return time.process_time() - start


def _line(case: str, value: str, peer: str, bar: str, outcome: str) -> None:
    print(f"{case:<56}  {value:>10}  {peer:<36}  {bar:<18}  {outcome}".rstrip(), flush=True)
