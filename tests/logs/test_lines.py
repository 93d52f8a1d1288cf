"""Files of any size as one table of lines."""

import json
import random

from banditflow.config.logs import LogFormat
from banditflow.jobs.join.parsing import LineParser
from banditflow.logs import lines
from banditflow.logs.time_scan import NewFile, scan
from banditflow.schema import MAX_LINE_BYTES
from banditflow.storage.duckdb_engine import database
from banditflow.storage.location import Location
from banditflow.times import ALL_TIME
from tests.rig import decision, reward


def test_small_files_share_batches_and_each_line_keeps_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 20_000)
    draw, sources, written = random.Random(0), {}, []
    for number in range(200):
        texts = [f"{number} {line}".encode() for line in range(draw.choice([1, 2, 3] * 10 + [5000]))]
        size = (path := tmp_path / f"{number}.jsonl").write_bytes(b"\n".join(texts))
        sources[number] = lines.LogSource(Location.of(str(path)), size, "decisions", True)
        written += [(number, place, line) for place, line in enumerate(texts, 1)]
    sizes, merge = [], lines._merged
    monkeypatch.setattr(lines, "_merged", lambda batches: (sizes.append(len(b)) or b for b in merge(batches)))
    with database() as connection, lines.log_lines(connection, sources, LogFormat()):
        assert connection.sql("SELECT file, line, raw FROM log_lines ORDER BY ALL").fetchall() == written
    assert len(sizes) < len(sources) / 4


def test_the_scan_and_the_join_find_the_same_times_in_a_file(tmp_path):
    events = [
        decision("p"),
        decision("p", timestamp="soon"),
        decision("p", observation=["x" * MAX_LINE_BYTES]),
        reward("p"),
        reward("p", second=5),
        reward("p", timestamp="2025-03-01"),
        reward("p", received_at=1.7e9),
        reward("p", banditflow_fault="a cell cannot be read"),
        {"event_id": "p", "shown": False},
        {"event_id": "p", "shown": "maybe"},
    ]
    files = []
    for number, text in enumerate([*(json.dumps(event).encode() for event in events), b"\xff", b"[", b" "]):
        size = (path := tmp_path / f"{number}.jsonl").write_bytes(text)
        for role in ("decisions", "rewards"):
            source = lines.LogSource(Location.of(str(path)), size, role, True)
            files.append(NewFile(f"{role}/{number}", source, "1", None))
    assert scan(files, LogFormat()) == LineParser(None).scan(ALL_TIME, files, LogFormat())
