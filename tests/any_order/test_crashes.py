import shutil
from pathlib import Path

import pytest

from tests.any_order.mishaps import dying_at, remember_sql
from tests.rig import Rig, hours, learn


def outcome(rig):
    state = Rig(rig.folder).state
    return (
        [segment.join.model_dump(exclude={"as_of"}) for segment in state.timeline],
        sorted(state.models),
        state.serving,
    )


@pytest.mark.slow
def test_a_crash_at_any_write_and_a_retry_end_as_an_undisturbed_run(tmp_path, monkeypatch):
    remember_sql(monkeypatch, tmp_path / "joins")
    before = Rig(tmp_path / "before", gate=False, learner="vw")
    before.cycle(0, events=40), before.serve(1, events=40)

    def copy(name):
        return Rig(Path(shutil.copytree(before.folder, tmp_path / str(name))), gate=False, learner="vw")

    with dying_at(None) as writes:
        learn((calm := copy("calm")).store, hours(1))
    assert len(writes) > 15
    for write in range(len(writes)):
        rig = copy(write)
        with dying_at(write):
            learn(rig.store, hours(1))
        learn(rig.configure().store, hours(1))
        assert outcome(rig) == outcome(calm), f"after a crash before {writes[write]}"
        assert "running" not in {job.outcome for job in rig.state.jobs.values()}
