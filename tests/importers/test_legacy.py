"""The SageMaker RL orchestrator's models and joined data."""

import io
import json
import tarfile
from datetime import UTC, datetime

import numpy as np
import pytest

from banditflow.errors import ConfigError, DataError
from banditflow.importers.sagemaker import manifests
from banditflow.importers.sagemaker.models import adopt
from banditflow.learners.base import Contexts
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.options import TrainOptions
from banditflow.store.models import load_model
from tests.importers.bring import LEGACY, bring, rows_of
from tests.rig import START, banditflow

EXPECTED = json.loads((LEGACY / "models/expected_predictions.json").read_text())
OLD = LEGACY / "s3/demo-bandit"
LOCAL, ATHENA = sorted((OLD / "joined_data").iterdir())
LEARNERS = {
    "egreedy": {"epsilon": 0.1},
    "bag": {"exploration": "bag"},
    "cover": {"exploration": "cover"},
    "untrained": {"epsilon": 0.1},
}


@pytest.fixture
def rig(rig):
    return rig.configure(actions=7)


def adopted(rig, path):
    return adopt(rig.store, rig.store.locate(str(path)), START)


def chances(rig, model_id, observations):
    contexts = Contexts(observations, [tuple("1234567")] * len(observations), [None] * len(observations))
    return load_model(rig.store.outputs, model_id).probabilities(contexts)


@pytest.mark.parametrize("kind", LEARNERS)
def test_an_old_model_gives_its_old_probabilities_before_the_floor(rig, kind):
    model = adopted(rig, LEGACY / f"models/{kind}/model.tar.gz")
    served = chances(rig, model.id, EXPECTED["contexts"])
    assert np.abs((served - 0.01 / 7) / 0.99 - EXPECTED["models"][kind]["probabilities"]).max() < 1e-5
    odd = [[*map(str, seen), "a|b c:1", None] for seen in EXPECTED["contexts"]]
    assert np.array_equal(chances(rig, model.id, odd[::-1])[::-1], served)


@pytest.mark.parametrize("kind", LEARNERS)
def test_an_old_model_is_served_trained_further_and_judged(rig, kind):
    rig.configure(learner={"type": "legacy", "floor": 0.3} | LEARNERS[kind])
    old = adopted(rig, LEGACY / f"models/{kind}/model.tar.gz")
    deploy.force(rig.store, old.id, "", "me")
    bring(rig, next((ATHENA / "train").glob("*.csv")))  # it may have learned these, so they count for nothing
    lines = rig.serve(0, events=1000, pay=lambda _, action: int(action == 4))
    rig.join()
    model = train.run(rig.store, TrainOptions())
    assert {line["model_id"] for line in lines} == {old.id}
    assert (model.parent, model.rows) == (old.id, sum(line["sample_prob"] <= 0.8 for line in lines))
    seen = [line["observation"] for line in lines]
    assert chances(rig, model.id, seen)[:, 3].mean() > chances(rig, old.id, seen)[:, 3].mean() + 0.1
    judged = rig.store.outputs.get(evaluate.run(rig.store).id).result["candidate"]
    assert (judged["rival"], judged["comparison"]["rows"]) == (old.id, 1000 - model.rows)


def repacked(rig, change):
    """The epsilon-greedy archive, with other members: a name and its content, or a link's target."""
    with tarfile.open(LEGACY / "models/egreedy/model.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    with tarfile.open(path := rig.folder / "model.tar.gz", "w:gz") as archive:
        for name, content in change(files).items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_paths_in_an_archive_are_not_followed(rig):
    outside = rig.folder / "outside"
    path = repacked(rig, lambda files: {f"../../..{outside}/{name}": data for name, data in files.items()})
    assert adopted(rig, path).id == adopted(rig, LEGACY / "models/egreedy/model.tar.gz").id
    assert not outside.exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"vw.model": "vw.metadata"}, "holds no file vw.model"),
        ({"vw.model": b"not a model at all"}, "cannot read its vw.model"),
        ({"deep/vw.model": b"x"}, "twice"),
        ({"vw.metadata": b"--cb_explore 7 --epsilon 0.1 -f elsewhere"}, "not --cb_explore K"),
        ({"vw.metadata": b'{"cli_args": "--cb_explore_adf"}'}, "MovieLens"),
        ({str(number): b"" for number in range(1000)}, "1000 files"),
    ],
)
def test_an_unusable_archive_is_refused(rig, members, message):
    with pytest.raises(DataError, match=message):
        adopted(rig, repacked(rig, lambda files: files | members))
    assert not rig.state.models


@pytest.mark.parametrize("action", ["0", "8"])
def test_an_old_model_refuses_to_learn_an_action_that_it_does_not_have(rig, action):
    rig.configure(learner={"type": "legacy"} | LEARNERS["bag"])
    old = adopted(rig, LEGACY / "models/bag/model.tar.gz")
    rig.configure(actions=[action, "1"]).serve(0)
    rig.join()
    with pytest.raises(ConfigError, match=f"actions 1 to 7, but the data has '{action}'"):
        train.run(rig.store, TrainOptions(parent=old.id))


def test_a_model_must_fit_the_actions(rig):
    with pytest.raises(ConfigError, match="actions: 7"):
        adopted(rig.configure(actions=5), LEGACY / "models/bag/model.tar.gz")


@pytest.mark.parametrize(
    ("place", "rows", "reward_sum"),
    [
        (LOCAL / "train", 170, 28),
        (LOCAL / "eval", 30, 2),
        (ATHENA / "train", 197, 70),
        (ATHENA / "eval", 48, 13),
        (LEGACY / "variants/athena-eval-bare-numbers.csv", 48, 13),
        (OLD / "manifest_files/manifest-1583146800", 367, 98),
    ],
)
def test_joined_data_imports_to_its_documented_counts(rig, place, rows, reward_sum):
    tables = manifests.tables_of(rig.store.locate(str(place)), rig.store.locate)
    reports = [bring(rig, type(place)(part.location.path))[0] for table in tables for part in table.files]
    assert (sum(report.rows for report in reports), sum(report.reward_sum for report in reports)) == (
        rows,
        reward_sum,
    )
    assert {type(value) for row in rows_of(rig, reports[-1]) for value in json.loads(row["observation"])} == {
        float
    }
    assert train.run(rig.store, TrainOptions(split=1)).rows == rows


def test_the_command_takes_folders_and_archives_and_keeps_the_old_split(rig):
    archive = OLD / "training_jobs/demo-bandit-model-id-1583143920/output/model.tar.gz"
    answer = banditflow("import", rig.config, OLD / "joined_data", archive)
    assert (answer["rows"], answer["reward_sum"]) == (445, 113)
    assert rig.state.models[answer["model_ids"][0]].learned_until == datetime(2020, 3, 2, 10, 12, tzinfo=UTC)
    assert train.run(rig.store, TrainOptions()).rows == 367
