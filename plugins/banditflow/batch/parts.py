"""Decide the parts of a planned batch. Every step may be repeated, and skips the parts that it has done."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.batch import share_limits
from banditflow.batch.answers import LINE_FIELDS, answers_of
from banditflow.batch.draft import DecidedPart, Draft, Draw, Plan, Shard
from banditflow.batch.lines import columns_of, line_texts, parse_lines
from banditflow.batch.output import BatchResult, require_known_store, sticky_decider
from banditflow.batch.requests import requests_of
from banditflow.batch.rows import bad_row
from banditflow.batch.share_limits import Drawn, GroupScores, Scores
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.features.arrays import Indices
from banditflow.learners.share_limits import scaled
from banditflow.runtime import infrequent_gc
from banditflow.schema import MAX_LINE_BYTES
from banditflow.serving.decider import Decider
from banditflow.serving.draws import PlannedRows
from banditflow.serving.log_lines import LineColumns, encode
from banditflow.serving.resolved_request import RequestColumns
from banditflow.serving.sticky import StickyDecider
from banditflow.storage.digests import digest
from banditflow.store.batch_limits import BatchLimits
from banditflow.store.catalogues import load_items
from banditflow.store.erased import Erased
from banditflow.store.erased_outputs import erased_rows
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.tables.arrays import as_bytes, rows_where
from banditflow.times import to_ms

log = logging.getLogger(__name__)
_SETTINGS = {"name", "actions", "baseline", "max_share", "features", "sticky"}
_SUMMARISED = (*LINE_FIELDS, "repeat_of", "passed_over")


def settings_digest(experiment: Experiment) -> str:
    """Return a digest of the settings that must be the same for all parts."""
    return digest([experiment.model_dump(include=_SETTINGS), list(experiment.max_share)])


def without_erased(rows: pa.Table, erased: Erased) -> pa.Table:
    """Return the rows whose units are not erased."""
    return rows.filter(pc.invert(erased_rows(rows, erased))) if erased else rows


class PlannedBatch:
    """A batch whose rows lie in parts. Call `score`, `draw`, `decide` and `publish`, in this order."""

    def __init__(self, store: Store, draft: Draft, decider: Decider | None = None) -> None:
        """A `decider` must be the one that the plan was made with."""
        self._store, self._draft, self._limits = store, draft, store.experiment.max_share
        self.plan, self._erased = draft.record(draft.file("plan.json"), Plan), Erased(store.root)
        if self.plan.settings != settings_digest(store.experiment):
            raise ConfigError(
                f"The file of {store.experiment.name} has changed since this batch began, and all its rows "
                "must be decided alike. Clear its task `split` to start anew."
            )
        if decider:
            self._decider = decider

    @infrequent_gc()
    def score(self, shard: Shard) -> None:
        """Under `max_share`, store the probabilities of a shard's rows."""
        draft, experiment = self._draft, self._store.experiment
        with self._sticky() as sticky:
            for part in shard.share(self.plan.parts) if self._limits else ():
                if not draft.file("groups.npz", part).exists() and len(rows := self._rows(part)):
                    requests, numbers = self._requests(rows), rows["number"].to_numpy()
                    held = sticky.repeats(requests) if sticky else {}
                    scores, groups = share_limits.score(self._decider, experiment, requests, numbers, held)
                    draft.write(draft.file("scores.npz", part), scores)
                    draft.write(draft.file("groups.npz", part), groups)

    def draw(self) -> None:
        """Under `max_share`, draw all rows of the batch together. This may raise DataError."""
        draft, plan = self._draft, self.plan
        if not self._limits or draft.file("draw.json").exists():
            return
        parts = [part for part in plan.parts if draft.file("groups.npz", part).exists() or self._rows(part)]

        def scores() -> Iterator[GroupScores]:
            return (draft.arrays(draft.file("groups.npz", part), GroupScores) for part in parts)

        draw = Draw(scales=share_limits.scales_for(scores(), self._limits), redrawn={})
        for part, drawn in zip(parts, share_limits.draw(scores(), self._limits, draw.scales), strict=True):
            earlier = drawn.numbers <= part
            draw.redrawn.update(zip(*(array[earlier].tolist() for array in drawn), strict=True))
            draft.write(draft.file("drawn.npz", part), Drawn(*(array[~earlier] for array in drawn)))
        require_known_store(self._store)
        limits = BatchLimits(max_share=self._limits, prices=plan.prices, scales=draw.scales)
        limits.save(self._store.root, plan.decided_at)
        draft.write(draft.file("draw.json"), draw)

    @infrequent_gc()
    def decide(self, shard: Shard) -> None:
        """Store the log lines and the answers of a shard's rows. Nothing is logged yet."""
        draft, parts = self._draft, shard.share(self.plan.parts)
        waiting = [part for part in parts if not draft.file("done.json", part).exists()]
        if len(waiting) < len(parts):
            log.info(
                "%d of this shard's %d parts were decided before.", len(parts) - len(waiting), len(parts)
            )
        with self._sticky() as sticky:
            for part in waiting:
                content, lines = self._stored_lines(part, sticky)
                draft.write(draft.file("answers.parquet", part), answers_of(lines))
                draft.write(draft.file("done.json", part), _summary(content, lines))

    def publish(self) -> Manifest:
        """Make the parts the batch's result. Return the manifest that won, which may be another attempt's."""
        draft, plan, outputs = self._draft, self.plan, self._store.outputs
        done = {
            draft.lines(part): draft.record(draft.file("done.json", part), DecidedPart) for part in plan.parts
        }
        counts = {
            name: sum(getattr(part, name) for part in done.values())
            for name in DecidedPart.model_fields.keys() - {"checksum"}
        }
        result = BatchResult(
            contexts=plan.contexts,
            decided_at=plan.decided_at,
            erased=plan.rows - counts["rows"],
            erased_version=plan.erased,
            **counts,
        )
        manifest = Manifest(
            id=plan.batch_id,
            attempt=draft.attempt,
            files={file.name: part.checksum for file, part in done.items()},
            result=result.model_dump(mode="json"),
        )
        require_known_store(self._store)  # again, since deciding may have taken long
        for file in done if draft.is_temporary else ():
            (self._store.root / manifest.path(file.name)).upload(Path(file.path))
            file.remove()
        outputs.create(manifest)
        if self._has_new_erasures():
            outputs.remove_erased(plan.batch_id)
        return outputs.get(plan.batch_id)

    @cached_property
    def _decider(self) -> Decider:
        decider, plan = Decider(self._store), self.plan
        decider.load(plan.serving, self._store.outputs)
        if plan.catalogue:
            decider.use_items(load_items(self._store, plan.catalogue))
        decider.use_prices(plan.prices)
        return decider

    @cached_property
    def _draw(self) -> Draw:
        return self._draft.record(self._draft.file("draw.json"), Draw)

    def _sticky(self) -> AbstractContextManager[StickyDecider | None]:
        return sticky_decider(self._store) if self._store.experiment.sticky else nullcontext()

    def _has_new_erasures(self) -> bool:
        return self._erased.refresh() and self._erased.version != self.plan.erased

    def _rows(self, part: int) -> pa.Table:
        rows = self._draft.table(self._draft.file("rows.parquet", part))
        return without_erased(rows, self._erased) if self._has_new_erasures() else rows

    def _requests(self, rows: pa.Table) -> RequestColumns:
        return requests_of(rows, self.plan.batch_id, self._decider, is_limited=bool(self._limits))

    def _stored_lines(self, part: int, sticky: StickyDecider | None) -> tuple[bytes, LineColumns]:
        """Decide and store a part's lines, unless another try has. Return the lines that count."""
        file = self._draft.lines(part)
        if not file.exists():
            content, lines = self._decide(part, sticky)
            if self._draft.write(file, content):
                return content, lines
        content = file.read_existing()
        return content, columns_of(parse_lines(content), _SUMMARISED)

    def _decide(self, part: int, sticky: StickyDecider | None) -> tuple[bytes, LineColumns]:
        if not len(rows := self._rows(part)):
            return b"", columns_of([], _SUMMARISED)
        requests = self._requests(rows)
        planned = self._planned(part, rows["number"].to_numpy()) if self._limits else None
        if not sticky:
            texts = line_texts(columns := self._decider.decide_columns(requests, planned))
            for row in rows_where(pc.greater_equal(pc.binary_length(texts), MAX_LINE_BYTES)):
                raise bad_row(rows, row, "observation and action_features are over 4 MiB as logged")
            return bytes(as_bytes(texts, "\n")), columns
        lines = sticky.decide(requests, self._decider, planned)
        return encode(lines), columns_of(lines, _SUMMARISED)

    def _planned(self, part: int, numbers: Indices) -> PlannedRows:
        """Return what the draw has settled for these rows. An erasure may have removed others since."""
        draft, draw = self._draft, self._draw
        scores = draft.arrays(draft.file("scores.npz", part), Scores)
        drawn = draft.arrays(draft.file("drawn.npz", part), Drawn)
        for position in np.flatnonzero(np.isin(drawn.numbers, list(draw.redrawn))):
            drawn.groups[position] = draw.redrawn[drawn.numbers[position]]
        rows = scores.numbers.searchsorted(numbers)
        groups = scores.groups[rows]
        return PlannedRows(
            scaled(scores.joint[rows], groups, self._limits, draw.scales),
            allowed=groups == drawn.groups[drawn.numbers.searchsorted(numbers), None],
            timestamp=to_ms(self.plan.decided_at) / 1000,
        )


def _summary(content: bytes, lines: LineColumns) -> DecidedPart:
    return DecidedPart(
        checksum=hashlib.sha256(content).hexdigest(),
        rows=len(lines["event_id"]),
        repeats=sum(map(bool, lines.get("repeat_of", ()))),
        empty=lines["action"].count(None),
        passed_over=sum(map(bool, lines.get("passed_over", ()))),
    )
