"""A batch whose rows are spread over workers by dynamic task mapping. See docs/campaign.md.

The tasks pass their results through the store. XCom carries the ids of the batch and of the attempt.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, TaskGroup, chain

from banditflow.airflow.experiment_file import TaskConfig, read_while_parsing
from banditflow.airflow.operators.base import ExperimentTask, Summary, task_doc
from banditflow.airflow.operators.batch_decide import BatchTask
from banditflow.airflow.task_try import TaskTry
from banditflow.errors import ConfigError
from banditflow.runtime import cached_property

if TYPE_CHECKING:
    from banditflow.batch.attempt import Shard
    from banditflow.batch.planned_batch import PlannedBatch
    from banditflow.batch.stored_batch import StoredBatch

MAX_SHARDS = 1024  # the default of Airflow's core.max_map_length
Shards = list[dict[str, Any]]


def batch_decide_group(
    group_id: str = "decide",
    *,
    config: TaskConfig,
    shards: int,
    contexts: str | Mapping[str, str],
    output_file: str | None = None,
    output_table: Mapping[str, str] | None = None,
    batch: str | None = None,
    columns: Mapping[str, str] | None = None,
    features: Sequence[str] = (),
    slots: int | None = None,
    **group_options: Any,
) -> TaskGroup:
    """Add tasks to the current DAG that do the work of BatchDecideOperator on many workers.

    `config`, `contexts`, `output_file`, `output_table`, `batch`, `columns`, `features` and `slots` mean the
    same as for that operator.

    :param group_id: The prefix of the tasks' ids.
    :param shards: Over how many mapped tasks the rows are spread, at most.
    :param group_options: They go to `TaskGroup`. Give a pool or a queue in `default_args`.
    """
    if type(shards) is not int or not 1 <= shards <= MAX_SHARDS:
        raise ConfigError(
            f"shards is {shards!r} in {group_id}: give a whole number from 1 to {MAX_SHARDS:,}."
        )
    config, _ = read_while_parsing(config)
    arguments: dict[str, Any] = {"config": config, "contexts": contexts, "output_file": output_file}
    arguments |= {"output_table": output_table, "batch": batch, "columns": columns}
    arguments |= {"features": features, "slots": slots}
    with TaskGroup(group_id, **group_options) as group:
        split = SplitBatchOperator(task_id="split", shards=shards, **arguments)
        common: dict[str, Any] = {"config": config, "split": split.task_id}
        score = ScoreShardOperator.partial(task_id="score", **common).expand(shard=split.output)
        draw = DrawBatchOperator(task_id="draw", **common)
        decide = DecideShardOperator.partial(task_id="decide", **common).expand(shard=draw.output)
        write = WriteBatchOperator(task_id="write", split=split.task_id, **arguments)
        log = LogShardOperator.partial(task_id="log", **common).expand(shard=write.output)
        finish = FinishBatchOperator(task_id="finish", write=write.task_id, **common)
        chain(split, score, draw, decide, write, log, finish)
    return group


class _RunningBatch:
    """The batch that the task `split` has begun, as a later task of the run finds it."""

    def __init__(self, config: TaskConfig, context: Context, split: str) -> None:
        from banditflow.batch.attempt import Attempt
        from banditflow.batch.stored_batch import require_known_store

        self.task = TaskTry(config, context)
        self.store, self.summary = self.task.store, self.task.instance.xcom_pull(task_ids=split, key="batch")
        self.task.require_same_store(self.summary["store"])
        require_known_store(self.store)
        self.attempt = Attempt.in_store(self.store.root, self.summary["batch_id"], self.summary["attempt"])

    @cached_property
    def planned(self) -> "PlannedBatch | None":
        """The batch, unless it is published and so has nothing left to decide."""
        from banditflow.batch.planned_batch import PlannedBatch

        is_published = self.store.outputs.find(self.summary["batch_id"])
        return None if is_published else PlannedBatch(self.store, self.attempt)

    def stored(self) -> "StoredBatch":
        """Return the published batch."""
        from banditflow.batch.stored_batch import StoredBatch

        return StoredBatch(self.store, self.store.outputs.get(self.summary["batch_id"]), self.attempt)


def _shards(limit: int, partitions: int) -> Shards:
    """Return what a task is mapped over. Without a shard, Airflow would skip it and all later tasks."""
    count = max(min(limit, partitions), 1)
    return [{"number": number, "of": count} for number in range(count)]


class SplitBatchOperator(BatchTask):
    """Reads and checks the contexts once, and stores them in partitions."""

    reads = ("serving",)
    default_doc = task_doc(
        "Checks the contexts, stores them in partitions, and fixes the models that all shards use.",
        green="the partitions are stored, or the batch was decided before.",
        skipped="its query has no rows.",
        red="a row or a file cannot be used. The log names it.",
    )

    def __init__(self, *, shards: int, **kwargs: Any) -> None:
        super().__init__(multiple_outputs=False, **kwargs)
        self.shards = shards

    def execute(self, context: Context) -> Shards:
        from banditflow.batch.attempt import Attempt
        from banditflow.batch.decide import batch_id_of, split

        task = TaskTry(self.config, context)
        store, options = task.store, self.options(task)
        batch_id = batch_id_of(options.name)
        attempt = Attempt.in_store(store.root, batch_id)
        try:
            with self.opened_contexts(task, is_decided=bool(store.outputs.find(batch_id))) as contexts:
                result = split(store, contexts, attempt, options)
        except BaseException:
            attempt.remove_work()
            raise
        plan = result.plan
        summary: Summary = {"store": store.experiment.store, "batch_id": batch_id, "attempt": attempt.id}
        summary |= {"name": options.name, "contexts": plan and plan.contexts}
        task.instance.xcom_push("batch", summary | {"shards": self.shards, "report": result.report()})
        return _shards(self.shards, len(plan.partitions) if plan and store.experiment.max_share else 0)


class _AfterSplitTask(ExperimentTask):
    """A task that follows `split`, whose task id it is given."""

    def __init__(self, *, split: str, multiple_outputs: bool = False, **kwargs: Any) -> None:
        super().__init__(multiple_outputs=multiple_outputs, **kwargs)
        self.split = split


class _ShardTask(_AfterSplitTask):
    """A mapped task, which does one shard's partitions."""

    def __init__(self, *, shard: Mapping[str, int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard = shard

    def open(self, context: Context) -> tuple[_RunningBatch, "Shard"]:
        """Return the run's batch, and this task's shard of it."""
        from banditflow.batch.attempt import Shard

        return _RunningBatch(self.config, context, self.split), Shard(**self.shard)


class ScoreShardOperator(_ShardTask):
    """Scores one shard's rows, under `max_share`."""

    default_doc = task_doc(
        "Under max_share, works out the probabilities of one shard's rows.",
        green="they are stored, or the experiment has no max_share.",
        red="a row cannot be used. The log names it.",
    )

    def execute(self, context: Context) -> None:
        batch, shard = self.open(context)
        if batch.planned:
            batch.planned.score(shard)


class DrawBatchOperator(_AfterSplitTask):
    """Draws the limited actions over all shards together."""

    default_doc = task_doc(
        "Under max_share, draws which rows of the whole batch get a limited action.",
        green="the draw is stored, or the experiment has no max_share.",
        red="these rows cannot keep to the limit.",
    )

    def execute(self, context: Context) -> Shards:
        batch = _RunningBatch(self.config, context, self.split)
        if not batch.planned:
            return _shards(1, 0)
        batch.planned.draw()
        return _shards(batch.summary["shards"], len(batch.planned.plan.partitions))


class DecideShardOperator(_ShardTask):
    """Decides one shard's rows."""

    default_doc = task_doc(
        "Chooses an action for each row of one shard. A retry goes on where the last try stopped.",
        green="the decisions are stored. None is written or logged yet.",
        red="a row cannot be used. The log names it.",
    )

    def execute(self, context: Context) -> None:
        batch, shard = self.open(context)
        if batch.planned:
            batch.planned.decide(shard)


class WriteBatchOperator(_AfterSplitTask, BatchTask):
    """Publishes the decisions of all shards as one batch, and writes its output."""

    default_doc = task_doc(
        "Makes the shards' decisions one batch, and writes the output file or table.",
        green="the output is whole.",
        red="the output cannot be written. Nothing is logged yet.",
    )

    def execute(self, context: Context) -> Shards:
        from banditflow.batch.decide import require_same_contexts, write_output

        batch = _RunningBatch(self.config, context, self.split)
        summary = batch.summary
        manifest = batch.planned.publish() if batch.planned else batch.store.outputs.get(summary["batch_id"])
        if summary["contexts"]:  # another run may have published a batch of this name meanwhile
            require_same_contexts(manifest, summary["contexts"], summary["name"])
        stored = batch.stored()
        report = write_output(stored, self.options(batch.task), summary["report"])
        batch.task.instance.xcom_push("report", report)
        return _shards(batch.summary["shards"], 0 if stored.is_logged else len(stored.partitions))


class LogShardOperator(_ShardTask):
    """Logs one shard's decisions."""

    default_doc = task_doc(
        "Writes one shard's decisions to the logs, and deletes its working files.",
        green="they are logged.",
        red="the logs cannot be written. The output is, so clear this task until it is green.",
    )

    def execute(self, context: Context) -> None:
        batch, shard = self.open(context)
        stored = batch.stored()
        stored.log(shard)
        batch.attempt.remove_work(shard.select(stored.partitions))


class FinishBatchOperator(_AfterSplitTask):
    """Marks the batch as logged, and returns the result that BatchDecideOperator would."""

    writes = "decisions"
    default_doc = task_doc(
        "Marks the batch as logged. Its result is the batch's report.",
        green="all decisions are written and logged.",
        red="the store cannot be written.",
    )

    def __init__(self, *, write: str, **kwargs: Any) -> None:
        super().__init__(multiple_outputs=True, **kwargs)
        self.write = write

    def execute(self, context: Context) -> Summary:
        batch = _RunningBatch(self.config, context, self.split)
        report: Summary = batch.task.instance.xcom_pull(task_ids=self.write, key="report")
        batch.attempt.remove_work()
        if not (stored := batch.stored()).is_logged:
            stored.mark_logged()
            self.report_change(context, report)
        return report
