"""Rows are read within a number of bytes."""

import random

import pyarrow.parquet as pq

from banditflow.learners.default.sparse import training
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store import reading
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange, row_files, sample_prob
from tests.rig import decision, hours, reward


def joined(rig, rows=300, width=400):
    draws = random.Random(0)
    seen = [{"secret": n, "e": [round(draws.random(), 3) for _ in range(width)]} for n in range(rows)]
    lines = [decision(n, n, observation=features) for n, features in enumerate(seen)]
    rig.log("decisions", draws.sample(lines, rows)), rig.log("rewards", map(reward, range(0, rows, 2)))
    return seen, RowRange(**dict(hours(0)), output=rig.join().join.id)


def test_wide_rows_wait_on_disk_and_come_back_whole(rig):
    seen, part = joined(rig)
    rows = read_rows(rig.store, [part], 1000, memory_mb=1)
    assert rows.table["observation"].nbytes < 10_000 and not rows.exceeded_memory
    contexts = rows.examples().contexts
    assert list(contexts.observations) == seen and list(contexts[10:20:3].observations) == seen[10:20:3]


def test_a_sample_that_fits_is_kept(rig):
    seen, part = joined(rig, 2000, 1)
    rows = read_rows(rig.store, [part], 2000, memory_mb=1)
    assert rows.exceeded_memory and 450 < len(rows) < 750
    numbers = list(map(int, rows.table["event_id"].to_pylist()))
    assert list(rows.examples().contexts.observations) == [seen[number] for number in sorted(numbers)]
    assert {number // 200 for number in numbers} == set(range(10))
    assert not read_rows(rig.store, [part], 100, memory_mb=1).exceeded_memory


def test_a_model_says_when_memory_left_rows_out(rig, monkeypatch):
    joined(rig.configure(train={"memory_mb": 256}, split=1), width=1)
    monkeypatch.setattr(reading, "ROW_BYTES", 2**20)
    model = train.run(rig.store, TrainOptions())
    assert model.rows == 127
    notes = rig.store.outputs.get(model.id).result["notes"]
    assert "Only a sample of 127 rows fits in train.memory_mb. Raise it to use more." in notes


def test_the_join_and_the_server_draw_the_same_sample_prob(rig):
    rig.log("decisions", [decision(name) for name in [*range(200), "é😀"]])
    assert all(row["sample_prob"] == sample_prob(name) for name, row in rig.rows(rig.join()).items())


def test_a_model_counts_only_the_wide_rows_that_it_had_room_to_fit(rig, monkeypatch):
    joined(rig.configure(train={"memory_mb": 256}, split=1), width=600)
    monkeypatch.setattr(training, "NUMBER_BYTES", 2**27 / 600 / 100.5)
    assert train.run(rig.store, TrainOptions()).rows == 100


def test_a_joins_wide_rows_lie_in_small_groups(rig):
    rig.log("decisions", [decision(n, observation=[f"{n}" * 2000]) for n in range(1000, 7000)])
    [file] = row_files(rig.store.root, rig.store.outputs.get(rig.join().join.id))
    assert pq.ParquetFile(file.path).num_row_groups > 1
