"""A model's id covers the code of a user's learner."""

import importlib
import sys

import pytest

from banditflow.backends import transfer
from banditflow.errors import ConfigError
from banditflow.jobs.spec import save_spec
from banditflow.learners.source import source_digests
from banditflow.steps import deploy, evaluate, train_plan
from banditflow.steps.eligibility import why_barred
from banditflow.steps.options import TrainOptions
from tests.histories import fit, history, judged, logged

FILES = {
    "shop_models/__init__.py": "",
    "shop_models/counting.py": """
from shop_base import Base

class Counting(Base):
    continues = True

    def learn(self, examples):
        from .parts.weights import STEP
        self.rows += STEP * len(examples)
""",
    "shop_models/parts/weights.py": "import shop_constants\nSTEP = shop_constants.ONE",
    "shop_models/unused.py": "",
    "shop_constants.py": "ONE = 1",
    "shop_base.py": """
import json
import numpy as np
from banditflow import Learner

class Base(Learner):
    rows = 0

    def probabilities(self, contexts):
        return np.ones(contexts.eligible.shape)

    def save(self, folder):
        (folder / "rows").write_text(json.dumps(self.rows))

    def load(self, folder):
        self.rows = json.loads((folder / "rows").read_text())
""",
}


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("shop_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def edit(rig, tmp_path, monkeypatch):
    """Gives a function that adds text to one of the learner's files, as a new process would then find it."""

    def write(name, more=""):
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(FILES[name] + more)
        forget_modules()

    for name in FILES:
        write(name)
    monkeypatch.syspath_prepend(tmp_path / "code")
    rig.configure(learner="shop_models.counting:Counting")
    yield write
    forget_modules()


def test_it_covers_bases_and_imported_siblings_but_no_library(rig, edit):
    assert set(source_digests(rig.store.experiment.learner)) == {
        *("shop_models", "shop_models.counting", "shop_models.parts.weights", "shop_base", "shop_constants")
    }


@pytest.mark.parametrize("file", ["shop_models/counting.py", "shop_base.py", "shop_constants.py"])
def test_changed_code_starts_afresh_and_is_then_continued(rig, edit, file):
    logged(rig, 0, history(0, 50))
    old = fit(rig)
    edit("shop_models/unused.py", "\nMENDED = True")
    assert fit(rig) == old
    edit(file, "\nMENDED = True")
    new = fit(rig)
    assert (new.id != old.id, new.parent, new.rows) == (True, None, old.rows)
    logged(rig, 1, history(1, 50))
    assert fit(rig).parent == new.id
    assert fit(rig, parent=old.id).parent == old.id


def test_a_model_of_other_code_is_served_and_judged_but_is_no_default(rig, edit):
    logged(rig, 0, history(0, 50))
    old = fit(rig)
    edit("shop_base.py", "\nMENDED = True")
    with pytest.raises(ConfigError, match=old.id):
        evaluate.run(rig.store)
    deploy.force(rig.store, old.id, "", "test")
    assert rig.serve(1, 1)[0]["model_id"] == old.id
    new = fit(rig)
    assert [judged(rig)[1][role] for role in ("model_id", "rival")] == [new.id, old.id]
    deploy.rollback(rig.store, "uniform", "a bug", "test")
    assert why_barred(rig.state, new) is None


def test_a_model_whose_code_is_not_on_record_is_deployed_but_not_continued(rig, edit):
    logged(rig, 0, history(0, 50))
    rig.store.ledger.add(old := fit(rig).model_copy(update={"code_digest": None}))
    assert judged(rig)[0].proposal.live == old.id
    logged(rig, 1, history(1, 50))
    assert fit(rig).parent is None


def test_a_remote_job_with_other_code_makes_no_model(rig, edit, tmp_path):
    logged(rig, 0, history(0, 50))
    spec = train_plan.plan(rig.store, TrainOptions())
    edit("shop_constants.py", "0")
    with pytest.raises(ConfigError, match="shop_constants"):
        transfer.run(rig.store, save_spec(rig.store, spec), spec.id, tmp_path / "job")
    edit("shop_constants.py")
    transfer.run(rig.store, save_spec(rig.store, spec), spec.id, tmp_path / "job")
    assert (tmp_path / "job/files/rows").read_text() == "40"
