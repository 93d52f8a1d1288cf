import json
import multiprocessing
import shutil

import pytest

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, DataError
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger import state
from banditflow.store.ledger.journal import FileJournal
from banditflow.store.ledger.records import Deployment, Exclusion, Serving
from banditflow.store.store import Store
from tests.rig import START, Rig, hours


def _race(config, writer, barrier):
    """Each entry takes the next revision, so a lost or doubled write shows."""
    book = Store(Experiment.load(config)).ledger
    barrier.wait()
    for turn in range(25):
        book.commit(
            lambda now, turn=turn: Deployment(
                serving=Serving(revision=now.serving.revision + 1),
                cause="force",
                reason="",
                owner=f"{writer}/{turn}",
                at=START,
            )
        )


@pytest.mark.slow
def test_eight_processes_racing_for_200_entries_lose_none_and_never_both_win(rig):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.rig"])
    barrier = context.Barrier(8)
    writers = [context.Process(target=_race, args=(rig.config, writer, barrier)) for writer in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(300)
    entries = [entry.event for entry in rig.store.ledger.history()]
    assert [entry.serving.revision for entry in entries] == list(range(1, 201))
    assert {entry.owner for entry in entries} == {
        f"{writer}/{turn}" for writer in range(8) for turn in range(25)
    }


def note(hour):
    return Exclusion(start=hours(hour).start, end=hours(hour).end, reason="")


def test_a_read_starts_from_the_snapshot_and_the_cache_can_be_deleted(rig, monkeypatch):
    for hour in range(230):
        rig.store.ledger.add(note(hour % 7))
    applied, apply = [], state.State.apply
    monkeypatch.setattr(state.State, "apply", lambda self, event: (applied.append(event), apply(self, event)))
    cached = Rig(rig.folder).state
    assert len(applied) == 30
    assert Rig(rig.folder).store.ledger.whole_state() == cached
    for file in rig.folder.glob("store/cache/**/*.gz"):
        file.write_bytes(file.read_bytes()[:-20])
    assert Rig(rig.folder).state == Rig(rig.folder).store.ledger.whole_state() == cached
    shutil.rmtree(rig.folder / "store" / "cache")
    assert Rig(rig.folder).state == cached


def test_a_write_that_was_retried_underneath_is_not_doubled(rig, monkeypatch):
    write = FileJournal.write
    monkeypatch.setattr(FileJournal, "write", lambda *arguments: write(*arguments) and write(*arguments))
    rig.store.ledger.add(note(0))
    assert rig.state.length == 1


@pytest.mark.slow
def test_history_beyond_the_kept_state_is_still_learned_and_rejoined(rig, monkeypatch):
    monkeypatch.setattr(state, "KEPT_WINDOWS", 2)
    rig.configure(learner="vw", train={"max_windows": 2})
    for hour in range(5):
        rig.serve(hour, events=30), rig.join(hours(hour))
        newest = train.run(rig.store, TrainOptions())
    assert len(rig.state.timeline) == 2
    assert newest.learned[0].span == hours(0, 5)
    assert train.run(rig.store, TrainOptions(span=hours(0, 2))).learned[0].span == hours(0, 2)
    rig.log("rewards", [{"event_id": "0-1", "reward": -7}])
    rig.join(hours(0))
    assert train.run(rig.store, TrainOptions()).learned[0].span == hours(3, 5)


def test_two_experiments_cannot_share_a_store(rig):
    rig.store.ledger.add(note(0))
    with pytest.raises(ConfigError, match="belongs to the experiment 'test'"):
        _ = rig.configure(name="other").state


@pytest.mark.parametrize(("content", "message"), [(json.dumps({"format": 99}), "Upgrade"), ("{", "damaged")])
def test_an_entry_that_cannot_be_read_stops_everything(rig, content, message):
    (rig.store.root / "ledger/0000000001.json").create(content.encode())
    with pytest.raises(DataError, match=message):
        _ = rig.state
