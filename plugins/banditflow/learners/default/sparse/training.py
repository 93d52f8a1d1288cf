"""Fit the crosses, and the smooth model beside them if it adds something on rows that are held out."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import nnls

from banditflow.features.arrays import Floats, Indices
from banditflow.features.dense import Encoder
from banditflow.features.hashed import CONSTANT, NAME, HashingEncoder
from banditflow.features.sparse import Hashes, SparseFeatures
from banditflow.features.types import InferredSchema
from banditflow.learners.base import Examples
from banditflow.learners.default.dense import training
from banditflow.learners.default.dense.design import row_weights
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.default.drift import Mask, Timeline, drifted_rows
from banditflow.learners.default.exploration import NARROW, STEADY, WIDE
from banditflow.learners.default.sparse.crosses import Cells, Columns, Crosses, places_in
from banditflow.learners.default.sparse.model import SparseMetadata, SparseModel, plain_contexts, plain_view
from banditflow.learners.default.sparse.ridge import SparseRidge
from banditflow.learners.items import distinct_taken

PAIR_BYTES, NUMBER_BYTES = 40, 10  # what fitting takes for each pair of tokens, and each number, of a row
HELD_EVERY, MAX_HELD = 5, 10_000
MAX_SMOOTH_ACTIONS, MAX_SMOOTH_ROWS, TRIAL_ROWS = 100, 200_000, 20_000
MAX_FLAGS, FLAGS_IN_FIELD = 128, 32
SMOOTH_LANDMARKS = 128  # it is fitted twice, and the crosses hold the detail
LEAST_SHARE = 0.15
BATCH_ROWS = 2048
TIME_SCALE = 0.1  # of the inputs for time, so that base rates are taken to be equal until rows show otherwise
MAX_REMEMBERED = 1000


def rows_that_fit(
    room: int,
    seen: InferredSchema,
    described: InferredSchema,
    reader: HashingEncoder,
    action_reader: HashingEncoder,
) -> int:
    pairs = np.prod(
        [each.read(own.sample).counts.mean() for each, own in ((reader, seen), (action_reader, described))]
    )
    numbers = len(reader.centre) + len(action_reader.column_groups(narrow=True))
    return int(room / max(PAIR_BYTES * (pairs + 1), NUMBER_BYTES * (numbers + reader.numbers)))


def train(
    examples: Examples, reader: HashingEncoder, action_reader: HashingEncoder, seed: int
) -> SparseModel:
    count, (names, taken) = len(examples), examples.taken
    own_names, features, items = distinct_taken(examples)
    seen = reader.read(examples.contexts.observations)
    actions = action_reader.read([own or () for own in features], own_names)
    cells = Cells(seen, actions, np.arange(count), items)
    columns = Columns.of(cells, reader, action_reader)
    timeline = Timeline(examples.periods, taken)
    time_inputs = TIME_SCALE * sparse.vstack(
        [sparse.csr_array(timeline.shared(rows)) for rows in _batches(np.arange(count))], "csr"
    )
    time_blocks = np.minimum(np.arange(time_inputs.shape[1]), 1)  # the age, and the base rates
    ridge = SparseRidge(Crosses(cells, columns, reader, action_reader), time_inputs, time_blocks, seed)

    care = row_weights(examples)
    mean = np.average(examples.reward, weights=care)
    deviation = np.average((examples.reward - mean) ** 2, weights=care) ** 0.5 or 1
    target = (examples.reward - mean) / deviation
    held = held_out(count, seed)
    ridge.tune(target, care * ~held)

    tested, root = np.flatnonzero(held), np.sqrt(care[held])
    predicted = ridge.fit(target, care * ~held)
    by_time = time_inputs @ ridge.weights[-len(time_blocks) :]
    guess, truth = (predicted - by_time)[tested], (target - by_time)[tested]

    def correction(recent: Mask, wanted: Floats) -> Floats:
        return ridge.of_newest(len(wanted)).fit(wanted, (care * ~held)[recent])

    recent = drifted_rows(timeline.periods_ago, predicted, target, held, correction)
    residual = target - ridge.fit(target, care)
    if recent is not None:
        (second := ridge.of_newest(recent.sum())).fit(residual[recent], care[recent])
        ridge.weights += second.weights

    flags, shares, smooth = _flags(reader, seen), (1.0, 0.0), None
    width = len(flags) + len(reader.column_groups(narrow=True))
    fits = len(names) <= MAX_SMOOTH_ACTIONS and width <= training.most_inputs(
        len(names), 0, examples.memory_bytes // 2
    )
    if fits and width and len(tested) > 1:
        rows = np.arange(count)[-MAX_SMOOTH_ROWS:]
        other = _smooth(examples, reader, seen, flags, rows[~held[rows]][-TRIAL_ROWS:], seed)
        theirs = (
            other.schema.deviation
            / deviation
            * other.score(_plain(examples, reader, seen, flags, tested).contexts)[0][:, 0]
        )
        shares = _shares(guess, theirs, truth, care[tested])
        smooth = _smooth(examples, reader, seen, flags, rows, seed) if shares[1] else None

    hashes, places = np.unique(actions.hashes[actions.groups == NAME], return_inverse=True)
    versions, common = Counter(own_names), np.argsort(-np.bincount(items), kind="stable")[:MAX_REMEMBERED]
    fixed = [item for item in common.tolist() if features[item] and versions[own_names[item]] == 1]
    own_worth = places_in(columns.pairs, _keys(seen, actions, NAME))
    about = SparseMetadata(
        mean=mean,
        deviation=deviation,
        reward_range=(examples.reward.min(), examples.reward.max()),
        shares=shares,
        trust=1 - training.doubt_of(root * guess, root * truth),
        noise=ridge.noise,
        exploration=WIDE if recent is not None else STEADY if action_reader.fields else NARROW,
        name_penalty=ridge.penalties[ridge.blocks[own_worth.max()]],
        remembered=[own_names[item] for item in fixed],
    )
    uses, remembered = np.bincount(places[items], care).astype(float), actions.take(np.array(fixed, np.intp))
    weights, (ageing, level) = (
        ridge.weights[: -len(time_blocks)].astype(float),
        TIME_SCALE * ridge.weights[-len(time_blocks) :][:2],
    )
    # The coming period's base rate and ages become part of the constant, and of each known action's worth.
    *ages, new_age = timeline.next_ages()
    numbers = {name: number for number, name in enumerate(names)}
    known = own_worth >= 0
    weights[own_worth[known]] += (
        ageing * (np.array([ages[numbers[name]] for name in own_names]) - new_age)[known]
    )
    constant = places_in(columns.pairs, _keys(seen, actions, CONSTANT))[0]
    weights[constant] += (constant >= 0) * (level + ageing * new_age)
    return SparseModel(
        about, reader, action_reader, columns, weights, hashes, uses, remembered, flags, smooth
    )


def held_out(count: int, seed: int) -> NDArray[np.bool_]:
    """From all over, since a stretch with more rows left out would look like a change in the world."""
    shuffled, held = count - 1 - np.random.default_rng(seed).permutation(count), np.zeros(count, bool)
    held[shuffled[HELD_EVERY - 1 :: HELD_EVERY][:MAX_HELD]] = True
    return held


def _keys(seen: SparseFeatures, actions: SparseFeatures, group: int) -> np.ndarray:
    """Return the keys of the pairs of the context's constant with this group of the actions' tokens."""
    constant = seen.keys[: seen.counts[0]][seen.groups[: seen.counts[0]] == CONSTANT]
    return np.asarray(constant.astype(np.uint64) << 32 | actions.keys[actions.groups == group])


def _flags(reader: HashingEncoder, seen: SparseFeatures) -> Hashes:
    """The tokens of fields that have few."""
    flags = [np.zeros(0, np.uint32)]
    for field in reader.fields:
        if field.kind in ("categories", "tags", "ids"):
            keys, counts = np.unique(seen.keys[seen.groups == field.group], return_counts=True)
            if len(keys) <= FLAGS_IN_FIELD:
                flags.append(keys[counts > 1])
    return np.unique(np.concatenate(flags)[:MAX_FLAGS])


def _plain(
    examples: Examples, reader: HashingEncoder, seen: SparseFeatures, flags: Hashes, rows: Indices
) -> Examples:
    """These rows, each with the action that was taken as its whole menu."""
    names, taken = examples.taken
    menus = [(name,) for name in names]
    view = np.vstack([plain_view(reader, seen.take(some), flags) for some in _batches(rows)])
    contexts = plain_contexts(view, [menus[each] for each in taken[rows]])
    care = row_weights(examples)[rows]
    periods = None if examples.periods is None else examples.periods[rows]
    return Examples(
        contexts,
        0 * rows,
        examples.probability[rows],
        examples.reward[rows],
        care,
        examples.memory_bytes // 2,
        periods,
    )


def _batches(rows: Indices) -> list[Indices]:
    return np.array_split(rows, len(rows) // BATCH_ROWS + 1)


def _smooth(
    examples: Examples, reader: HashingEncoder, seen: SparseFeatures, flags: Hashes, rows: Indices, seed: int
) -> DenseModel:
    plain = _plain(examples, reader, seen, flags, rows)
    encoder = Encoder().extended(plain.contexts.observations)
    unscaled = [
        column.model_copy(update={"centre": 0, "scale": 1}) for column in encoder.columns[: len(flags)]
    ]
    columns = (*unscaled, *encoder.columns[len(flags) :])
    encoder = Encoder(columns=columns, reads_literally=False, reads_merged=True)
    return training.train(plain, seed, encoder, SMOOTH_LANDMARKS)


def _shares(ours: Floats, theirs: Floats, target: Floats, care: Floats) -> tuple[float, float]:
    """They need not add up to 1, since each may explain what the other cannot. Few rows leave them even."""
    every = np.column_stack([ours, theirs, target])
    rows = np.vstack([np.sqrt(care)[:, None] * (every - every.mean(axis=0)), [[1, 0, 0.5], [0, 1, 0.5]]])
    shares = nnls(rows[:, :2], rows[:, 2])[0]
    if shares[1] <= LEAST_SHARE * shares.sum():
        return 1, 0
    first, second = (shares / min(shares.sum(), 1)).tolist()
    return first, second
