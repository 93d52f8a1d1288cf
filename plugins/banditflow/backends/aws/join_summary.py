"""A join's summary, from the notes that its query wrote beside the rows. See sql/rows.sql."""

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


class RowGroupSummary(NamedTuple):
    notes: int = 0
    total: float = 0
    squares: float = 0
    lowest: float = 0
    highest: float = 0
    first_ms: int = 0
    digest: str = "0"


Tallies = Mapping[str, Mapping[str, RowGroupSummary]]  # by topic and key
_AMOUNT = TypeAdapter(Amount)


def read_tallies(files: Iterable[Location]) -> Tallies:
    tallies: dict[str, dict[str, RowGroupSummary]] = defaultdict(dict)
    for file in files:
        table = pq.read_table(pa.BufferReader(file.read_existing()))
        columns = ("action", "event_id", "action_probs", "time_ms", "observation")
        for topic, key, figures, first_ms, digest in zip(
            *(table[c].to_pylist() for c in columns), strict=True
        ):
            notes, total, squares, lowest, highest = figures
            tallies[topic][key] = RowGroupSummary(
                int(notes), total, squares, lowest, highest, first_ms, digest
            )
    return tallies


def summary(
    spec: JoinSpec, tallies: Tallies, names: Mapping[str, str], folder: Path, erased: Erased
) -> JoinResult:
    """Also writes the lines that were not used. `names` has each log's name by the address Athena read."""
    counted = {fate: int(each.total) for fate, each in tallies["fate"].items()}
    accounts = account(list(map(_amount, tallies["amount"])), counted, folder)
    rewards = defaultdict(RowGroupSummary, tallies["rewards"])
    counts, whole = accounts["counts"], rewards["all"]
    if aside := [key.split(" ", 1) for key in tallies["aside"]]:
        fates, ids = zip(*aside, strict=True)
        pq.write_table(pa.table({"event_id": ids, "fate": fates}), folder / SET_ASIDE_FILE)
    metrics = defaultdict(RowGroupSummary, tallies["metric"])
    return JoinResult(
        rows=whole.notes,
        matched=rewards["matched"].notes,
        reward_sum=whole.total,
        reward_range=(whole.lowest, whole.highest),
        rows_digest=whole.digest,
        **accounts,
        metrics={name: (metrics[name].total, metrics[name].squares) for name in spec.metrics},
        catalogues=sorted(each for each in tallies["catalogue"] if re.fullmatch(CATALOGUE_VERSION, each)),
        orders=int(tallies["orders"].get("all", RowGroupSummary()).total) if spec.credit else None,
        profile=_profile(tallies, counts, whole.squares),
        **(_malformed(spec, tallies, names, folder, erased) if counts["malformed"] else {}),
    )


def _amount(note: str) -> Amount:
    """Read an amount from its note, in which every field is text."""
    fate, traits, *figures, sample = json.loads(note)
    metric, *flags, _ = json.loads(traits)
    named = json.loads(sample or "null") or [None] * 5
    return _AMOUNT.validate_python([fate, metric, *flags, *figures, *named])


def _profile(tallies: Tallies, counts: dict[str, int], squares: float) -> Profile:
    return Profile.of(
        counts,
        squares,
        actions={action: each.notes for action, each in tallies["action"].items()},
        delays={(0, *DELAY_EDGES)[int(passed)]: each.notes for passed, each in tallies["delay"].items()},
        revisions={
            int(revision): Served(first_ms=each.first_ms, rows=each.notes, reward_sum=each.total)
            for revision, each in tallies["revision"].items()
        },
        places=[tallies["place"][str(place + 1)][:2] for place in range(len(tallies["place"]))],
    )


def _malformed(
    spec: JoinSpec, tallies: Tallies, names: Mapping[str, str], folder: Path, erased: Erased
) -> dict[str, Any]:
    """Athena does not number lines, so a malformed one is known by its file and text."""
    lines, placed = [], Counter[str]()
    for key, each in sorted(tallies["malformed"].items()):
        path, fault, raw, inside = json.loads(key)
        lines += [(names[path], None, fault, b64decode(raw))] * int(each.total)
        placed[inside] += int(each.total)
    return spec.keep_malformed(lines, folder, erased) | {
        "malformed_inside": placed["true"],
        "malformed_outside": placed["false"],
    }
