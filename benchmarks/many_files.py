"""One window in a store that holds very many log files, beside the same in one that holds few."""

import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from banditflow.config.experiment import Experiment
from banditflow.logs.locations import TimesInName
from banditflow.steps import join
from banditflow.steps.options import JoinOptions
from banditflow.store.store import Store
from benchmarks.history import window
from benchmarks.report import cpu_seconds, figure, heading

FEW, MANY = 1000, 276_000
PAST_HOURS = 48  # in which all those files arrived
WINDOWS, FILES_A_WINDOW, EVENTS_A_FILE = 5, 100, 100


def write_hour(folder: Path, hour: int, files: int, events: int, *, by_server: bool) -> None:
    for role in ("decisions", "rewards"):
        (place := folder / f"{role}/{window(hour).start:%Y/%m/%d/%H}").mkdir(parents=True)
        fields = (
            {"observation": [1], "action": 1, "action_prob": 0.5} if role == "decisions" else {"reward": 1}
        )
        for file in range(files // 2):
            second = window(hour).start.timestamp() + 7000 * file / files
            lines = [{"event_id": f"{hour}-{file}-{n}", "timestamp": second, **fields} for n in range(events)]
            text, hint = "".join(json.dumps(line) + "\n" for line in lines), TimesInName()
            hint.add(lines, len(text))
            (draft := place / ".draft").write_text(text)  # a server's file appears whole
            draft.rename(place / f"{file}.{role}{hint if by_server else ''}.jsonl")


def window_seconds(files: int, *, by_server: bool) -> float:
    """The median scheduled join, each by a store that is opened afresh. The past has been joined."""
    with TemporaryDirectory() as name:
        experiment, seconds = Experiment(name="benchmark", store=name, actions=3), []
        for hour in range(PAST_HOURS):
            write_hour(Path(name), hour, files // PAST_HOURS, 1, by_server=by_server)
        for hour in range(PAST_HOURS, PAST_HOURS + 3 + WINDOWS):
            write_hour(Path(name), hour, FILES_A_WINDOW, EVENTS_A_FILE, by_server=by_server)
            options = JoinOptions(window(hour), catch_up=True)
            seconds.append(cpu_seconds(lambda options=options: join.run(Store(experiment), options)))  # type: ignore[misc]
    return statistics.median(seconds[-WINDOWS:])


def main() -> None:
    heading(f"One window among {MANY:,} log files, in processor time")
    for whose, by_server in (("The server's", True), ("Others'", False)):
        few, many = (window_seconds(files, by_server=by_server) for files in (FEW, MANY))
        figure(f"{whose} files ({many:.2f} s): times among {FEW:,}", many / few, peer=f"{few:.2f} s")


if __name__ == "__main__":
    main()
