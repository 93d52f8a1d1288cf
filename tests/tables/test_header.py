import csv
import random

import pytest

from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.tables.files import TableFile


def read(folder, content, needed=()):
    (folder / "table.csv").write_text(content)
    file = TableFile(Location.of(str(folder / "table.csv")), needed)
    return file, list(file.rows())


TABLES = {
    "a number as a name": ("id,city,2025\nc1,Lyon,1\nc2,Lyon,unknown\n", ["id", "city", "2025"]),
    "an unnamed index": (",city,plan\nann,Lyon,pro\nbob,Rome,pro\n", ["city", "plan"]),
    "bars in a cell": ("id,tags\n1,a|b|c|d\n2,e|f|g|h\n", ["id", "tags"]),
    "one column": ("query\nhat\nred;green;blue\nboots\n", ["query"]),
    "a note beside a row": ("id,city,\nc1,Lyon,\nc2,Rome,ask again\nc3,Oslo,\n", ["id", "city"]),
    "JSON over several lines": ('id,cart\n1,"{\n""a"": 1,\n""b"": 2,\n""c"": 3}"\n', ["id", "cart"]),
    "a comma in the title": ("Offers, March\nage;city\n1,5;Lyon\n2,5;Rome\n", ["age", "city"]),
    "a padded title": ("Report,March,\nid,age,note\n1,2,\n3,4,\n", ["id", "age", "note"]),
}


@pytest.mark.parametrize(("content", "names"), TABLES.values(), ids=TABLES)
def test_the_header_is_found(tmp_path, content, names):
    _, rows = read(tmp_path, content)
    assert {tuple(row.cells) for row in rows} == {tuple(names)}


@pytest.mark.parametrize(
    "content", ["age,city\n1,41,Lyon\n2,35,Rome\n", "0,1\n5,6\n7,NA\n", "q\nx\ny\na;b\n"]
)
def test_a_header_in_doubt_is_refused(tmp_path, content):
    with pytest.raises(DataError, match="header"):
        read(tmp_path, content)


def test_what_lies_above_the_header_is_counted(tmp_path):
    file, rows = read(tmp_path, "March\n\na,1\naction,reward\nb,0\n", ["action", "reward"])
    assert [(row.line, bool(row.fault)) for row in rows] == [(3, True), (5, False)]
    assert (file.blank, file.csv.title) == (2, ["March"])


def test_any_table_gives_all_its_rows(tmp_path):
    draws = random.Random(0)
    values = ["1", "2.5", "3,5", "", "unknown", "a|b|c", "x;y", "one, two", '{"a": 1, "b": 2}', "two\nlines"]
    for _ in range(300):
        names = ["id", *draws.sample(["city", "2025", "7", "user age"], draws.randint(1, 4))]
        rows = [[f"c{n}", *draws.choices(values, k=len(names) - 1)] for n in range(draws.randint(3, 40))]
        title = draws.choice([[], [["Customers"], []]])
        with (tmp_path / "table.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=draws.choice(",;\t|")).writerows([*title, names, *rows])
        read_back = TableFile(Location.of(str(tmp_path / "table.csv"))).rows()
        assert [row.cells for row in read_back] == [dict(zip(names, row, strict=True)) for row in rows]
