"""Choose the data that a training splits into training rows and test rows. It learns the rest whole."""

from collections.abc import Sequence

from banditflow.config.experiment import trial_configs
from banditflow.monitoring.parts import with_all_parts
from banditflow.steps.lineage import learned_units, unlearned
from banditflow.store.ledger.records import LOGS
from banditflow.store.ledger.state import State
from banditflow.store.sources import Source
from banditflow.store.store import Store
from banditflow.times import ALL_TIME

VALIDATION_ROWS = 1000  # to choose among trials on; older rows would hide a drift


def sources_to_split(
    store: Store, state: State, sources: Sequence[Source], *, for_proof: bool
) -> list[Source]:
    """Return the sources whose rows above `split` the gate, or the choice among trials, is about to use."""
    experiment, split = store.experiment, store.experiment.split
    windows = [source for source in reversed(sources) if source.dataset == LOGS and source.rows]
    imports = [source for source in sources if source.dataset != LOGS]
    if not windows:
        return list(sources)
    # Split the newest window, and imports that reach into it, which may repeat its rows.
    to_split = [source for source in windows if source.output == windows[0].output]
    to_split += [source for source in imports if source.end > windows[0].start]
    # Models are judged on closed windows, so rows stay test rows until their window has closed.
    still_open = {join.id for join in state.windows(ALL_TIME) if join.open_metrics}
    to_split += [source for source in windows if source.output in still_open]
    closed = [source for source in with_all_parts(windows) if source.output not in still_open]
    to_split += [source for source in closed if source.output == closed[0].output]
    if for_proof:
        served = [span for model_id in state.serving.models for span in state.models[model_id].learned]
        unseen = [source for source in (*closed, *imports) if any(unlearned(source.row_range(), served))]
        to_split += enough_sources(unseen, experiment.gate.min_rows, 1 - split, count_imports=False)
    if experiment.trials and len(trial_configs(experiment)) > 1:
        share = (1 - split) * experiment.trials.validation
        to_split += enough_sources(
            [*with_all_parts(windows), *imports], VALIDATION_ROWS, share, count_imports=False
        )
    if len(set(to_split)) == len(sources):
        return list(sources)
    # If units keep one action, split every source: a unit with any learned row is no longer evidence.
    learned = [source.row_range(split).as_learned() for source in sources]
    by_unit = learned_units(
        store, state, [source.row_range(above=split) for source in set(to_split)], learned
    )
    return list(sources) if by_unit else to_split


def enough_sources(
    sources: Sequence[Source], min_rows: int, share: float, *, count_imports: bool = True
) -> list[Source]:
    """Return the first sources whose `share` of rows adds up to `min_rows`."""
    enough, rows = [], 0.0
    for source in sources:
        if rows < min_rows:
            enough.append(source)
            if count_imports or source.dataset == LOGS:
                rows += share * source.rows + 1e-6  # so that rounding does not take one more
    return enough
