"""Training rows as the inputs of the default learner's regression."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Encoder, Matrix
from banditflow.learners.base import Examples
from banditflow.learners.default.dense import regression
from banditflow.learners.default.dense.kernel import Kernel
from banditflow.learners.default.dense.model import MAX_CROSSED, DenseMetadata, fixed_features
from banditflow.learners.default.dense.regression import Fit, Prior, Sums
from banditflow.learners.default.drift import Timeline
from banditflow.learners.items import distinct_taken, picked

SAMPLE_ROWS, SURVEY_ROWS = 60_000, 12_000
SAMPLE_BYTES = 12_000, 32  # for a row of the sample, and more for each of its columns
BATCH_CELLS = 500_000
MAX_HEADS = 1000
# What a block's prior variance is expected to be, before the data, with 500 rows for each action.
EXPECTED_VARIANCE, EXPECTED_ROWS = 0.0014, 500
INTERCEPT_TIMES = 10
COMMON_TIMES = 0.1  # all rows tell of the common weights, so their variance needs little help


class Design:
    """Encodes rows once if they fit in memory, and otherwise whenever they are asked for."""

    def __init__(self, examples: Examples, encoder: Encoder | None) -> None:
        self._observations, count = examples.contexts.observations, len(examples)
        names, taken = examples.taken
        recent_use = np.bincount(taken, (np.arange(1, count + 1) / count) ** 4)
        most_used = np.argsort(-recent_use, kind="stable")[: min(np.count_nonzero(recent_use), MAX_HEADS)]
        surveyed = sample_of(count, SURVEY_ROWS)
        item_names, features, self._items = distinct_taken(examples)
        self._features = [described or () for described in features]
        self.schema = schema = DenseMetadata(
            encoder=encoder or Encoder().extended(picked(self._observations, surveyed)),
            action_encoder=Encoder().extended(
                picked(self._features, self._items[surveyed]) if any(features) else []
            ),
            actions=sorted(names[number] for number in most_used),
            mean=examples.reward.mean(),
            deviation=examples.reward.std() or 1,
            reward_range=(examples.reward.min(), examples.reward.max()),
        )
        self.heads, self._item_heads = schema.heads(names)[taken], schema.heads(item_names)
        self._described = np.array([described is not None for described in features])
        shown = np.unique(self._items[sample_of(count, SAMPLE_ROWS)])
        shown = shown[self._described[shown]]
        schema.fixed = fixed_features(schema, self._item_heads[shown], picked(self._features, shown))
        self.target = (examples.reward - schema.mean) / schema.deviation
        self.weights = row_weights(examples)
        self.timeline = Timeline(examples.periods, taken)
        numbers = {name: number for number, name in enumerate(names)}
        self.next_ages = self.timeline.next_ages()[[*map(numbers.__getitem__, schema.actions), -1]]

        width = len(schema.encoder.columns)
        self._raw = (
            schema.encoder.encode(self._observations) if 16 * count * width < examples.memory_bytes else None
        )
        most = min(SAMPLE_ROWS, examples.memory_bytes // (SAMPLE_BYTES[0] + SAMPLE_BYTES[1] * width))
        self.sample = self.by_head(sample_of(count, most))
        self.centre = self.standardised(surveyed).mean(axis=0)

    def by_head(self, rows: Indices) -> Indices:
        return rows[np.argsort(self.heads[rows], kind="stable")]

    def raw(self, rows: Indices) -> Matrix:
        if self._raw is not None:
            return self._raw[rows]
        return self.schema.encoder.encode(picked(self._observations, rows))

    def standardised(self, rows: Indices) -> Matrix:
        return self.schema.encoder.standardise(self.raw(rows))

    def action_raw(self, rows: Indices) -> Matrix:
        if not self.schema.action_encoder.columns:
            return np.empty((len(rows), 0), np.float32)
        items, places = np.unique(self._items[rows], return_inverse=True)
        encoded, bare = (
            self.schema.action_encoder.encode(picked(self._features, items)),
            ~self._described[items],
        )
        encoded[bare] = self.schema.by_name_alone[self._item_heads[items[bare]]]
        return encoded[places]

    def context_inputs(self, standardised: Matrix, kernel: Kernel) -> Matrix:
        """Return a constant, the centred context, and its nearness to the kernel's landmarks."""
        constant = np.ones((len(standardised), 1), np.float32)
        return np.hstack([constant, standardised - self.centre, kernel.centred(standardised)])

    def inputs(self, rows: Indices, kernel: Kernel) -> tuple[Matrix, Matrix]:
        """Return the context's inputs, and the shared ones: the time and then `Schema.crossed`."""
        standardised, shared = self.standardised(rows), self.timeline.shared(rows)
        if self.schema.crossed_width:
            shared = np.hstack([shared, self.schema.crossed(standardised, self.action_raw(rows))])
        return self.context_inputs(standardised, kernel), shared

    def batches(self, rows: Indices, kernel: Kernel) -> Iterator[tuple[Indices, Matrix, Matrix]]:
        """Yield some of these rows at a time, with their inputs."""
        step = max(BATCH_CELLS // (kernel.width + self.schema.crossed_width + 32), 1000)
        for start in range(0, len(rows), step):
            yield rows[start : start + step], *self.inputs(rows[start : start + step], kernel)

    def sums(self, rows: Indices, kernel: Kernel) -> Sums:
        """Sum up rows that are sorted by head."""
        sums = Sums(len(self.schema.actions) + 1, *(part.shape[1] for part in self.inputs(rows[:1], kernel)))
        for batch, inputs, shared in self.batches(rows, kernel):
            sums.add(self.heads[batch], inputs, shared, self.target[batch], self.weights[batch])
        return sums

    def fit(self, rows: Indices, inputs: Matrix, target: Floats, prior: Prior, rounds: int = 1) -> Fit:
        """Fit a target on the context's inputs alone, for rows that are sorted by head."""
        sums = Sums(len(self.schema.actions) + 1, inputs.shape[1], 0)
        sums.add(self.heads[rows], inputs, inputs[:, :0], target, self.weights[rows])
        return regression.fit(sums, prior, rounds)

    def prior(self, landmarks: int, start: Prior | None = None, *, context_only: bool = False) -> Prior:
        """Return a prior for `inputs`, or for `context_inputs` alone, with the variances of `start`."""
        fields = [column.name for column in self.schema.encoder.columns]
        described = [column.name for column in self.schema.action_encoder.columns]
        context = ["constant", *(("field", name) for name in fields), *["kernel"] * landmarks]
        shared: list[Hashable] = ["age", *["level"] * (self.timeline.levels.max() + 1)]
        if described:
            shared += [("field", name) for name in fields[:MAX_CROSSED]]
            shared += [("action", name) for name in described]
            shared += [(name, other) for name in fields[:MAX_CROSSED] for other in described[:MAX_CROSSED]]
        # Every prior has all blocks, in one order, so that it can start from another's variances.
        every = [*_sided(["constant", "kernel", *context]), *(("common", name) for name in shared)]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(every))}
        used = _sided(context) if context_only else [*_sided(context), *every[-len(shared) :]]

        # Finding nothing in many rows shows that effects are small.
        rows = self.weights.sum() / len(self.schema.actions)
        expected = np.full(len(numbers), EXPECTED_VARIANCE * (EXPECTED_ROWS / rows) ** 0.5)
        expected[numbers["action", "constant"]] *= INTERCEPT_TIMES
        expected[numbers["common", "constant"]] = 1
        # From a small start, the deviations would take over what is common, and keep it.
        variances = start.variances if start else expected.copy()
        common = [numbers["common", block] for block in dict.fromkeys(["kernel", "level", *context[1:]])]
        expected[common] *= COMMON_TIMES
        return Prior(
            np.array([numbers[name] for name in used]), expected, variances, start.noise if start else 1
        )


def row_weights(examples: Examples) -> Floats:
    """Return each row's weight. They average 1, so that priors mean the same with and without them."""
    return (
        np.ones(len(examples))
        if examples.sample_weight is None
        else examples.sample_weight / examples.sample_weight.mean()
    )


def sample_of(count: int, most: int) -> Indices:
    """Return the newest rows in full, so that a change shows at once, and the older ones evenly."""
    older = max(count - most // 2, 0)
    thinned = np.linspace(0, older, min(older, most // 2), endpoint=False).astype(np.intp)
    return np.append(thinned, np.arange(older, count))


def _sided(blocks: Sequence[Hashable]) -> Iterable[Hashable]:
    return [(side, block) for side in ("action", "common") for block in blocks]
