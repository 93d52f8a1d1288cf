"""Keep the lift's sums in the store, so that each window is read once and still counts once it is pruned.

Only the steps write here. Whatever is missing is worked out again from the joins.
"""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from banditflow.monitoring.lift.accumulate import (
    Accumulator,
    CumulativeSums,
    LiftWindow,
    against_of,
    settings_key,
)
from banditflow.monitoring.lift.holdout import KNOWN_UNITS
from banditflow.storage.caches import read_cache
from banditflow.storage.digests import digest
from banditflow.storage.parquet import damage_as_invalid
from banditflow.store.ledger.state import State
from banditflow.store.store import Store
from banditflow.times import to_ms

FOLDER = "lift"


class StoredSums:
    """The cumulative sums up to each window, and the units that a holdout has seen."""

    def __init__(self, store: Store, state: State, windows: list[LiftWindow]) -> None:
        self._store, self._windows, self._pruned_ms = store, windows, to_ms(state.pruned_before)
        self._folder = store.root / FOLDER / "sums"
        self._units_file = store.root / FOLDER / "units" / "units.parquet"  # erasure rewrites it, as a join's
        self._erasures = digest([erasure.as_of for erasure in state.erasures.values()])
        self._prefix = f"{settings_key(store.experiment)}."
        self._names = {entry.location.name for entry in self._folder.entries()}
        self._saved_ms = 0  # the end of the newest window whose sums were resumed or saved
        self._by_key = {
            name.removeprefix(self._prefix).partition("-")[0]: name for name in sorted(self._names)
        }

    def resume(self) -> tuple[CumulativeSums, pa.Table, list[LiftWindow]]:
        """Return the newest sums that still hold, the units known by then, and the windows after it."""
        units, until_ms = self._units()
        for count in range(len(self._windows), 0, -1):
            window = self._windows[count - 1]
            end_ms = to_ms(window.row_range.end)
            name = self._name_of(window) if window.is_pruned or end_ms <= until_ms else None
            if name and (cumulative := read_cache(self._folder / name, CumulativeSums.model_validate_json)):
                cumulative.known_share *= end_ms <= until_ms  # without the units, none is known to be new
                self._saved_ms = end_ms
                return cumulative, units.filter(pc.field("first_ms") < end_ms), self._windows[count:]
        is_whole = not any(window.is_pruned and window.holdout for window in self._windows)
        return CumulativeSums(known_share=float(is_whole)), KNOWN_UNITS.empty_table(), self._windows

    def _units(self) -> tuple[pa.Table, float]:
        """Return the known units, and the time until which they are known."""
        if against_of(self._store.experiment) == "uniform":
            return KNOWN_UNITS.empty_table(), float("inf")
        with suppress(pa.ArrowInvalid, KeyError), damage_as_invalid():  # a damaged file is written again
            if content := self._units_file.read():
                table = pq.read_table(pa.BufferReader(content))
                metadata = table.schema.metadata or {}
                if metadata[b"settings"] == self._prefix.encode():  # other settings skip other windows
                    return table.cast(KNOWN_UNITS), int(metadata[b"until_ms"])
        return KNOWN_UNITS.empty_table(), 0

    def save(self, window: LiftWindow, cumulative: CumulativeSums) -> None:
        """Store the sums up to a window."""
        self._saved_ms = to_ms(window.row_range.end)
        self._by_key[window.key] = name = self._current_name(window)
        (self._folder / name).replace(cumulative.model_dump_json().encode(), under=self._store.root)
        self._names.add(name)

    def save_units(self, accumulator: Accumulator) -> None:
        """Store the known units, without those that have not come since the oldest window that is kept."""
        if against_of(self._store.experiment) == "uniform" or not self._windows:
            return self._units_file.remove() if self._units_file.exists() else None
        table = accumulator.known.table.filter(pc.field("last_ms") > self._pruned_ms)
        metadata = {"until_ms": str(self._saved_ms), "settings": self._prefix}
        sink = pa.BufferOutputStream()
        pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
        return self._units_file.replace(bytes(sink.getvalue()), under=self._store.root)

    def delete_unneeded(self) -> None:
        """Delete the sums that no longer hold, and of the pruned windows all but the last."""
        kept = [window for window in self._windows if not window.is_pruned]
        last_pruned = [window for window in self._windows if window.is_pruned][-1:]
        for name in self._names - set(map(self._name_of, last_pruned + kept)):
            # Pruned windows cannot be summed again, so keep other settings' sums in case they are restored.
            is_irreplaceable = last_pruned and not name.startswith(self._prefix)
            if not is_irreplaceable and not name.startswith("."):  # another run's temporary file
                (self._folder / name).remove()

    def _current_name(self, window: LiftWindow) -> str:
        return f"{self._prefix}{window.key}-{self._erasures}.json"

    def _name_of(self, window: LiftWindow) -> str | None:
        """Return a window's file. After an erasure it is made again, unless the window's rows are gone."""
        if (name := self._current_name(window)) in self._names:
            return name
        return self._by_key.get(window.key) if window.is_pruned else None
