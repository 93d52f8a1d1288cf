"""Athena's join against DuckDB's, on the same files."""

import gzip
import json
import random
import re
import uuid
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlglot
from sqlglot import exp

from banditflow.backends.aws.join_query import join_query
from banditflow.backends.selection import remote_work
from banditflow.errors import ConfigError, DataError
from banditflow.jobs.join.spec import LINE_STATUSES, JoinResult
from banditflow.retention import erase
from banditflow.steps import join, join_plan
from banditflow.steps.options import JoinOptions
from banditflow.storage.location import Location
from banditflow.store.profiling import profile_rows
from banditflow.store.rows import RowRange, holds_repeats, holds_rows
from banditflow.times import ALL_TIME, parse_span
from tests.live.airflow import eventually
from tests.rig import DATA, START, decision, hours, reward

T0 = START.timestamp()
NAN = float("nan")


def on_athena(rig, span, **fields):
    [spec] = join_plan.plan_range(rig.store, JoinOptions(span, by_window=False))
    spec = spec.model_copy(update=fields)
    work, name = remote_work(rig.store, spec), f"job-{uuid.uuid4().hex}"
    handle = work.submit(name)
    eventually(lambda: work.service.status(handle).state != "running", "the query")
    assert work.service.status(handle).state == "succeeded", work.service.status(handle).detail
    work.collect(name, handle)
    return spec


def both_joins(rig, span=None, **fields):
    """Require the same rows, counts and malformed lines of both, and give the result."""
    spec = on_athena(rig, span or hours(0), **fields)
    theirs, ours = rig.folder / "athena", rig.folder / "duckdb"
    ours.mkdir()
    expected = spec.run(rig.store, ours)
    rig.store.outputs.fetch(spec.id, theirs)
    result = JoinResult.model_validate(rig.store.outputs.get(spec.id).result)

    assert malformed(theirs) == malformed(ours)
    assert set_aside(theirs) == set_aside(ours)
    assert repeats(theirs) == repeats(ours)
    assert rounded(amounts(theirs)) == amounts(ours)
    assert (result.counts, result.run_together) == (expected.counts, expected.run_together)
    assert result.malformed_inside == expected.malformed_inside
    assert result.malformed_outside == expected.malformed_outside
    tables = [rows_in(folder) for folder in (theirs, ours)]
    assert decoded(tables[0]) == decoded(tables[1])
    assert tables[0].schema.types == tables[1].schema.types or not result.rows
    expected.profile = profile_rows(
        Location.of(str(ours / "rows.parquet")), RowRange(output="", **dict(ALL_TIME)), expected.counts
    )
    differing = {"rows_digest", "commonest_fault"}  # the second has no line number
    assert rounded(result.model_dump(exclude=differing)) == json.loads(
        expected.model_dump_json(exclude=differing)
    )
    return result


def rows_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and holds_rows(path.as_posix())]
    return pa.concat_tables(pq.ParquetFile(path).read() for path in files).sort_by("event_id")


def decoded(table):
    """The engines spell a number in JSON differently."""
    texts = ("observation", "actions", "action_features", "slate")
    return [
        row | {name: row[name] and json.dumps(json.loads(row[name])) for name in texts}
        for row in table.to_pylist()
    ]


def rounded(figures):
    return json.loads(
        json.dumps(figures), parse_float=lambda text: pytest.approx(float(text), rel=1e-12, abs=1e-9)
    )


def set_aside(folder):
    file = folder / "set_aside.parquet"
    return sorted(pq.read_table(file).to_pylist(), key=str) if file.exists() else []


def repeats(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and holds_repeats(path.as_posix())]
    tables = (pq.ParquetFile(path).read(["event_id", "time_ms", "unit_id"]) for path in files)
    return sorted((row for table in tables for row in table.to_pylist()), key=str)


def amounts(folder):
    file = folder / "amounts.jsonl"
    rows = map(json.loads, file.read_text().splitlines()) if file.exists() else []
    return sorted(
        rows, key=lambda row: str([value for value in row.values() if not isinstance(value, float)])
    )


def malformed(folder):
    file = folder / "malformed.jsonl"
    lines = map(json.loads, file.read_text().splitlines()) if file.exists() else []
    return Counter((line["file"], line["text"], line["fault"]) for line in lines)


@pytest.mark.slow
def test_the_old_systems_logs(engine):
    old = DATA / "legacy" / "s3" / "demo-bandit"
    for role, folder in {"decisions": old / "inference_data", "rewards": old / "rewards_data"}.items():
        for file in (path for path in folder.rglob("*") if path.is_file()):
            (engine.store.root / role / file.relative_to(folder).as_posix()).replace(file.read_bytes())
    result = both_joins(engine.configure(actions=7), parse_span("2020-03-02T09:00Z", "2020-03-02T11:00Z"))
    assert (result.rows, result.reward_sum, sum(result.counts.values())) == (300, 86, 307 + 247)


@pytest.mark.parametrize("combine", ["first", "last", "sum", "mean", "max"])
@pytest.mark.slow
def test_repeats_conflicts_and_edges(engine, combine):
    draws, lines = random.Random(combine), []
    seconds = [-4501, -901, -600, -1, 0, 1, 599, 600, 600.001, 3000, 3599.999, 3600, 3601, 4199, 4200]
    for event in range(300):
        for _ in range(draws.choice([0, 1, 1, 1, 2, 3])):
            lines.append(decision(event, draws.choice(seconds), action=draws.choice("aaaab")))
        for _ in range(draws.randrange(6)):
            extras = {
                "reward_id": draws.choice("xy"),
                "received_at": T0 + draws.choice(seconds),
                "kind": draws.choice("pq"),
            }
            line = reward(
                draws.choice([event, str(event)]),
                draws.choice([-2, 0, 0.1, 0.7, 1, 1.0]),
                draws.choice([None, *seconds]),
            )
            lines.append(
                line | {"type": "rewards"} | dict(draws.sample(sorted(extras.items()), draws.randrange(3)))
            )
        stamp = draws.choice([{}, {"timestamp": T0 + draws.choice(seconds)}])
        lines += [{"event_id": event, "shown": False} | stamp] * (draws.random() < 0.2)
    lines += [*draws.sample(lines, 200), b"{", b""]
    draws.shuffle(lines)
    for part, hour in enumerate([0, 1, None]):
        engine.log("decisions", lines[part::3], hour)
    result = both_joins(engine.configure(rewards={"combine": combine, "default": -5}))
    assert {fate for fate, count in result.counts.items() if count} == {
        fate
        for fate in LINE_STATUSES
        if not re.search("metrics|repeats|erased|unplaced|unprompted|ambiguous", fate)
    }


@pytest.mark.slow
def test_awkward_lines(engine):
    odd = "'); DROP TABLE lines; -- \"é@table@\n"
    stamps = [
        "2025-03-01T00:10:00Z",
        "2025-03-01 01:10:00+01:00",
        "2025-03-01t00:10:00.123z",
        "1740787800",
        "2025-03-01",
        "2025-03-01T00:10:00",
        "2025-03-01 00:10:00 UTC",
        "2025-03-01T00:10:00.123456+00:00",
        "2025-03-01T00:10:00.9996Z",
        T0 + 0.0015,
        None,
        "02/03/2025",
        T0 * 1000,
        "2025-03",
        "2025-13-01",
        -1,
    ]
    observations = [
        {"z": 1e-7, "a": [1.5e300, "é😀\n"], "m": None},
        [NAN, -float("inf")],
        {"text": "NaN, ]", "x": NAN},
        [],
        [2**70],
        [10**1000],
        None,
        5,
        "[1]",
        NAN,
        json.loads("[" * 99 + "]" * 99),
    ]
    fields = [
        *({"timestamp": stamp} for stamp in stamps),
        *({"observation": observation} for observation in observations),
        *({"action_prob": p} for p in (0, 1e-9, 1e-6, 1.0000001, 1.5, None, "high", "0.25", NAN, True)),
        *({"sample_prob": p} for p in (0, 1, 2, "0.5", "x", NAN)),
        *({"holdout": flag} for flag in (True, "true", 0, 1, "maybe")),
        *({"action": action} for action in (odd, "z", None, ["a"])),
        *({"actions": menu} for menu in (["a", "a"], ["a", None], "a", [], ["b", "a", 3])),
        *(
            {"actions": ["b", "a"], "action_probs": p}
            for p in ([0.5, 0.5], [0.1, 0.9], [1], [0.5, None], [0.5, "0.5"], 7)
        ),
        *(
            {"action_features": variant}
            for variant in ([[1]], [], [[1], [2], [3]], {"z": [1], "a": {"k": 2}}, {"z": []}, 3)
        ),
        {"action": 2, "actions": [1, 2], "model_id": "m", "revision": 4, "baseline_action": 1, "unit_id": 9},
        {"actions": ["a", "b"], "action_features": [[1]]},
        {"revision": "3"},
        {"revision": "new"},
        *({"event_id": variant} for variant in (2**127, -1, 1.5, odd, "", None, True, [1])),
    ]
    lines = [decision(f"d{number}") | variant for number, variant in enumerate(fields)]
    broken = [
        b'{"event_id": "cut',
        b'{"event_id": 1}{"event_id": 2}',
        b"\xff\xfe",
        b'{"event_id": "\xe9"}',
        b"  ",
        b"\\N",
        b"text",
        b"text",
    ]
    comma = json.dumps(decision("comma")).replace("[1]", "[1,]").encode()
    reordered = [
        decision("same", observation={"a": 1, "b": 2}),
        decision("same", 5, observation={"b": 2, "a": 1}),
    ]
    engine.log("decisions", [*lines, *broken, comma, *reordered, b"x" * (4 * 2**20 + 1)])
    values = (True, False, "2.5", NAN, "much", None, 1e300, -1e15)
    engine.log("rewards", [reward(f"d{number}", value) for number, value in enumerate(values)])
    engine.log(
        "rewards",
        [
            reward(2**127, 3),
            reward(odd, 7),
            reward("d0", 9, timestamp="soon"),
            decision("typed", type="actions"),
        ],
    )
    result = both_joins(engine.configure(actions=["a", "b", odd]))
    assert result.rows > 35 < result.counts["malformed"]


def test_files_as_they_are_really_saved(engine):
    savings = {
        "packed.gz": gzip.compress,
        "packed-without-a-sign": gzip.compress,
        "not-packed.gz": bytes,
        "_hidden-from-athena": bytes,
        "it's a + b.zst": bytes,
        "marked": lambda text: b"\xef\xbb\xbf" + text,
        "windows": lambda text: text.replace(b"\n", b"\r\n\r\n"),
        "unfinished": bytes.rstrip,
    }
    for name, saved in savings.items():
        text = "".join(json.dumps(decision(f"{name}{n}")) + "\n" for n in range(2)).encode()
        (engine.store.root / "decisions/2025/03/01/00" / name).replace(saved(text))
    assert both_joins(engine).rows == 2 * len(savings)


def test_only_the_files_of_the_window_are_scanned(cloud, aws):
    files = [cloud.log("decisions", [decision(hour, hour * 3600 + 1800)], hour) for hour in range(5)]
    late = cloud.log("rewards", [reward(2, second=2 * 3600 + 1801)], hour=9)
    on_athena(cloud.switch_on("athena"), hours(2))
    assert aws.athena.scanned == [str(files[2]), str(late)]
    assert not aws.under(f"{cloud.store.root}/scratch/")


def test_a_file_that_athena_passes_over_is_an_error(cloud, aws):
    cloud.log("decisions", [decision(1)]), cloud.log("rewards", [reward(1)])
    aws.athena.overlooks = lambda address: "/rewards/" in address
    with pytest.raises(DataError, match=r"nothing from 1 of 2 log files, such as .*rewards/2025"):
        on_athena(cloud.switch_on("athena"), hours(0))


def test_logs_that_athena_cannot_read_are_refused(cloud):
    (cloud.folder / "local.jsonl").write_text(json.dumps(decision(1)))
    with pytest.raises(ConfigError, match=r"cannot read .*local\.jsonl"):
        on_athena(cloud.switch_on("athena").configure(logs={"decisions": "local.jsonl"}), hours(0))
    (cloud.store.root / "rewards/table.csv").replace(b"event_id,reward\n1,1\n")
    with pytest.raises(ConfigError, match=r"table\.csv is not JSON lines"):
        on_athena(cloud.configure(logs={}), hours(0))


def test_guardrails_metrics(engine):
    engine.configure(guardrails={"it's": {"max_increase": 0}, "ü": {"max_increase": 0}})
    engine.log("decisions", [decision(n) for n in range(4)])
    repeated = [
        reward(0, 2, 1, metric="ü", reward_id="r"),
        reward(0, 3, 2, metric="ü"),
        reward(1, 4, metric="it's"),
    ]
    others = [reward(2, 9, 1, metric="typo"), reward(2, 9, 700, metric="ü"), reward(9, 1, 1, metric="ü")]
    engine.log("rewards", [reward(0, 7, 5, reward_id="r", metric=""), *repeated, *repeated, *others])
    assert both_joins(engine).metrics == {"it's": (4, 16), "ü": (5, 25)}


@pytest.mark.slow
def test_an_erased_unit_leaves_the_rows_and_stays_out_of_later_queries(engine):
    engine.log("decisions", [decision(n, unit_id=f"é{n % 3}") for n in range(9)])
    spec = on_athena(engine, hours(0))
    join.record(engine.store, spec, engine.store.outputs.get(spec.id))
    erase.run(engine.store, ["é0"])
    assert {row["unit_id"] for row in engine.rows(engine.state.timeline[0]).values()} == {"é1", "é2"}
    engine.log("decisions", [decision("again", unit_id="é0"), decision("new")])
    result = both_joins(engine)
    assert (result.rows, result.counts["decisions_erased"]) == (7, 1)


@pytest.mark.parametrize("match", ["event_id", "unit_id"])
def test_no_aggregate_keeps_the_engine_from_spilling(rig, match):
    rig.configure(rewards={"match": match})
    [spec] = join_plan.plan_range(rig.store, JoinOptions(hours(0), by_window=False))
    query = sqlglot.parse_one(join_query(spec, "logs", "job", None), "athena")
    aggregates = list(query.find_all(exp.AggFunc))
    assert len(aggregates) > 20
    assert [aggregate.sql() for aggregate in aggregates if aggregate.find(exp.Order, exp.Distinct)] == []
