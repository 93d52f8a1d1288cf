"""No row of a CSV file vanishes, and each keeps its line."""

import csv
import io
import json
import random

import pytest

from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.tables import delimited, files
from banditflow.tables.files import TableFile
from tests.tables.tables import faults, fields, save

CELLS = [
    "",
    "1",
    "two words",
    'a "b"',
    '5"',
    "a, b",
    'x, "y"',
    "\\N",
    "one\ntwo, three",
    "p\r\n\r\nq",
    "Köln",
]


@pytest.mark.parametrize("seed", range(15))
def test_rows_and_lines_are_as_written_wherever_a_block_ends(tmp_path, monkeypatch, seed):
    draws, text = random.Random(seed), io.StringIO(newline="")
    monkeypatch.setattr(delimited, "CHUNK_BYTES", draws.choice([1, 60, 10_000]))
    monkeypatch.setattr(files, "SAMPLED_LINES", 1)
    ending, separator = draws.choice(["\n", "\r\n", "\r"]), draws.choice(",;\t|")
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=csv.QUOTE_ALL)
    writer.writerow(names := ["id", "b", "c"])
    expected, blank = [], 0
    for number in range(15):
        cells = [str(number), *draws.choices(CELLS, k=2)]
        row = draws.choice([cells, cells, cells, [*cells, ""], [], names, ["x"], ["", "", "", "x"]])
        if seed % 3 == 0 and row is cells and separator != "\t":
            text.write(f"{separator} ".join('"{}"'.format(cell.replace('"', '""')) for cell in row) + ending)
        else:
            writer.writerow(row)
        blank += row in ([], names)
        if row not in ([], names):
            meant = dict(zip(names, cells, strict=True)) if row[:3] == cells else {}
            expected.append((len(text.getvalue().splitlines()), meant, not meant))
    file = TableFile(Location.of(str(save(tmp_path / "t.csv", text.getvalue()))), ["id"])
    assert [(row.line, row.cells, bool(row.fault)) for row in file.rows()] == expected
    assert file.blank == blank


def test_quotes_may_be_escaped_as_spark_does(tmp_path):
    context = {"city": "Lyon, FR", "path": "C:\\"}
    escaped = json.dumps(context).replace("\\", "\\\\").replace('"', '\\"')
    content = f'unit_id,context\na,"{escaped}"\nb,"ends in \\"\n'
    assert [row["observation"]["context"] for row in fields(save(tmp_path / "t.csv", content))] == [
        context,
        "ends in \\",
    ]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('id\ttitle\tprice\n1\tMug\t3\n2\t"Best da\t4\n3\tCup\t5\n4\tTray 12"\t6\n', 3),
        ('id,title\n1,Mug\n2,"Cup\n3,Tray\n', 3),
        ('id,title\n1,"Cup\n2,Tray",z\n3,x\n4,y\n', 2),
        ("".join(f"c{n},{['new', 'old'][n % 2]},{20 + n}\n" for n in range(30)), 1),
    ],
    ids=["quotes that mean nothing", "never closed", "closed in a wrong place", "no header"],
)
def test_doubt_is_refused_with_its_line(tmp_path, content, line):
    with pytest.raises(DataError, match=f"line {line}:"):
        fields(save(tmp_path / "t.csv", content))


@pytest.mark.parametrize(
    ("first", "last", "lines"),
    [(",kg,", "Total,9,", [2, 5]), (",NA,", "Total,9,Lyon", []), ("Total,1,", "d,unknown,", [])],
)
def test_rows_of_units_and_totals_are_no_data(tmp_path, first, last, lines):
    content = "\n".join(["unit_id,weight,city", first, "a,4,Lyon", "b,5,Rome", last, ""])
    assert list(faults(save(tmp_path / "t.csv", content))) == lines
