"""Importing, as the command does it."""

import pyarrow.parquet as pq

from banditflow.importers import history
from banditflow.importers.reading import ImportOptions
from tests.rig import DATA

LEGACY = DATA / "legacy"


def bring(rig, content, name="history.csv", **options):
    """Import a path, or text saved under `name`. Gives the report, and whether it added anything."""
    path = rig.folder / name if isinstance(content, str | bytes) else content
    if path is not content:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    [prepared] = history.prepare(rig.store, rig.store.locate(str(path)), ImportOptions(**options))
    return prepared.report, history.record(rig.store, prepared)


def rows_of(rig, report):
    path = rig.store.outputs.get(report.import_id).path("rows.parquet")
    return pq.read_table((rig.store.root / path).path).to_pylist()
