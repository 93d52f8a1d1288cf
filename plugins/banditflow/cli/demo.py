"""The commands under "Try it"."""

import logging
import math
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from banditflow.cli.charts import curve
from banditflow.cli.common import ConfigPath, Json, open_store, print_result, progress, table
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.formatting import format_number

if TYPE_CHECKING:
    from banditflow.demo.world import WindowOutcome

AT_EACH_END = 4  # the rows shown at each end of a long table
HomeFolder = Annotated[
    Path, typer.Option(help="Where to keep the experiment, its store and a private Airflow.")
]


def demo(
    home: HomeFolder = Path("banditflow-demo"),
    windows: Annotated[
        int, typer.Option(min=1, max=1000, help="Hours to replay; with --campaign, days.")
    ] = 6,
    catalogue: Annotated[
        bool, typer.Option("--catalogue", help="Replay a shop with 6,000 items, stock and purchases.")
    ] = False,
    campaign: Annotated[
        bool, typer.Option("--campaign", help="Replay a daily e-mail that reads and writes SQL tables.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Watch the real server and the real DAG learn from a public data set. Replaces an earlier demo."""
    from banditflow.demo.home import Home
    from banditflow.demo.replay import EVENTS, replay, replay_campaign
    from banditflow.demo.traffic import CUSTOMERS

    if campaign and catalogue:
        raise ConfigError("Choose either --campaign or --catalogue.")
    project = Home(home, "demo", "campaign" if campaign else "shop" if catalogue else "shuttle")
    if campaign:
        progress(f"Replaying {windows} days of e-mail to {CUSTOMERS:,} customers, with Airflow's two DAGs.")
        outcomes = _with_progress(replay_campaign(project, windows), windows)
    else:
        progress(f"Replaying {windows} hours of {EVENTS:,} decisions each; after each, Airflow runs the DAG.")
        outcomes = _with_progress(replay(project, windows, catalogue=catalogue), windows)
    command, config = _command_name(), _quoted_short_path(project.config)
    print_result(
        as_json,
        {"windows": [outcome.summary() for outcome in outcomes], "config": str(project.config)},
        *_by_window(outcomes),
        f"See it as charts:  {command} report {config}",
        f"Ask what is live:  {command} status {config}",
        f"Watch in Airflow:  {command} up",
        f"Start your own:    {command} init my-airflow-project",
    )


def up(
    home: HomeFolder = Path("banditflow-up"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of the Airflow UI.")] = 8080,
    database: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="BANDITFLOW_DATABASE",
            help="An empty PostgreSQL database for Airflow's tables, in place of SQLite.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Start Airflow, the model server and demo traffic on this machine. Ctrl-C stops them."""
    from banditflow.demo import live
    from banditflow.demo.home import Home

    project = Home(home, "up")

    def ready(airflow: str, server: str) -> None:
        print_result(
            as_json,
            {"airflow": airflow, "server": server, "config": str(project.config)},
            f"Airflow:      {airflow}/dags/shuttle",
            f"Model server: {server}",
            f"Experiment:   {project.config}",
            f"To see an alarm, make the file {project.broken}. Remove it to repair the traffic.",
            "The DAG runs every minute. Ctrl-C stops everything.",
        )

    live.run(project, port, database, progress, ready)


def init(
    project: Annotated[
        Path, typer.Argument(metavar="DIR", help="An Airflow project: the folder that holds dags/.")
    ],
    name: Annotated[str, typer.Option(help="The name of the experiment and its DAG.")] = "offers",
    as_json: Json = False,
) -> None:
    """Write a starter experiment and DAG file into an Airflow project."""
    from banditflow.demo import home

    Experiment.parse({"name": name, "store": "."}, "--name")
    written = home.init(project, name)
    config = str(written[0])
    advice = f"Edit the actions in it, then start the server: {_command_name()} serve {shlex.quote(config)}"
    lines = [f"Wrote {path}" for path in reversed(written)]
    print_result(as_json, {"config": config, "files": written}, *lines, advice)


def simulate(
    data: Annotated[Path, typer.Argument(help="CSV, or CSV.gz, whose column `label` is the best action.")],
    windows: Annotated[int, typer.Option(min=1, max=100_000, help="How many windows to run.")] = 20,
    events: Annotated[int, typer.Option(min=1, max=10_000_000, help="Decisions in each window.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the random draws.")] = 0,
    click_rates: Annotated[
        str, typer.Option(metavar="LOW,HIGH", help="How often a wrong action, and the best one, earn 1.")
    ] = "0,1",
    no_gate: Annotated[bool, typer.Option("--no-gate", help="Deploy every model.")] = False,
    config: Annotated[
        Path | None, typer.Option(help="Take the settings, not the store, from this experiment.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the whole loop on labelled data, without Airflow."""
    from banditflow.demo.world import World
    from banditflow.demo.world import simulate as simulate_world

    experiment = Experiment.load(config) if config else Experiment(name="simulation", store=".")
    if no_gate:
        experiment = experiment.model_copy(
            update={"gate": experiment.gate.model_copy(update={"enabled": False})}
        )
    world = World(data, seed, _rates(click_rates), named=bool(experiment.features.given))
    outcomes = _with_progress(
        simulate_world(world, experiment, windows=windows, events=events, seed=seed), windows
    )
    regret = fmean(outcome.regret or 0 for outcome in outcomes[1:] or outcomes)
    decisions = "decisions after the first window" if windows > 1 else "decisions"
    summary = f"Regret {regret:.4f}: the share of {decisions} that missed the best action."
    content = {"regret": regret, "windows": [outcome.summary() for outcome in outcomes]}
    print_result(as_json, content, *_by_window(outcomes), summary)


def forecast(
    config: ConfigPath,
    events: Annotated[
        int | None, typer.Option(help="Decisions in a window. By default, as many as the logs have.")
    ] = None,
    windows: Annotated[int, typer.Option(help="How many windows to run.")] = 12,
    as_json: Json = False,
) -> None:
    """Forecast from imported or joined logs what the loop would earn, and when. Nothing is stored."""
    from banditflow.forecast import run

    logging.getLogger("banditflow").setLevel(logging.ERROR)  # warnings would be about simulated traffic
    result = run.forecast(open_store(config), events, windows, progress)
    largest = max(max(gain.high, -gain.low) for gain in result.gains)
    decimals = max(2 - math.floor(math.log10(largest or 1)), 0)  # the same in every row
    rows = [
        (number, f"{reward.value:z,.{decimals}f}", *(f"{end:+z,.{decimals}f}" for _, end in gain))
        for number, (reward, gain) in enumerate(zip(result.rewards, result.gains, strict=True), 1)
    ]
    gains = table(["Window", "Mean reward", "Gain", "Low", "High"], rows, range(5))
    print_result(as_json, result.as_json(), *([gains] if result.has_effect else []), *result.sentences())


def _rates(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan  # fails the check below
    if not 0 <= low < high <= 1:
        raise ConfigError(
            f"--click-rates is {text!r}: give two probabilities, the lower first, like 0.02,0.06."
        )
    return low, high


def _with_progress(outcomes: Iterable["WindowOutcome"], windows: int) -> list["WindowOutcome"]:
    finished = []
    for outcome in outcomes:
        finished.append(outcome)
        progress(f"Window {len(finished)} of {windows}: reward {format_number(outcome.reward)}")
    return finished


def _by_window(outcomes: list["WindowOutcome"]) -> Iterator[RenderableType]:
    rewards = [outcome.reward for outcome in outcomes]
    first, last = format_number(rewards[0]), format_number(rewards[-1])
    yield ""
    if len(rewards) > 1:
        yield f"The mean reward went from {first} to {last} in {len(rewards):,} windows."
        yield from ("", *curve(rewards))
    else:
        yield f"The mean reward was {first}, before any learning."
    rows = [
        (str(number), format_number(outcome.reward, padded=True), outcome.headline)
        for number, outcome in enumerate(outcomes, 1)
    ]
    if len(rows) > 2 * AT_EACH_END + 1:
        rows[AT_EACH_END:-AT_EACH_END] = [("...", "", "")]
    yield from ("", table(["Window", "Reward", "What happened then"], rows, (0, 1)), "")


def _quoted_short_path(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


def _command_name() -> str:
    """Return how to call this command again: by its path, unless its environment is active."""
    called = Path(sys.argv[0])
    if called.name != "banditflow" or shutil.which("banditflow") == str(called):
        return "banditflow"
    return shlex.quote(sys.argv[0])
