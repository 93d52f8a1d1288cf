"""The command `forecast`."""

import logging
import math
from typing import Annotated

import typer

from banditflow.cli.common import ConfigPath, Json, open_store, print_result, progress, table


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
