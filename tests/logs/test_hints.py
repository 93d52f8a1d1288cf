import json
from pathlib import Path

import pytest

from banditflow.logs.locations import named_range
from banditflow.serving import spool as spooling
from banditflow.serving.spool import Spool
from tests.rig import START, decision, reward

ZERO = int(START.timestamp())


def shipped(rig, role):
    files = sorted((rig.folder / "store" / role).rglob("*.jsonl"))
    return [named_range(str(file), file.stat().st_size) for file in files]


def test_a_shipped_file_names_the_times_of_all_its_lines(rig):
    spool = Spool(rig.store)
    spool.write("decisions", [decision(1, 7.9), decision(2, 20.001, observation={"timestamp": 5})])
    spool.write("decisions", [decision(3, 9)])
    spool.write("rewards", [reward(1, second=-3.5, received_at=ZERO + 99), reward(2, received_at=ZERO + 30)])
    spool.ship()
    assert shipped(rig, "decisions") == [(ZERO + 7, ZERO + 21)]
    assert shipped(rig, "rewards") == [(ZERO - 4, ZERO + 30)]


@pytest.mark.parametrize("time", [None, "2025-03-01T00:00:00Z", float("nan"), -1, 5, 1e15])
def test_one_line_of_unsure_time_leaves_the_file_without_a_range(rig, time):
    spool = Spool(rig.store)
    spool.write("rewards", [reward(1, second=1), reward(2, timestamp=time), reward(3, second=2)])
    spool.ship()
    assert shipped(rig, "rewards") == [None]


def test_a_range_holds_only_for_the_size_that_it_names():
    name = "2025/03/01/00/2025-03-01-00-17-1d4f0e54.decisions.10-20-300.jsonl"
    assert named_range(name, 300) == (10, 20)
    assert named_range(name, 299) is named_range(f"{name}.gz", 300) is None
    assert named_range("export.2025-03-300.jsonl", 300) is None


def test_a_file_shipped_again_lands_on_itself(rig, monkeypatch):
    monkeypatch.setattr(spooling, "FILE_BYTES", 1)
    spool = Spool(rig.store)
    spool.write("decisions", [decision(1, 1)])
    [waiting] = spool.folder.glob("*.jsonl")
    content = waiting.read_bytes()
    spool.ship()
    waiting.write_bytes(content)  # as if the process had died before deleting it
    Spool(rig.store).ship()
    assert shipped(rig, "decisions") == [(ZERO + 1, ZERO + 1)]


@pytest.mark.parametrize("before", ["FileIO", "_lock_file"])
def test_a_file_that_closes_under_another_shipper_is_sent_once(rig, monkeypatch, before):
    writer, other, real = Spool(rig.store), Spool(rig.store), getattr(spooling, before)
    writer.write("decisions", [decision(1, 1)])

    def closing_first(subject, *mode, **options):
        if not mode and writer._open:
            writer._close("decisions")
        return real(subject, *mode, **options)

    monkeypatch.setattr(spooling, before, closing_first)
    other.ship()
    other.ship()
    [file] = Path(rig.folder, "store/decisions").rglob("*.jsonl")
    assert json.loads(file.read_text()) == decision(1, 1)
    assert shipped(rig, "decisions") == [(ZERO + 1, ZERO + 1)]
