"""The training rows as the regression's design matrix, and the prior that goes with its columns."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import product

import numpy as np

from banditflow.features.arrays import Floats, Indices, Matrix, batch_slices
from banditflow.features.dense import Encoder
from banditflow.features.selection import select_rows
from banditflow.learners.base import Examples
from banditflow.learners.default.dense import regression
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.model import MAX_CROSSED, DenseMetadata
from banditflow.learners.default.dense.regression import Posterior, Prior, SufficientStatistics
from banditflow.learners.default.drift import TimeInputs
from banditflow.learners.default.reward_model import effective_weights, mean_and_deviation
from banditflow.learners.encoding import distinct_taken

SAMPLE_ROWS = 60_000  # for the parts that do not use every row
ENCODER_ROWS = 12_000  # from which the encoders take their columns
ROW_BYTES, CELL_BYTES = 12_000, 32  # for a row of the sample, and more for each of its columns
BATCH_CELLS = 500_000
MAX_HEADS = 1000
LINEAR_ROUNDS = 8
# What a block's prior variance is expected to be, before the data, with 500 rows for each action.
EXPECTED_VARIANCE, EXPECTED_ROWS = 0.0014, 500
INTERCEPT_FACTOR = 10
CROSSED_FACTOR = 10  # where names and features explain equally well, the features also serve new actions
COMMON_FACTOR = 0.1  # all rows inform the common weights, so their variance needs little help


class DesignMatrix:
    """Encodes the rows once if they fit in memory, and otherwise whenever they are asked for.

    `heads`, `target` (the standardised reward) and `weights` have a value for every example. `sample`, and
    the argument `rows` of the methods, are positions in these.
    """

    def __init__(self, examples: Examples, encoder: Encoder | None) -> None:
        self._observations, count = examples.contexts.observations, len(examples)
        names, taken = examples.taken
        recent_use = np.bincount(taken, (np.arange(1, count + 1) / count) ** 4)
        most_used = np.argsort(-recent_use, kind="stable")[: min(np.count_nonzero(recent_use), MAX_HEADS)]
        encoder_rows, distinct = recent_sample(count, ENCODER_ROWS), distinct_taken(examples)
        self._item_features, self._items = distinct.rows, distinct.positions
        items = select_rows(self._item_features, self._items[encoder_rows]) if any(distinct.features) else []
        self._target_variance, self.weights = 1.0, effective_weights(examples)
        mean, deviation = mean_and_deviation(examples.reward, self.weights)
        self.metadata = metadata = DenseMetadata(
            encoder=encoder or Encoder().extended(select_rows(self._observations, encoder_rows)),
            action_encoder=Encoder().extended(items),
            actions=sorted(names[number] for number in most_used),
            mean=mean,
            deviation=deviation,
            reward_range=(examples.reward.min(), examples.reward.max()),
        )
        self.heads, self._item_heads = metadata.heads(names)[taken], metadata.heads(distinct.names)
        self._has_features = np.array([features is not None for features in distinct.features])
        metadata.fixed = self._fixed_features(np.unique(self._items[recent_sample(count, SAMPLE_ROWS)]))
        self.target = (examples.reward - metadata.mean) / metadata.deviation
        self.time_inputs = TimeInputs(examples.periods, taken)
        numbers = {name: number for number, name in enumerate(names)}
        self.next_ages = self.time_inputs.next_ages()[[*(numbers[name] for name in metadata.actions), -1]]

        self.columns = len(metadata.encoder.columns)
        fits_in_memory = 16 * count * self.columns < examples.memory_bytes
        self._raw = metadata.encoder.encode(self._observations) if fits_in_memory else None
        sample_rows = min(SAMPLE_ROWS, examples.memory_bytes // (ROW_BYTES + CELL_BYTES * self.columns))
        self.sample = self.sorted_by_head(recent_sample(count, sample_rows))
        self.centre = self.standardised(encoder_rows).mean(axis=0)

    def replace_target(self, target: Floats) -> None:
        """Learn a less noisy version of the target, in the same units."""
        self.target, self._target_variance = target, mean_and_deviation(target, self.weights)[1] ** 2

    def sorted_by_head(self, rows: Indices) -> Indices:
        """Return these rows in the order that the regression needs."""
        return rows[np.argsort(self.heads[rows], kind="stable")]

    def raw(self, rows: Indices) -> Matrix:
        """Return the encoded contexts, as (rows, columns)."""
        if self._raw is not None:
            return self._raw[rows]
        return self.metadata.encoder.encode(select_rows(self._observations, rows))

    def standardised(self, rows: Indices) -> Matrix:
        """Return the standardised contexts, as (rows, columns)."""
        return self.metadata.encoder.standardise(self.raw(rows))

    def action_raw(self, rows: Indices) -> Matrix:
        """Return the encoded features of the actions that were taken, as (rows, action columns)."""
        if not self.metadata.action_encoder.columns:
            return np.empty((len(rows), 0), np.float32)
        items, positions = np.unique(self._items[rows], return_inverse=True)
        encoded = self.metadata.action_encoder.encode(select_rows(self._item_features, items))
        featureless = ~self._has_features[items]
        encoded[featureless] = self.metadata.fixed_features[self._item_heads[items[featureless]]]
        return encoded[positions]

    def context_inputs(self, standardised: Matrix, kernel: Kernel) -> Matrix:
        """Return (rows, 1 + columns + landmarks): a constant, the centred context, the kernel's inputs."""
        constant = np.ones((len(standardised), 1), np.float32)
        return np.hstack([constant, standardised - self.centre, kernel.regression_inputs(standardised)])

    def batches(self, rows: Indices, kernel: Kernel) -> Iterator[tuple[Indices, Matrix, Matrix]]:
        """Yield some rows at a time, with `context_inputs` and the shared inputs: time, then `crossed`."""
        size = max(BATCH_CELLS // (kernel.width + self.metadata.crossed_width + 32), 1000)
        for part in batch_slices(len(rows), size):
            batch = rows[part]
            standardised, shared = self.standardised(batch), self.time_inputs.matrix(batch)
            if self.metadata.crossed_width:
                shared = np.hstack([shared, self.metadata.crossed(standardised, self.action_raw(batch))])
            yield batch, self.context_inputs(standardised, kernel), shared

    def sums(self, rows: Indices, kernel: Kernel, target: Floats) -> SufficientStatistics:
        """Return the sums of all inputs, for rows that are sorted by head. `target` covers every example."""
        shared_width = self.time_inputs.width + self.metadata.crossed_width
        sums = SufficientStatistics(len(self.metadata.actions) + 1, 1 + kernel.width, shared_width)
        for batch, inputs, shared in self.batches(rows, kernel):
            sums.add(self.heads[batch], inputs, shared, target[batch], self.weights[batch])
        return sums

    def fit_linear(self, target: Floats, prior: Prior) -> Posterior:
        """Fit a target on all inputs of the sample, without a kernel. `target` covers every example."""
        sums = self.sums(self.sample, Kernel.linear(self.columns), target)
        return regression.fit(sums, prior, LINEAR_ROUNDS)

    def fit(self, rows: Indices, inputs: Matrix, target: Floats, prior: Prior, rounds: int = 1) -> Posterior:
        """Fit a target on `context_inputs` alone, for rows that are sorted by head."""
        sums = SufficientStatistics(len(self.metadata.actions) + 1, inputs.shape[1], 0)
        sums.add(self.heads[rows], inputs, inputs[:, :0], target, self.weights[rows])
        return regression.fit(sums, prior, rounds)

    def prior(self, landmarks: int, start: Prior | None = None, *, context_only: bool = False) -> Prior:
        """Return a prior for all inputs, or for `context_inputs` alone, with the variances of `start`."""
        fields = [column.name for column in self.metadata.encoder.columns]
        action_fields = [column.name for column in self.metadata.action_encoder.columns]
        context = ["constant", *(("field", name) for name in fields), *["kernel"] * landmarks]
        time = ["age", *["base rate"] * (self.time_inputs.width - 1)]
        crossed: list[Hashable] = []
        if action_fields:
            crossed += [("field", name) for name in fields[:MAX_CROSSED]]
            crossed += [("action", name) for name in action_fields]
            crossed += product(fields[:MAX_CROSSED], action_fields[:MAX_CROSSED])
        shared = [("common", block) for block in (*time, *crossed)]
        # Every prior has all blocks, in one order, so that it can start from another's variances.
        all_blocks = dict.fromkeys([*_both_levels(["constant", "kernel", *context]), *shared])
        numbers = {block: number for number, block in enumerate(all_blocks)}
        used = _both_levels(context) if context_only else [*_both_levels(context), *shared]

        # Finding nothing in many rows shows that effects are small.
        rows_per_action = self.weights.sum() / len(self.metadata.actions)
        expected = np.full(len(numbers), EXPECTED_VARIANCE * (EXPECTED_ROWS / rows_per_action) ** 0.5)
        expected[numbers["deviation", "constant"]] *= INTERCEPT_FACTOR
        expected[numbers["common", "constant"]] = 1
        expected *= self._target_variance
        # The common weights start wide, or the deviations would take over what is common, and keep it.
        variances = expected.copy()
        variances[[numbers["common", block] for block in crossed]] *= CROSSED_FACTOR
        common = [numbers["common", block] for block in dict.fromkeys(["kernel", "base rate", *context[1:]])]
        expected[common] *= COMMON_FACTOR
        blocks = np.array([numbers[block] for block in used])
        if start:
            return Prior(blocks, expected, start.variances, start.noise)
        return Prior(blocks, expected, variances)

    def _fixed_features(self, items: Indices) -> tuple[dict[int, float], ...]:
        """Return, by head and column, the features that are the same in all of these items."""
        items, encoder = items[self._has_features[items]], self.metadata.action_encoder
        if not encoder.columns or not len(items):
            return ()
        is_number, fixed = np.array([column.category is None for column in encoder.columns]), []
        for head in range(len(self.metadata.actions)):
            values = encoder.encode(select_rows(self._item_features, items[self._item_heads[items] == head]))
            is_fixed = (values == values[:1]).all(axis=0) & (is_number | (values[:1] != 0))
            fixed.append({column: float(values[0, column]) for column in np.flatnonzero(is_fixed).tolist()})
        return tuple(fixed)


def recent_sample(count: int, limit: int) -> Indices:
    """Return up to `limit` rows: the newest in full, so that a change shows, and older ones evenly."""
    older = max(count - limit // 2, 0)
    thinned = np.linspace(0, older, min(older, limit // 2), endpoint=False).astype(np.intp)
    return np.append(thinned, np.arange(older, count))


def _both_levels(blocks: Sequence[Hashable]) -> list[Hashable]:
    return [(level, block) for level in ("deviation", "common") for block in blocks]
