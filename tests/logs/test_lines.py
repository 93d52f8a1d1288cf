"""Files of any size as one table of lines."""

import random

from banditflow.config.logs import LogFormat
from banditflow.logs import lines
from banditflow.storage.duckdb_engine import database
from banditflow.storage.location import Location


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
