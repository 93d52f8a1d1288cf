"""A batch works on columns, and yet logs exactly what /decide would."""

import csv
import hashlib
import io
import json
import random
import shutil
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic_core import to_json

from banditflow.batch.joint_draw import GroupProbs, draw
from banditflow.errors import ConfigError, DataError
from banditflow.retention import erase
from banditflow.serving.decider import Decider
from banditflow.serving.log_lines import encode
from banditflow.serving.requests import DecisionRequest
from tests.rig import Rig
from tests.serving.servers import logged, two_models
from tests.serving.shop import ITEMS, stock
from tests.serving.test_batch import decide
from tests.serving.test_limited_batch import put_live

TEXTS = ["Lyon", 'a "b"', "c\\d", "e,f\n", "Köln 😀", "\x01", None]
NUMBERS = [0.5, -1.0, 1e-7, 1e22, 0.1 + 0.2, None]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("trained"))
    return rig.folder / "store", two_models(rig)


def logged_bytes(rig, report):
    files = sorted((rig.folder / "store/decisions").rglob(f"{report['batch_id']}*"))
    return b"".join(file.read_bytes() for file in files)


def random_requests(draws, actions, slots):
    is_nested, has_menus, has_ids = (draws.random() < 0.4 for _ in range(3))
    requests = []
    for row in range(draws.randint(20, 70)):
        menu = draws.sample(actions, len(actions))
        observation = {"0": draws.uniform(-1, 1), "1": draws.choice(NUMBERS), "city": draws.choice(TEXTS)}
        observation |= {"count": draws.choice([3, 2**62, None]), "new": draws.choice([True, False, None])}
        request = {"observation": observation | ({"cart": {"sizes": [row, 2]}} if is_nested else {})}
        request |= {"unit_id": draws.choice([f"u{row}", f'"{row}é', None]), "slots": slots}
        request |= {"baseline_action": menu[:slots] if slots else menu[0]}
        request |= {"event_id": draws.choice([f"e\\{row}", None])} if has_ids else {}
        if has_menus:
            request |= {"actions": draws.choice([menu, None]), "exclude": draws.choice([menu[-1:], [], None])}
        requests.append(request)
    return requests


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]
)
def test_the_lines_and_the_digest_are_those_of_the_same_requests_to_a_server(rig, trained, monkeypatch, seed):
    draws = random.Random(seed)
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", draws.choice([17, 1000]))
    monkeypatch.setattr("banditflow.tables.parquet.CHUNK_ROWS", 11)
    shutil.copytree(trained[0], rig.folder / "store", ignore=shutil.ignore_patterns("decisions", "rewards"))
    has_catalogue, slots = seed % 4 == 3, draws.choice([None, None, 1, 2])
    if has_catalogue:
        stock(rig)
    actions = list(ITEMS) if has_catalogue else draws.choice([["a", "b", "c"], [1, "b", 3]])
    rig.configure(
        actions=None if has_catalogue else actions,
        baseline={"holdout": draws.choice([0, 0.3])},
        features={"drop": draws.choice([[], ["CITY", "cart.sizes"]])},
    )
    put_live(rig, draws.choice(["baseline", trained[1][0]]), draws.choice([None, trained[1][1]]), explore=0.1)
    bodies = random_requests(draws, list(map(str, actions)), slots)
    rows = [
        body["observation"] | {key: body[key] for key in body.keys() - {"observation", "slots"}}
        for body in bodies
    ]
    if seed % 3:
        pq.write_table(pa.Table.from_pylist(rows), rig.folder / "contexts")
    else:
        (rig.folder / "contexts").write_text("".join(json.dumps(row) + "\n" for row in rows))

    report = decide(rig, contexts="contexts", slots=slots)

    requests = [DecisionRequest(**body) for body in bodies]
    unset = ({name for name in ("exclude", "slots") if not getattr(request, name)} for request in requests)
    texts = (to_json(request, exclude=names) for request, names in zip(requests, unset, strict=True))
    assert (
        rig.store.outputs.get(report["batch_id"]).result["contexts"]
        == hashlib.sha256(b"".join(texts)).hexdigest()
    )
    for number, request in enumerate(requests, 1):
        request.event_id = request.event_id or f"{report['batch_id']}-{number}"
    decider = Decider(rig.store)
    decider.refresh()
    lines = [line for request in requests for line in decider.decide([request])]
    assert logged_bytes(rig, report).splitlines() == encode(lines).splitlines()
    places = [
        {key: (line | place).get(key) for key in ("event_id", "unit_id", "action", "action_prob", "model_id")}
        | ({"slot": slot} if slots else {})
        for line in lines
        for slot, place in enumerate(line.get("slate", [{}]), 1)
    ]
    first = (rig.folder / "out.jsonl").read_bytes()
    assert list(map(json.loads, first.splitlines())) == places
    assert decide(rig, contexts="contexts", slots=slots)["repeated"]  # which reads the logs
    assert (rig.folder / "out.jsonl").read_bytes() == first


def test_a_csv_output_keeps_commas_quotes_and_line_breaks(rig):
    units = ["a,b", 'c"d', "e\nf", "g\rh", None, "ü"]
    pq.write_table(pa.table({"unit_id": units, "age": range(len(units))}), rig.folder / "c.parquet")
    decide(rig, "out.csv", "c.parquet")
    rows = list(csv.DictReader(io.StringIO((rig.folder / "out.csv").read_bytes().decode(), newline="")))
    assert [row["unit_id"] or None for row in rows] == units
    assert [float(row["action_prob"]) for row in rows] == [
        line["action_prob"] for line in logged(rig, "decisions")
    ]


def test_an_event_id_in_two_files_of_a_folder_is_named_with_both(rig):
    (folder := rig.folder / "contexts").mkdir()
    (folder / "part-0.csv").write_text("event_id,age\nx,1\ny,2\n")
    (folder / "part-1.csv").write_text("event_id,age\nz,1\n,5\n,6\ny,3\nx,4\n")
    with pytest.raises(DataError, match=r"part-1.csv, line 6: event_id 'x' is in \S+part-0.csv, line 2"):
        decide(rig, contexts="contexts")


def test_the_output_may_not_lie_in_the_folder_of_contexts(rig):
    (rig.folder / "contexts").mkdir()
    with pytest.raises(ConfigError, match="Choose another file"):
        decide(rig, "contexts/out.csv", "contexts")


@pytest.mark.parametrize("wide", ["observation", "menu"])
def test_a_part_is_bounded_in_bytes(rig, monkeypatch, wide):
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_BYTES", 50_000)
    rig.configure(actions=300 if wide == "menu" else 2)
    notes = (uuid.uuid4().hex * (300 if wide == "observation" else 1) for _ in range(20))
    pq.write_table(pa.table({"note": notes}), rig.folder / "c.parquet")
    assert decide(rig, contexts="c.parquet")["rows"] == len(logged(rig, "decisions")) == 20
    assert max(file.stat().st_size for file in (rig.folder / "store/decisions").rglob("*.jsonl")) < 60_000


def test_a_line_that_no_join_could_read_stops_the_batch(rig):
    pq.write_table(pa.table({"note": ["short", "x" * 2**22]}), rig.folder / "c.parquet")
    with pytest.raises(DataError, match=r"line 2: .*4 MiB"):
        decide(rig, contexts="c.parquet")


def test_a_batch_of_erased_units_alone_has_no_rows(rig):
    erase.run(rig.configure(max_share={"c": 0.1}).store, ["ann"])
    (rig.folder / "contexts.csv").write_text("unit_id,age\nann,1\n")
    assert decide(rig, "out.csv")["rows"] == 0
    assert len((rig.folder / "out.csv").read_text().splitlines()) == 1


@pytest.mark.slow
def test_rows_that_are_drawn_with_a_later_part_keep_their_probabilities():
    probabilities = np.array(
        [[0.5, 0.2, 0.3], [0.1, 0.6, 0.3], [0.4, 0.6, 0], [0.3, 0.3, 0.4], [0.9, 0, 0.1]]
    )
    movable, counted, runs = probabilities[:, 2] > 0, np.arange(5) != 3, 1500
    limits, expected = {"b": 0.3, "c": 0.5}, probabilities.copy()
    expected[movable, 0] /= 2
    expected[:, 2] = 1 - expected[:, :2].sum(axis=1)
    counts = np.zeros_like(expected)
    for run in range(runs):
        parts = [
            GroupProbs(np.array(rows), probabilities[rows], movable[rows], counted[rows], [run, *rows])
            for rows in ([0, 1], [2], [3, 4])
        ]
        groups = np.zeros(5, int)
        for drawn in draw(parts, limits, {"b": 0.5}):
            groups[drawn.numbers] = drawn.groups
        counts[np.arange(5), groups] += 1
        assert abs(np.bincount(groups[counted], minlength=3) - expected[counted].sum(axis=0)).max() < 2
    assert (abs(counts / runs - expected) <= 3.5 * np.sqrt(expected * (1 - expected) / runs) + 1e-9).all()
