"""Compare units with those in the holdout, weighing each window by the holdout's share in it."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from banditflow.features.arrays import Floats, Indices, Mask
from banditflow.monitoring.lift.sums import Terms
from banditflow.monitoring.lift.window_rows import WindowRows
from banditflow.storage.digests import holdout_numbers

MAX_KNOWN_UNITS = 1_000_000  # beyond that, only a sample of the units is remembered
CHECKED_UNITS = 50_000  # of a window, to find its share
MISMATCH_LOG_RATIO = math.log(100_000)  # of likelihoods, beyond which a count contradicts a share
KNOWN_UNITS = pa.schema(
    {"unit_id": pa.string(), "draw": pa.float64(), "first_ms": pa.int64(), "last_ms": pa.int64()}
)


class ShareCheck(BaseModel):
    """The check for a sample ratio mismatch: how many new units the holdout got, and should have got.

    Later visits do not count, since an action may bring units back.
    """

    units: int = 0
    held: int = 0
    expected: float = 0

    def plus(self, held: Mask, share: float) -> "ShareCheck":
        """Return the check with these new units."""
        count = len(held)
        return ShareCheck(
            units=self.units + count, held=self.held + int(held.sum()), expected=self.expected + share * count
        )

    @property
    def fails(self) -> bool:
        return (
            bool(self.units)
            and _log_likelihood_ratio(self.held, self.units, self.expected / self.units) > MISMATCH_LOG_RATIO
        )


@dataclass(frozen=True)
class WindowUnits:
    """The units of one window. Every array has a value for each."""

    names: pa.Array
    first_rows: Indices  # of its earliest decision
    held: Mask
    is_mixed: bool  # whether any unit is both in and out of the holdout
    rewards: Floats
    times: Indices
    hashes: Floats

    @classmethod
    def of(cls, rows: WindowRows) -> Self:
        """Group rows that all have a unit."""
        encoded = rows.table["unit_id"].combine_chunks().dictionary_encode()
        unit, times = encoded.indices.to_numpy(), rows.table["time_ms"].to_numpy()
        order = np.lexsort((times, unit))
        first, held = order[np.diff(unit[order], prepend=-1) > 0], rows.numbers("holdout") > 0
        is_mixed = bool((held != held[first][unit]).any())
        rewards = np.bincount(unit, rows.numbers("reward")).astype(float)
        hashes = rows.numbers("draw")[first]
        return cls(encoded.dictionary, first, held[first], is_mixed, rewards, times[first], hashes)


@dataclass
class KnownUnits:
    """The units that have come since the holdout began. Only a first visit is sure to precede any effect."""

    table: pa.Table
    share: float = 1  # only units whose hash (the column `draw`) is below this are known

    def new_among(self, units: WindowUnits) -> Mask:
        """Mark the units that come for the first time."""
        known = self.table["unit_id"]
        is_known = pc.is_in(units.names, known.filter(pc.is_in(known, units.names)).combine_chunks())
        return np.asarray((units.hashes < self.share) & ~is_known.to_numpy(zero_copy_only=False))

    def add(self, units: WindowUnits, is_new: Mask, end_ms: int) -> None:
        """Remember the units of a window."""
        last = pc.if_else(pc.is_in(self.table["unit_id"], units.names), end_ms, self.table["last_ms"])
        new = [units.names.filter(is_new), units.hashes[is_new], units.times[is_new]]
        added = pa.table([*new, np.full(is_new.sum(), end_ms)], schema=KNOWN_UNITS)
        self.table = pa.concat_tables([self.table.set_column(3, "last_ms", last), added]).combine_chunks()
        while len(self.table) > MAX_KNOWN_UNITS:
            self.share /= 2
            self.table = self.table.filter(pc.field("draw") < self.share)


class HoldoutShare(BaseModel):
    """The holdout's share in a window."""

    value: float
    is_ours: bool = False  # the units are those that the server's hash of unit_id picks
    fits: bool = True  # False if the share changed within the window, or is not the expected one


def share_in(
    experiment: str, units: WindowUnits, is_new: Mask, configured: float, before: HoldoutShare | None
) -> HoldoutShare:
    """Return a window's share. The file's setting may have changed between serving and joining it.

    The holdout is the units whose number is below the share, so the server's logs show the share. For other
    logs it is the `configured` one, unless the count of units contradicts that.
    """
    candidates = [before.value, configured] if before else [configured]
    step = len(units.held) // CHECKED_UNITS + 1
    numbers = np.array(holdout_numbers(experiment, units.names[::step].to_pylist()))
    held = units.held[::step]
    low, high = numbers[held].max(initial=-1), numbers[~held].min(initial=1)
    count, total = int(units.held.sum()), len(units.held)
    beyond_chance = math.comb(min(len(held), 100), min(int(held.sum()), int((~held).sum()), 10)) > 1e6
    was_drawn_by_server = bool(before and before.is_ours)
    if low < high and not units.is_mixed:
        fitting = [share for share in candidates if low < share <= high]
        if fitting and (was_drawn_by_server or beyond_chance):
            return HoldoutShare(value=configured if configured in fitting else fitting[0], is_ours=True)
        if beyond_chance:
            return HoldoutShare(value=_roundest(low, high), is_ours=True)
    if was_drawn_by_server or units.is_mixed:  # the share changed within the window
        return HoldoutShare(value=configured, is_ours=was_drawn_by_server, fits=False)
    if not count and not (before and before.value):
        return HoldoutShare(value=0)  # the holdout had not begun
    share = configured
    if (
        before
        and _log_likelihood_ratio(count, total, configured)
        - _log_likelihood_ratio(count, total, before.value)
        > MISMATCH_LOG_RATIO
    ):
        share = before.value
    new_are_off = (
        _log_likelihood_ratio(int(units.held[is_new].sum()), int(is_new.sum()), share) > MISMATCH_LOG_RATIO
    )
    still_off = (
        bool(before and not before.fits) and _log_likelihood_ratio(count, total, share) > MISMATCH_LOG_RATIO
    )
    return HoldoutShare(value=share, fits=not (new_are_off or still_off))


def terms_of(rows: WindowRows, units: WindowUnits, is_new: Mask, share: float) -> Terms:
    """Return the terms of a window in which this share of all units was in the holdout."""
    held, zeros = rows.numbers("holdout"), np.zeros(len(rows.table))
    return Terms(
        bucket=rows.buckets,
        reward=rows.numbers("reward"),
        held=held,
        contrast=1 - held / share,
        covariates=rows.covariates(units.first_rows[is_new], units.rewards[is_new]),
        null_contrast=(1 - held) / share**0.5,
        square=zeros + 1 / share,
        unsupported=zeros,
        variance=zeros,
        count=1 / rows.share,
    )


def _log_likelihood_ratio(held: int, units: int, share: float) -> float:
    """Return the log of how much likelier this count is at the observed share than at `share`."""
    sides = ((held, share), (units - held, 1 - share))
    return sum(count * math.log(count / units / max(chance, 1e-300)) for count, chance in sides if count)


def _roundest(low: float, high: float) -> float:
    """Return the number with the fewest decimals that lies above `low`, and up to `high`."""
    middle = (low + high) / 2
    return next((share for digits in range(1, 12) if low < (share := round(middle, digits)) <= high), middle)
