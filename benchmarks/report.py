"""How every benchmark prints: a case, our figure, and its peer's."""

import os
import platform
import time
from collections.abc import Callable


def heading(title: str) -> None:
    """Print a table's title, with the machine, and its column names."""
    print(f"\n{title} ({os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()})")
    _line("Case", "banditflow", "Peer")


def figure(case: str, value: float, *, peer: str = "", form: str = "{:.3g}") -> None:
    """Print one figure in a format such as "{:.1%}" or "{:.2f} s"."""
    _line(case, form.format(value), peer)


def remark(case: str, *, peer: str = "") -> None:
    """Print a line that has no figure of ours."""
    _line(case, "", peer)


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the processor time of all this process's threads, which other load hardly changes."""
    start = time.process_time()
    work()
    return time.process_time() - start


def _line(case: str, value: str, peer: str) -> None:
    print(f"{case:<56}  {value:>10}  {peer}".rstrip(), flush=True)
