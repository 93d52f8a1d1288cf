"""Sum up a join from the notes that its Athena query wrote beside the rows. See sql/rows.sql."""

import json
import re
from base64 import b64decode
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from banditflow.jobs.join.amounts import Amount
from banditflow.jobs.join.spec import JoinResult, JoinSpec, account
from banditflow.schema import CATALOGUE_VERSION
from banditflow.storage.location import Location
from banditflow.store.erased import Erased
from banditflow.store.ledger.profile import DELAY_EDGES, Profile, Served
from banditflow.store.row_files import SET_ASIDE_FILE


class NoteTotals(NamedTuple):
    """The notes with one topic and key: their number, and the sums and bounds of their amounts."""

    lines: int = 0
    total: float = 0
    squares: float = 0
    lowest: float = 0
    highest: float = 0
    first_ms: int = 0
    digest: str = "0"


Notes = Mapping[str, Mapping[str, NoteTotals]]  # by topic and key
_AMOUNT = TypeAdapter(Amount)


def read_notes(files: Iterable[Location]) -> Notes:
    """Read the notes from their Parquet files, in which they borrow the columns of a row."""
    by_topic: dict[str, dict[str, NoteTotals]] = defaultdict(dict)
    for file in files:
        table = pq.read_table(pa.BufferReader(file.read_existing()))
        columns = ("action", "event_id", "action_probs", "time_ms", "observation")
        for row in table.select(columns).to_pylist():
            topic, key, (count, total, squares, lowest, highest), first_ms, digest = row.values()
            by_topic[topic][key] = NoteTotals(int(count), total, squares, lowest, highest, first_ms, digest)
    return by_topic


def summary(
    spec: JoinSpec, notes: Notes, names: Mapping[str, str], folder: Path, erased: Erased
) -> JoinResult:
    """Return the join's summary, and write its side files. `names` has each log's name by its address."""
    counted = {status: int(totals.total) for status, totals in notes["fate"].items()}
    accounts = account(list(map(_amount, notes["amount"])), counted, folder)
    rewards = defaultdict(NoteTotals, notes["rewards"])
    counts, whole = accounts["counts"], rewards["all"]
    if aside := [key.split(" ", 1) for key in notes["aside"]]:
        statuses, ids = zip(*aside, strict=True)
        pq.write_table(pa.table({"event_id": ids, "fate": statuses}), folder / SET_ASIDE_FILE)
    metrics = defaultdict(NoteTotals, notes["metric"])
    return JoinResult(
        rows=whole.lines,
        matched=rewards["matched"].lines,
        reward_sum=whole.total,
        reward_range=(whole.lowest, whole.highest),
        rows_digest=whole.digest,
        **accounts,
        metrics={name: (metrics[name].total, metrics[name].squares) for name in spec.metrics},
        catalogues=sorted(key for key in notes["catalogue"] if re.fullmatch(CATALOGUE_VERSION, key)),
        orders=int(notes["orders"].get("all", NoteTotals()).total) if spec.credit else None,
        profile=_profile(notes, counts, whole.squares),
        **(_malformed(spec, notes, names, folder, erased) if counts["malformed"] else {}),
    )


def _amount(note: str) -> Amount:
    """Read an amount from its note, in which every field is text."""
    fate, traits, *figures, sample = json.loads(note)
    metric, *flags, _ = json.loads(traits)
    named = json.loads(sample or "null") or [None] * 5
    return _AMOUNT.validate_python([fate, metric, *flags, *figures, *named])


def _profile(notes: Notes, counts: dict[str, int], squares: float) -> Profile:
    return Profile.of(
        counts,
        squares,
        actions={action: totals.lines for action, totals in notes["action"].items()},
        delays={(0, *DELAY_EDGES)[int(passed)]: totals.lines for passed, totals in notes["delay"].items()},
        revisions={
            int(revision): Served(first_ms=totals.first_ms, rows=totals.lines, reward_sum=totals.total)
            for revision, totals in notes["revision"].items()
        },
        places=[notes["place"][str(place + 1)][:2] for place in range(len(notes["place"]))],
    )


def _malformed(
    spec: JoinSpec, notes: Notes, names: Mapping[str, str], folder: Path, erased: Erased
) -> dict[str, Any]:
    """Athena does not number lines, so a malformed one is known by its file and text."""
    lines, placed = [], Counter[str]()
    for key, totals in sorted(notes["malformed"].items()):
        path, fault, raw, inside = json.loads(key)
        lines += [(names[path], None, fault, b64decode(raw))] * int(totals.total)
        placed[inside] += int(totals.total)
    return spec.keep_malformed(lines, folder, erased) | {
        "malformed_inside": placed["true"],
        "malformed_outside": placed["false"],
    }
