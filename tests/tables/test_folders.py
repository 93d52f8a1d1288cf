"""A folder is one table."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.errors import DataError
from banditflow.importers import history
from banditflow.importers.reading import ImportOptions
from tests.importers.bring import rows_of
from tests.rig import banditflow
from tests.tables.tables import fields, save, table


def test_parts_are_read_whatever_their_names_and_markers_are_not(tmp_path):
    for name in ("_SUCCESS", ".part-0.crc", "_temporary/0/part-9.csv", "_x/part-8.csv", "README.md"):
        save(tmp_path / name, "unit_id\nwrong\n")
    save(tmp_path / "0000_part_00.gz", gzip.compress(b"unit_id,age\na,1\n"))
    save(tmp_path / "part-1.csv", ""), save(tmp_path / "part-2.csv", "unit_id,age\n")
    pq.write_table(pa.table({"age": [2], "unit_id": ["b"]}), tmp_path / "20260301_0007_abc")
    (tmp_path / "again").symlink_to(tmp_path)
    whole = table(tmp_path)
    assert [(row.fields["unit_id"], row.fields["observation"]) for row in whole] == [
        ("a", {"age": 1}),
        ("b", {"age": 2}),
    ]
    assert "README.md" in "".join(whole.notes())


@pytest.mark.parametrize("content", ["age\n1\n", '{"age": 1}\n'])
def test_folders_give_columns_but_dates_of_arrival_only_if_named(tmp_path, content):
    for city in ("K%C3%B6ln%2FBonn", "__HIVE_DEFAULT_PARTITION__"):
        save(tmp_path / f"year=2026/month=03/unit_id=007/city={city}/part-0", content)
    whole = table(tmp_path)
    assert [row.fields for row in whole] == [
        {"unit_id": "007", "observation": {"age": 1, "city": city}} for city in ("Köln/Bonn", None)
    ]
    assert whole.unused() == ["year", "month"]
    assert fields(tmp_path, features=["year"])[0]["observation"] == {"year": 2026}


@pytest.mark.parametrize("inner", ["", "data", "data/city=Lyon"])
@pytest.mark.parametrize(
    ("marker", "kind"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")],
)
def test_a_table_format_is_never_read_as_its_files(rig, marker, kind, inner):
    save(rig.folder / "lake" / marker, "{}"), save(rig.folder / "lake/data/city=Lyon/part-0.csv", "a\nb\n")
    with pytest.raises(DataError, match=kind):
        fields(rig.folder / "lake" / inner)
    with pytest.raises(DataError, match=kind):
        rig.configure(logs={"rewards": f"lake/{inner}"}).join()


@pytest.mark.slow
def test_an_import_checks_all_parts_together_and_adds_only_new_ones(rig):
    rig.configure(actions=None)
    for arm in "ab":  # two files with the same bytes
        save(rig.folder / f"test/action={arm}/part-0.csv", "reward,age\n" + "1,30\n0,40\n" * 30)
    save(rig.folder / "test/action=b/part-1.csv", "reward,age\n")
    save(rig.folder / "test/action=b/part-2.csv", "reward,age\nmany,1\n")
    command = ("import", rig.config, rig.folder / "test", "--probability", "0.5")
    answer = banditflow(*command)
    assert (answer["rows"], answer["counts"]["malformed"], len(rig.state.imports)) == (120, 1, 2)
    assert {row["actions"] for row in rows_of(rig, history.ImportReport(**answer["files"][0]))} == {
        '["a","b"]'
    }
    save(rig.folder / "test/action=a/part-3.csv", "reward,age\n1,30\n")
    assert (banditflow(*command)["rows"], len(rig.state.imports)) == (1, 3)


@pytest.mark.parametrize("limit", [10_000, 200])
@pytest.mark.slow
def test_a_feature_that_gives_the_action_away_is_seen_across_parts(rig, monkeypatch, limit):
    monkeypatch.setattr(history, "MAX_ROWS", limit)
    for arm, paid in (("a", 0), ("b", 5)):
        save(rig.folder / f"test/action={arm}/part-0.csv", "reward,discount\n" + f"1,{paid}\n" * 150)
    with pytest.raises(DataError, match="told from discount"):
        history.prepare(rig.store, rig.store.locate(str(rig.folder / "test")), ImportOptions(probability=0.5))
