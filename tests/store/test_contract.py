"""One contract for every store and ledger, and what is particular to S3 and DynamoDB."""

import gzip
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, DataError
from banditflow.logs import lines
from banditflow.store.ledger import ledger
from banditflow.store.ledger.records import Deployment, Exclusion, Serving
from banditflow.store.store import Store
from tests.rig import START, by_sign, decision, hours

every_ledger = pytest.mark.parametrize("anywhere", ["folder", "s3", "dynamodb", "gs", "az"], indirect=True)


def reopened(rig):
    return Store(Experiment.load(rig.config)).ledger


def note(reason=""):
    return Exclusion(start=hours(0).start, end=hours(0).end, reason=reason)


@every_ledger
def test_an_entry_is_written_once_and_read_from_any_number(anywhere):
    journal = anywhere.store.ledger._journal
    assert list(journal.read(1)) == []
    entries = [f"é {number}".encode() for number in range(1, 13)]
    assert all(journal.write(number, entry) for number, entry in enumerate(entries, 1))
    assert not journal.write(3, b"another")
    assert (list(journal.read(1)), list(journal.read(10)), list(journal.read(13))) == (
        entries,
        entries[9:],
        [],
    )


@every_ledger
@pytest.mark.slow
def test_racing_writers_lose_nothing_and_never_both_win(anywhere):
    def write(writer):
        book = reopened(anywhere)
        for turn in range(4):
            book.commit(
                lambda now, turn=turn: Deployment(
                    serving=Serving(revision=now.serving.revision + 1),
                    cause="force",
                    reason="",
                    owner=f"{writer}/{turn}",
                    at=START,
                )
            )

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(write, range(5)))
    events = [entry.event for entry in anywhere.store.ledger.history()]
    assert [event.serving.revision for event in events] == list(range(1, 21))
    assert len({event.owner for event in events}) == 20


@every_ledger
def test_a_write_whose_answer_was_lost_is_not_doubled(anywhere, monkeypatch):
    journal = anywhere.store.ledger._journal
    write = journal.write
    monkeypatch.setattr(journal, "write", lambda *arguments: write(*arguments) and write(*arguments))
    anywhere.store.ledger.add(note())
    assert reopened(anywhere).state().length == 1


@every_ledger
def test_long_entries_come_back_whole_across_pages_and_snapshots(anywhere, monkeypatch):
    monkeypatch.setattr(ledger, "PAGE", 5)
    reasons = [uuid.uuid4().hex * repeats for repeats in (10_000, 10_000, 10_000, 10_000, 20_000, 1, 1)]
    for reason in reasons:
        anywhere.store.ledger.add(note(reason))
    assert [entry.event.reason for entry in reopened(anywhere).history()] == reasons
    assert reopened(anywhere).state() == anywhere.state


@every_ledger
def test_of_16_writers_who_race_for_one_entry_exactly_one_wins(anywhere):
    journal, together = anywhere.store.ledger._journal, threading.Barrier(16)

    def write(number, writer):
        together.wait()
        return journal.write(number, b"%d" % writer)

    with ThreadPoolExecutor(16) as pool:
        for number in range(1, 4):
            won = list(pool.map(write, [number] * 16, range(16)))
            assert (sum(won), next(journal.read(number))) == (1, b"%d" % won.index(True))


@pytest.mark.slow
def test_the_loop_learns(anywhere):
    anywhere.cycle(0)
    assert sum(by_sign(line["observation"], line["action"]) for line in anywhere.serve(1)) > 240


def test_a_simultaneous_create_is_asked_again(cloud, aws):
    aws.fail("PutObject", "ConditionalRequestConflict", times=2, status=409)
    assert (cloud.store.root / "file").create(b"first")
    assert not (cloud.store.root / "file").create(b"second")
    assert (cloud.store.root / "file").read() == b"first"


def test_a_new_file_is_seen_after_a_listing(cloud, aws):
    assert (cloud.store.root / "logs").entries() == []
    aws.write(f"{cloud.store.root}/logs/new", b"x")
    assert [entry.location.name for entry in (cloud.store.root / "logs").entries()] == ["new"]


def test_a_missing_bucket_or_table_is_not_an_empty_ledger(cloud):
    with pytest.raises(ConfigError, match=r"aws\.dynamodb\.table is 'absent'"):
        cloud.configure(aws={"dynamodb": {"table": "absent"}}).store.ledger.state()
    with pytest.raises(ConfigError, match=r"s3://absent/store.*no such bucket"):
        cloud.configure(aws={}, store="s3://absent/store").store.ledger.state()


def test_a_store_keeps_to_the_ledger_that_it_began_with(cloud):
    cloud.store.ledger.add(note())
    with pytest.raises(ConfigError, match=r"Remove aws\.dynamodb"):
        cloud.switch_on("dynamodb").store.ledger.state()
    cloud.configure(store=f"s3://{cloud.name}/second").store.ledger.add(note())
    with pytest.raises(ConfigError, match=f"in the DynamoDB table '{cloud.name}'"):
        cloud.configure(aws={}).store.ledger.state()


def test_two_stores_cannot_share_a_ledger_by_name(cloud):
    cloud.switch_on("dynamodb").store.ledger.add(note())
    with pytest.raises(ConfigError, match="another store"):
        cloud.configure(store=f"s3://{cloud.name}/staging").store.ledger.state()


def test_a_deleted_item_is_reported(cloud, aws):
    book = cloud.switch_on("dynamodb").store.ledger
    book.add(note()), book.add(note())
    aws.client("dynamodb").delete_item(
        TableName=cloud.name, Key={"experiment": {"S": cloud.name}, "number": {"N": "1"}}
    )
    with pytest.raises(DataError, match="entry 1 is missing"):
        reopened(cloud).state()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"athena": None}, "aws.athena.database is missing"),
        ({"training": None}, "aws.training needs aws.image"),
        ({"image": "x", "endpoint": {"name": "ok"}}, "aws.endpoint needs aws.role"),
        ({"role": "admin"}, "aws.role is 'admin': give the ARN"),
        ({"endpoint": {"name": "a_b"}}, "aws.endpoint.name is 'a_b'"),
        ({"athena": {"database": 'x"."y'}}, "aws.athena.database is"),
        ({"training": {"timeout": "29d"}}, "between 1s and 28d"),
        ({"tags": {"aws:own": "x"}}, "aws.tags"),
        ({"firehose": {"decision": "x"}}, "did you mean 'decisions'"),
        ({"athena": {"database": "x"}}, "out of reach for aws.athena"),
    ],
)
def test_a_bad_setting_is_named(rig, section, message):
    with pytest.raises(ConfigError, match=message):
        rig.configure(aws=section)


def test_a_gap_is_not_the_end_of_the_ledger(anywhere):
    for _ in range(3):
        anywhere.store.ledger.add(note())
    for name in ("ledger/0000000002.json", f"cache/ledger/{anywhere.store.experiment.name}/length"):
        (anywhere.store.root / name).remove()
    with pytest.raises(DataError, match="entry 2 is missing"):
        reopened(anywhere).state()


@pytest.mark.parametrize("anywhere", ["folder", "s3", "gs", "az"], indirect=True)
def test_a_log_too_large_to_fetch_at_once_is_read_in_blocks(anywhere, monkeypatch):
    monkeypatch.setattr(lines, "SMALL_BYTES", 10)
    monkeypatch.setattr(lines, "BLOCK_BYTES", 500)
    anywhere.log("decisions", map(decision, range(40)))
    packed = gzip.compress(b"".join(b'{"event_id": %d, "reward": 1}\n' % n for n in range(30)))
    (anywhere.store.root / "rewards/all.gz").replace(packed)
    join = anywhere.join().join
    assert (join.rows, join.matched) == (40, 30)
