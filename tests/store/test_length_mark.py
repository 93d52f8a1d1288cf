"""The file that notes the ledger's length, where a bucket limits how often one name is written."""

from types import SimpleNamespace

import pytest

from banditflow.errors import DataError
from banditflow.storage.location import Location
from banditflow.store.ledger import journal


@pytest.fixture
def google(rig, monkeypatch):
    """A reader whose mark lies in a bucket that, like Google's, refuses a second write within a second."""
    google = SimpleNamespace(now=100.0, writes=[], is_away=False)

    def pipe_file(path, content):
        assert not google.writes or google.now - google.writes[-1][0] >= 1
        if google.is_away:
            raise ConnectionError
        google.writes.append((google.now, content))

    def commit(number):
        google.entries.write(number, b"{}")
        google.reader.note_written(number, b"{}")

    fs = SimpleNamespace(protocol="gs", pipe_file=pipe_file, cat_file=lambda path: google.writes[-1][1])
    monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=lambda: google.now))
    google.entries, google.commit = journal.FileJournal(rig.store.root / "ledger"), commit
    google.reader = journal.JournalReader(
        google.entries, Location(fs, "bucket/length"), rig.store.root / "joins"
    )
    return google


def test_a_burst_is_noted_once_a_second_and_the_next_read_notes_its_end(google, rig):
    for number in range(1, 11):
        google.commit(number)
        google.now += 0.25
    google.now += 1
    google.reader.entries_after(10)
    assert [content for _, content in google.writes] == [b"1", b"5", b"9", b"10"]
    (rig.store.root / "ledger/0000000010.json").remove()
    with pytest.raises(DataError, match="entry 10 is missing"):
        google.reader.entries_after(0)


def test_an_entry_counts_although_its_length_cannot_be_noted(google):
    google.commit(1)
    google.now, google.is_away = google.now + 1, True
    google.commit(2)
    assert len(google.reader.entries_after(0)) == 2
