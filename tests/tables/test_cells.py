"""What cells mean, and that Arrow's quick paths agree with the rules for one cell."""

import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic_core import to_json

from banditflow.config.features import FeatureConfig
from banditflow.errors import DataError
from banditflow.features.text import time_parts
from banditflow.storage.arrays import to_array, to_json_objects
from banditflow.tables import vectorized
from banditflow.tables.small import read_ids
from tests.tables.tables import faults, fields, save, table

FIELDS = ("unit_id", "action", "metric", "reward", "shown", "timestamp")


@pytest.mark.parametrize(
    ("column", "written", "meant"),
    [
        ("unit_id", ["1001.0", "", "guest"], ["1001", None, "guest"]),
        ("unit_id", ["1.0", "1.5"], ["1.0", "1.5"]),
        ("unit_id", ["007", "12E3", "1234567890123456781"], ["007", "12E3", "1234567890123456781"]),
        ("unit_id", ["\\N", "NULL", "NaN", "Nan", "Na"], [None, None, None, "Nan", "Na"]),
        ("metric", ["\\N", "null", "refund"], [None, None, "refund"]),
        ("action", ["1.0", "2.0"], ["1.0", "2.0"]),
        ("action", ["1.0", "", "2.0"], ["1", None, "2"]),
        ("action", ["1.0", "", "beta"], ["1.0", None, "beta"]),
        ("action", ["NA", "\\N"], ["NA", None]),
        ("reward", ["t", "f", "\\N", "2.5"], [1, 0, None, 2.5]),
        ("shown", ["t", "f", "NULL"], [True, False, None]),
    ],
)
def test_a_field_keeps_its_meaning(tmp_path, column, written, meant):
    path = save(tmp_path / "t.csv", "\n".join([f"{column},x", *(f"{cell},1" for cell in written)]))
    assert [row.get(column) for row in fields(path, wanted=FIELDS, needed=[column])] == meant


@pytest.mark.parametrize("rounded", ["1.23457E+18", "1.2345678901234568e+18", "12345678901234567.0"])
def test_an_id_that_was_rounded_is_a_fault(tmp_path, rounded):
    assert faults(save(tmp_path / "t.csv", f"unit_id,x\n7,1\n{rounded},1\n"), wanted=FIELDS) == {3: "unit_id"}


def test_features_that_are_codes_stay_apart(tmp_path):
    rows = ["account,sku,version", "1234567890123456781,12E3,1.10", "1234567890123456782,12000,1.1"]
    rows.append("1,9E-3579,1E-05")
    read = fields(save(tmp_path / "t.csv", "\n".join(rows)), feature_config=FeatureConfig(ids=["Version"]))
    assert [row["observation"] for row in read] == [
        {"account": 1234567890123456781, "sku": "12E3", "version": "1.10"},
        {"account": 1234567890123456782, "sku": 12000, "version": "1.1"},
        {"account": 1, "sku": "9E-3579", "version": "1E-05"},
    ]


def test_dates_become_iso_in_the_features_that_are_times(tmp_path):
    path = save(tmp_path / "t.csv", "since,code\n13/03/2026,13/03/2026\n1 Mar 2026 14:00,\n1772373600,\n")
    read = [row["observation"] for row in fields(path, feature_config=FeatureConfig(times=["Since"]))]
    assert [row["since"] for row in read] == ["2026-03-13", "2026-03-01T14:00:00", 1772373600]
    assert read[0]["code"] == "13/03/2026"


@pytest.mark.parametrize(
    ("number", "meant"),
    [(46000, "2025-12-09"), (31048.5, "1985-01-01T12:00"), (0, "1970-01-01")]
    + [(20260203, "2026-02-03"), (19850101.0, "1985-01-01"), (19872000, "1970-08-19")]
    + [(1772373600 * 1000**power, "2026-03-01T14:00") for power in range(4)],
)
def test_a_number_among_times_is_a_spreadsheets_day_or_a_unix_time(number, meant):
    assert time_parts(number) == time_parts(meant)


def test_a_value_that_python_cannot_hold_names_its_column(tmp_path):
    far = pa.array([0, 2**62], pa.timestamp("us"))
    for column in (far, pa.ListArray.from_arrays([0, 1, 2], far)):
        pq.write_table(pa.table({"until": column}), tmp_path / "t.parquet")
        with pytest.raises(DataError, match="parquet: the column until"):
            fields(tmp_path / "t.parquet")


TEXTS = [
    *("", "NA", "nan", "Nan", "\\N", "true", "F", "inf", "#DIV/0!", "north", "Köln", "e5", "-", "1-2", "a b"),
    *(
        "0",
        "-0",
        "007",
        "12",
        "12.0",
        "12.5",
        "1.200",
        "1,5",
        "1e5",
        "12E3",
        "1.5e3",
        "5%",
        "3 kg",
        "\uff11\uff12",
    ),
    *("9" * 15, "9" * 19, "[1, 2]", '{"a": 1}', "{no", "1772373600", "1772373601.25", "1772373601250"),
    *("2026-03-01", "2026-03-01 00:00:00", "2026-03-01T14:00:07", "2026-03-01 14:00:07.1235"),
    *(
        "2026-03-01T14:00:07Z",
        "2026-03-01T14:00:07.5+01:00",
        "2026-03-01T00:00:00-05",
        "2026-02-30T14:00:07Z",
    ),
]
TYPED = [
    pa.array([0, -3, 1772373601, 1772373601250, 2**62, None]),
    pa.array([1.0, 0.1, 1772373601.0005, 1e300, float("nan"), None]),
    pa.array([Decimal(7), Decimal(10**20), None]),
    pa.array([[0.1, float("inf")], [], [2.0]], pa.list_(pa.float32())),
    pa.array([[1, None], None, [2**62]]),
    *(
        pa.array(
            [datetime(2026, 3, 1, tzinfo=UTC), datetime(2026, 3, 1, 1, 2, 3, 4500, UTC), None],
            pa.timestamp("us", zone),
        )
        for zone in (None, "UTC", "Asia/Kolkata")
    ),
]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 40))]
)
def test_the_quick_paths_change_no_cell(tmp_path, monkeypatch, seed):
    draws = random.Random(seed)
    usual, typed = draws.sample(TEXTS, 3), TYPED[seed % len(TYPED)]
    texts = TEXTS if seed < 3 else draws.choices(TEXTS[-8:] if seed % 2 else usual, k=20) + usual
    names, separator = ["unit_id", "reward", "timestamp", "x"], ",;"[seed % 2]
    rows = [names, ["0.5"] * 4, *(['"{}"'.format(text.replace('"', '""'))] * 4 for text in texts)]
    paths = [save(tmp_path / "t.csv", "\n".join(map(separator.join, rows)))]
    for name, column in {"text": pa.array(texts), "typed": typed}.items():
        paths.append(tmp_path / f"{name}.parquet")
        pq.write_table(pa.table(dict.fromkeys(names, column)), paths[-1])

    def read():
        zone = [None, "UTC", "America/New_York"][seed % 3]
        tables = (table(path, wanted=[*FIELDS, "observation"], zone=zone) for path in paths)
        return [(json.dumps(row.fields), str(row.fault)) for rows in tables for row in rows]

    quick = read()
    for function in ("names", "numbers", "text_features", "typed_features", "times"):
        monkeypatch.setattr(vectorized, function, lambda *_, **__: None)
    assert quick == read()


def test_columns_become_the_json_that_pydantic_writes():
    columns = {
        'a"b': ["x", 'q"\\\n\x7f', "é\u2028", None],
        "n": [1.0, 1e22, 1.5e-7, None],
        "mixed": [1, "1", {"k": [True]}, 10**30],
    }
    texts = to_json_objects({name: to_array(values) for name, values in columns.items()}, 4).to_pylist()
    rows = zip(*columns.values(), strict=True)
    assert texts == [to_json(dict(zip(columns, row, strict=True))).decode() for row in rows]


def test_a_list_of_ids_follows_the_rules_of_any_table(tmp_path):
    assert read_ids(save(tmp_path / "ids.txt", '1001.0\n"auth0|7"\n\n007')) == {"1001", "auth0|7", "007"}
    save(tmp_path / "ids/part-1.csv", "unit_id\n1\n"), save(tmp_path / "ids/part-2.json", '{"unit_id": 2}')
    assert read_ids(tmp_path / "ids") == {"1", "2"}
    with pytest.raises(DataError, match="line 2: unit_id has been rounded"):
        read_ids(save(tmp_path / "ids.txt", "7\n1.23457E+18\n"))
