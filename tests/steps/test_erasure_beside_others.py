"""An erasure harms no other unit, and no process that uses the store at the same time."""

import csv
import gzip
import io
import json
import os
import random
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow.monitoring.condition import check_condition
from banditflow.retention import erase
from banditflow.retention.erasable_files import ErasableFiles
from banditflow.retention.erase_files import FileEraser
from banditflow.store.erasure_progress import ErasureProgress
from tests.rig import START, decision, reward

STAMP = START.timestamp() + 30


def line(event, unit, **fields):
    return json.dumps(decision(event, unit_id=unit, **fields)).encode() + b"\n"


def in_logs(rig, name):
    (path := rig.folder / "store/decisions" / name).parent.mkdir(parents=True, exist_ok=True)
    return path


def finding_kinds(rig):
    return {finding.kind for finding in check_condition(rig.store).findings}


@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_an_application_that_writes_throughout_loses_no_line(rig, mode):
    stop, written = threading.Event(), []
    with in_logs(rig, "app.log").open(mode, buffering=0) as file:

        def write(unit):
            file.write(line(len(written), unit))
            written.append(unit)

        def keep_writing():
            while not stop.wait(0.0005):
                write("stays")

        for number in range(300):
            write("leaves" if number % 3 else "stays")
        (thread := threading.Thread(target=keep_writing)).start()
        done = erase.run(rig.store, ["leaves"])
        stop.set(), thread.join(), write("stays")
    joined = rig.join()
    assert (done["decisions"], done["left"], joined.counts["malformed"]) == (200, {}, 0)
    assert rig.rows(joined).keys() == {str(n) for n, unit in enumerate(written) if unit == "stays"}
    assert b"leaves" not in in_logs(rig, "app.log").read_bytes()


@pytest.mark.parametrize(("unit", "rows"), [("k12", {"whole", "halved"}), ("k1", {"whole"})])
def test_half_a_line_waits_for_its_other_half(rig, unit, rows):
    halved = line("halved", unit)
    cut = halved.index(b'"k1') + 3
    with in_logs(rig, "app.log").open("ab", buffering=0) as file:
        file.write(line("gone", "k1") + line("whole", "k2") + halved[:cut])
        assert erase.run(rig.store, ["k1"])["left"] == {"decisions/app.log": "busy"}
        assert b"gone" not in in_logs(rig, "app.log").read_bytes() and "erasure" in finding_kinds(rig)
        file.write(halved[cut:])
        assert rig.rows(rig.join()).keys() == rows
    assert b'"k1"' not in in_logs(rig, "app.log").read_bytes() and "erasure" not in finding_kinds(rig)


def test_a_gzip_file_is_not_replaced_under_its_writer(rig):
    with (path := in_logs(rig, "app.gz")).open("ab", buffering=0) as file:
        file.write(gzip.compress(line(1, "leaves") + line(2, "stays")))
        assert erase.run(rig.store, ["leaves"])["left"] == {"decisions/app.gz": "busy"}
        file.write(gzip.compress(line(3, "stays")))
    assert rig.rows(rig.join()).keys() == {"2", "3"}
    assert b"leaves" not in gzip.decompress(path.read_bytes()) and "erasure" not in finding_kinds(rig)


def test_a_file_that_is_begun_after_the_erasure_waits_without_a_warning(rig):
    erase.run(rig.store, ["leaves"])
    with gzip.open(path := in_logs(rig, "app.gz"), "wb") as file:
        file.write(line(1, "leaves") + line(2, "stays")), file.flush()
        erase.erase_from_new_files(rig.store)
        assert ErasureProgress.load(rig.store.root).waiting and "erasure" not in finding_kinds(rig)
    erase.erase_from_new_files(rig.store)
    assert gzip.decompress(path.read_bytes()).split() == line(2, "stays").split()


def test_a_file_that_grows_while_it_is_repacked_keeps_what_it_gained(rig, monkeypatch):
    (path := in_logs(rig, "app.gz")).write_bytes(gzip.compress(line(1, "leaves")))
    late = [gzip.compress(line(2, "stays"))]

    def interleaved(sweep, files, changes=FileEraser.changes):
        for change in changes(sweep, files):
            with path.open("ab") as file:
                file.write(late.pop() if late else b"")
            yield change

    monkeypatch.setattr(FileEraser, "changes", interleaved)
    assert not erase.run(rig.store, ["leaves"])["left"]
    assert gzip.decompress(path.read_bytes()).split() == line(2, "stays").split()


def test_a_draft_that_is_renamed_after_the_listing_is_searched_under_its_new_name(rig, monkeypatch):
    (draft := in_logs(rig, ".draft")).write_bytes(line(1, "leaves") + line(2, "stays"))
    in_logs(rig, ".part-0.crc").write_bytes(b"crc\0\0\0")

    def renaming(files, scope, within=ErasableFiles.within):
        listed = within(files, scope)
        if draft.exists():
            draft.rename(in_logs(rig, "shipped"))
        return listed

    monkeypatch.setattr(ErasableFiles, "within", renaming)
    assert not erase.run(rig.store, ["leaves"])["left"]
    assert in_logs(rig, "shipped").read_bytes().split() == line(2, "stays").split()


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("packed", [False, True])
def test_only_their_rows_leave_a_table_whatever_its_quotes(rig, separator, packed):
    notes = ['5" nail', '"two\nlines"', '"say ""hi""\r\n\r\nand go"', "plain", f'"a{separator}b"', 'x"y"z"']
    draws = random.Random(3)
    rows = [(n, draws.choice(["leaves", "stays"]), draws.choice(notes)) for n in range(60)]
    rows[:2] = [(0, "leaves", notes[0]), (1, "leaves", notes[2])]
    header = separator.join(["event_id", "timestamp", "action", "action_prob", "unit_id", "note"])

    def sheet(rows):
        body = (separator.join(map(str, [n, STAMP, "a", 0.5, unit, note])) for n, unit, note in rows)
        return "\r\n".join(['\ufeffThe 3" report', header, *body])

    def records(text):
        return [row for row in csv.reader(io.StringIO(text), delimiter=separator) if "".join(row).strip()]

    path, content = in_logs(rig, "t.csv.gz" if packed else "t.csv"), sheet(rows).encode()
    path.write_bytes(gzip.compress(content) if packed else content)
    assert not erase.run(rig.store, ["leaves"])["left"]
    after = gzip.decompress(path.read_bytes()) if packed else path.read_bytes()
    remaining = [row for row in rows if row[1] == "stays"]
    assert records(after.decode()) == records(sheet(remaining))
    assert rig.rows(rig.join()).keys() == {str(row[0]) for row in remaining}


def test_lines_of_others_stay_though_they_share_a_value_with_the_unit(rig):
    rig.log("decisions", [decision("41", unit_id="7"), decision("41", 9000), decision("42", unit_id="8")])
    sheet = (
        f"unit_id,event_id,timestamp,reward,items\n8,42,{STAMP},n/a?,7\n8,41,{STAMP},3,1\n7,42,{STAMP},2,1\n"
    )
    (orders := rig.store.root / "rewards/orders.csv").replace(sheet.encode())
    rewards = rig.log("rewards", [reward("42", 7)])
    before = rewards.read()
    assert erase.run(rig.store, ["7"])["decisions"] == 1
    assert orders.read().decode().split() == sheet.split()[:3] and rewards.read() == before
    assert sum(file.read().count(b'"41"') for file in (rig.store.root / "decisions").files()) == 1


def test_a_parquet_log_keeps_its_columns_and_codec(rig):
    columns = {
        "event_id": ["1", "2"],
        "timestamp": [STAMP] * 2,
        "action": ["a"] * 2,
        "action_prob": [0.5] * 2,
    }
    table = pa.table(columns | {"unit_id": pa.array(["leaves", "stays"]).dictionary_encode()})
    pq.write_table(table, path := in_logs(rig, "t.parquet"), compression="none")
    erase.run(rig.store, ["leaves"])
    assert b"leaves" not in path.read_bytes() and b"stays" in path.read_bytes()
    assert pq.read_schema(path) == table.schema and pq.read_table(path).to_pylist() == table.to_pylist()[1:]


def test_every_file_keeps_its_mode_and_owner(rig):
    in_logs(rig, "packed.gz").write_bytes(gzip.compress(line(1, "leaves") + line(2, "stays")))
    for name in ("plain", "read-only"):
        in_logs(rig, name).write_bytes(line(name, "leaves") + line(f"{name}-2", "stays"))
    rig.join()
    files = [path for kind in ("decisions", "joins") for path in (rig.folder / "store" / kind).rglob("*")]
    for path in (files := list(filter(Path.is_file, files))):
        path.chmod(0o440 if path.name == "read-only" else 0o640)
        if not os.geteuid():
            os.chown(path, 1234, 4321)

    def rights():
        return [(stat.st_mode, stat.st_uid, stat.st_gid) for stat in map(Path.stat, files)]

    before = rights()
    assert erase.run(rig.store, ["leaves"])["files"] == 4 and rights() == before


def test_two_erasures_that_rewrite_one_file_at_once_both_hold(rig, monkeypatch):
    path = in_logs(rig, "all.gz")
    path.write_bytes(gzip.compress(line(1, "first") + line(2, "second") + line(3, "stays")))
    others = [["second"]]

    def interleaved(sweep, files, changes=FileEraser.changes):
        for change in changes(sweep, files):
            if others:
                erase.run(rig.store, others.pop())
            yield change

    monkeypatch.setattr(FileEraser, "changes", interleaved)
    assert not erase.run(rig.store, ["first"])["left"]
    assert gzip.decompress(path.read_bytes()).split() == line(3, "stays").split()
    assert [erasure.done for erasure in rig.state.erasures.values()] == [True, True]
