"""Decide the partitions of a planned batch. Every step may be repeated, and skips what it has done."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from banditflow.batch import joint_draw
from banditflow.batch.attempt import Attempt, BatchPlan, JointDraw, PartitionSummary, Shard
from banditflow.batch.columns import columns_of, line_texts, parse_lines, requests_of
from banditflow.batch.joint_draw import ActionProbs, DrawnGroups, GroupProbs
from banditflow.batch.output import LINE_FIELDS, output_rows
from banditflow.batch.rows import bad_row
from banditflow.batch.stored_batch import BatchResult, require_known_store, sticky_decider
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.features.arrays import Indices
from banditflow.learners.share_limits import scaled
from banditflow.runtime import cached_property, infrequent_gc
from banditflow.schema import MAX_LINE_BYTES
from banditflow.serving.decider import Decider
from banditflow.serving.draws import PlannedRows
from banditflow.serving.log_lines import LineColumns, encode
from banditflow.serving.resolved_request import RequestColumns
from banditflow.serving.sticky import StickyDecider
from banditflow.storage.arrays import as_bytes, rows_where
from banditflow.storage.digests import digest
from banditflow.store.batch_limits import BatchLimits
from banditflow.store.catalogues import Catalogue
from banditflow.store.erased import Erased
from banditflow.store.erased_outputs import erased_rows
from banditflow.store.outputs import Manifest
from banditflow.store.store import Store
from banditflow.times import to_seconds

log = logging.getLogger(__name__)
_SETTINGS = {"name", "actions", "baseline", "max_share", "features", "sticky"}
_SUMMARISED = (*LINE_FIELDS, "repeat_of", "passed_over")


def settings_digest(experiment: Experiment) -> str:
    """Return a digest of the settings that must be the same for all partitions."""
    return digest([experiment.model_dump(include=_SETTINGS), list(experiment.max_share)])


def without_erased(rows: pa.Table, erased: Erased) -> pa.Table:
    """Return the rows whose units are not erased."""
    return rows.filter(pc.invert(erased_rows(rows, erased))) if erased else rows


class PlannedBatch:
    """A batch whose rows lie in partitions. Call `score`, `draw`, `decide` and `publish`, in this order."""

    def __init__(self, store: Store, attempt: Attempt, decider: Decider | None = None) -> None:
        """A `decider` must be the one that the plan was made with."""
        self._store, self._attempt, self._limits = store, attempt, store.experiment.max_share
        self.plan, self._erased = attempt.record(BatchPlan, "plan.json"), Erased(store.root)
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
        attempt, experiment = self._attempt, self._store.experiment
        with self._sticky() as sticky:
            for partition in shard.select(self.plan.partitions) if self._limits else ():
                if not attempt.file("groups.npz", partition).exists() and len(rows := self._rows(partition)):
                    requests, numbers = self._requests(rows), rows["number"].to_numpy()
                    held = sticky.repeats(requests) if sticky else {}
                    scores, groups = joint_draw.score(self._decider, experiment, requests, numbers, held)
                    attempt.write(attempt.file("scores.npz", partition), scores)
                    attempt.write(attempt.file("groups.npz", partition), groups)

    def draw(self) -> None:
        """Under `max_share`, draw all rows of the batch together. This may raise DataError."""
        attempt, plan = self._attempt, self.plan
        if not self._limits or attempt.file("draw.json").exists():
            return
        partitions = [
            partition
            for partition in plan.partitions
            if attempt.file("groups.npz", partition).exists() or self._rows(partition)
        ]

        def scores() -> Iterator[GroupProbs]:
            return (attempt.arrays(GroupProbs, "groups.npz", partition) for partition in partitions)

        draw = JointDraw(scales=joint_draw.scales_for(scores(), self._limits), redrawn={})
        draws = joint_draw.draw(scores(), self._limits, draw.scales)
        for partition, drawn in zip(partitions, draws, strict=True):
            earlier = drawn.numbers <= partition
            draw.redrawn.update(zip(*(array[earlier].tolist() for array in drawn), strict=True))
            current = DrawnGroups(*(array[~earlier] for array in drawn))
            attempt.write(attempt.file("drawn.npz", partition), current)
        require_known_store(self._store)
        limits = BatchLimits(max_share=self._limits, prices=plan.prices, scales=draw.scales)
        limits.save(self._store.root, plan.decided_at)
        attempt.write(attempt.file("draw.json"), draw)

    @infrequent_gc()
    def decide(self, shard: Shard) -> None:
        """Store the log lines and the output of a shard's rows. Nothing is logged yet."""
        attempt, partitions = self._attempt, shard.select(self.plan.partitions)
        waiting = [partition for partition in partitions if not attempt.file("done.json", partition).exists()]
        if len(waiting) < len(partitions):
            skipped = len(partitions) - len(waiting)
            log.info("%d of this shard's %d partitions were decided before.", skipped, len(partitions))
        with self._sticky() as sticky:
            for partition in waiting:
                content, lines = self._stored_lines(partition, sticky)
                attempt.write(attempt.file("answers.parquet", partition), output_rows(lines))
                attempt.write(attempt.file("done.json", partition), _summary(content, lines))

    def publish(self) -> Manifest:
        """Publish the partitions. Return the manifest that won, which may be another attempt's."""
        attempt, plan, outputs = self._attempt, self.plan, self._store.outputs
        summaries = {
            attempt.lines(partition): attempt.record(PartitionSummary, "done.json", partition)
            for partition in plan.partitions
        }
        counts = {
            name: sum(getattr(summary, name) for summary in summaries.values())
            for name in PartitionSummary.model_fields.keys() - {"checksum"}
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
            attempt=attempt.id,
            files={file.name: summary.checksum for file, summary in summaries.items()},
            result=result.model_dump(mode="json"),
        )
        require_known_store(self._store)  # again, since deciding may have taken long
        for file in summaries if attempt.is_temporary else ():
            (self._store.root / manifest.path(file.name)).replace(Path(file.path))
            file.remove()
        outputs.create(manifest)
        if self._erased.differs_from(plan.erased):
            outputs.remove_erased(plan.batch_id)
        return outputs.get(plan.batch_id)

    @cached_property
    def _decider(self) -> Decider:
        decider, plan = Decider(self._store), self.plan
        decider.load(plan.serving, self._store.outputs)
        if plan.catalogue:
            decider.use_items(Catalogue(self._store).items(plan.catalogue))
        decider.use_prices(plan.prices)
        return decider

    @cached_property
    def _draw(self) -> JointDraw:
        return self._attempt.record(JointDraw, "draw.json")

    def _sticky(self) -> AbstractContextManager[StickyDecider | None]:
        return sticky_decider(self._store) if self._store.experiment.sticky else nullcontext()

    def _rows(self, partition: int) -> pa.Table:
        rows = self._attempt.table("rows.parquet", partition)
        return without_erased(rows, self._erased) if self._erased.differs_from(self.plan.erased) else rows

    def _requests(self, rows: pa.Table) -> RequestColumns:
        return requests_of(rows, self.plan.batch_id, self._decider, self._limits)

    def _stored_lines(self, partition: int, sticky: StickyDecider | None) -> tuple[bytes, LineColumns]:
        """Decide and store a partition's lines, unless another try has. Return the lines that count."""
        file = self._attempt.lines(partition)
        if not file.exists():
            content, lines = self._decide(partition, sticky)
            if self._attempt.write(file, content):
                return content, lines
        content = file.read_existing()
        return content, columns_of(parse_lines(content), _SUMMARISED)

    def _decide(self, partition: int, sticky: StickyDecider | None) -> tuple[bytes, LineColumns]:
        if not len(rows := self._rows(partition)):
            return b"", columns_of([], _SUMMARISED)
        requests = self._requests(rows)
        planned = self._planned(partition, rows["number"].to_numpy()) if self._limits else None
        if not sticky:
            texts = line_texts(columns := self._decider.decide_columns(requests, planned))
            for row in rows_where(pc.greater_equal(pc.binary_length(texts), MAX_LINE_BYTES)):
                raise bad_row(rows, row, "observation and action_features are over 4 MiB as logged")
            return bytes(as_bytes(texts, "\n")), columns
        lines = sticky.decide(requests, self._decider, planned)
        return encode(lines), columns_of(lines, _SUMMARISED)

    def _planned(self, partition: int, numbers: Indices) -> PlannedRows:
        """Return what the joint draw has fixed for these rows. An erasure may have removed others since."""
        attempt, draw = self._attempt, self._draw
        scores = attempt.arrays(ActionProbs, "scores.npz", partition)
        drawn = attempt.arrays(DrawnGroups, "drawn.npz", partition)
        for position in np.flatnonzero(np.isin(drawn.numbers, list(draw.redrawn))):
            drawn.groups[position] = draw.redrawn[drawn.numbers[position]]
        rows = scores.numbers.searchsorted(numbers)
        groups = scores.groups[rows]
        return PlannedRows(
            scaled(scores.joint[rows], groups, self._limits, draw.scales),
            allowed=groups == drawn.groups[drawn.numbers.searchsorted(numbers), None],
            timestamp=to_seconds(self.plan.decided_at),
        )


def _summary(content: bytes, lines: LineColumns) -> PartitionSummary:
    return PartitionSummary(
        checksum=hashlib.sha256(content).hexdigest(),
        rows=len(lines["event_id"]),
        repeats=sum(map(bool, lines.get("repeat_of", ()))),
        empty=lines["action"].count(None),
        passed_over=sum(map(bool, lines.get("passed_over", ()))),
    )
