"""A stored model holds nobody's observation, and is checked all the same."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from banditflow import Contexts, Examples, Experiment, Learner
from banditflow.errors import DataError
from banditflow.learners.default.dense.model import DenseModel
from banditflow.learners.policy import ModelPolicy
from tests.promises.test_stored_models import LEARNERS, MODELS, require_old_answers

MENU = ("1", "2")
TIERS = {"gold": 0, "silver": 1}


def customers(rows=120, as_array=False):
    """Six of them, who come back."""
    random = np.random.default_rng(0)
    who, chosen = random.integers(6, size=rows), random.integers(2, size=rows)
    observations = [
        [7654321 + n, str(7654321 * n), f"c{n}@example.com"]
        if as_array
        else {
            "email": f"c{n}@example.com",
            "friends": [{f"f{n}@example.com": 1}],
            "_text": f"from t{n}@example.com",
            "salary": 7654321 + n + row % 7,
            "tier": list(TIERS)[n % 2],
        }
        for row, n in enumerate(who.tolist())
    ]
    described = [[{"seller": f"s{n}@example.com"}] * 2 for n in who]
    contexts = Contexts(observations, [MENU] * rows, described)
    return Examples(contexts, chosen, np.full(rows, 0.5), 1.0 * (chosen == who % 2))


def stored(learner, examples, folder):
    policy = ModelPolicy(Experiment(name="x", store=".", learner=learner).learner, seed=0)
    policy.learn(examples)
    policy.save(folder)
    return policy


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("learner", [*LEARNERS.values(), "legacy"])
def test_no_text_or_number_of_a_returning_customer_is_stored(learner, tmp_path):
    examples = customers(as_array=learner == "legacy")
    policy = stored(learner, examples, tmp_path)
    assert b"example" not in contents(tmp_path)
    assert "765432" not in (tmp_path / "policy.json").read_text()
    np.testing.assert_allclose(
        ModelPolicy.load(tmp_path).probabilities(examples.contexts),
        policy.probabilities(examples.contexts),
        atol=1e-6,
    )


@pytest.mark.parametrize("learner", [*LEARNERS.values(), "legacy"])
def test_the_probes_notice_a_model_that_answers_the_other_way_round(learner, tmp_path):
    examples = customers(rows=600)
    tiers = [TIERS[observation["tier"]] for observation in examples.contexts.observations]
    observed = [[str(2 * n - 1)] if learner == "legacy" else {"tier": f"t{n}"} for n in tiers]
    examples = replace(examples, contexts=Contexts(observed, [MENU] * len(observed), [None] * len(observed)))
    (other := tmp_path / "other").mkdir()
    stored(learner, examples, tmp_path)
    stored(learner, replace(examples, reward=1 - examples.reward), other)
    assert np.ptp(json.loads((tmp_path / "policy.json").read_text())["expected"], axis=0).max() > 0.5
    shutil.copy(tmp_path / "policy.json", other)
    with pytest.raises(DataError, match="does not reproduce"):
        ModelPolicy.load(other)


def test_no_landmark_is_a_row_and_trees_keep_no_extreme(tmp_path):
    random = np.random.default_rng(0)
    observed, chosen = random.normal(size=(1000, 3)), random.integers(2, size=1000)
    observed[0, 1] = 7654321
    contexts = Contexts(observed.tolist(), [MENU] * 1000, [None] * 1000)
    best = np.where(np.abs(observed[:, 2]) < 0.7, np.sin(9 * observed[:, 0]) > 0, 1)
    stored("default", Examples(contexts, chosen, np.full(1000, 0.5), 1.0 * (chosen == best)), tmp_path)
    model = DenseModel.load(tmp_path)
    rows = model.metadata.encoder.standardise(model.metadata.encoder.encode(contexts.observations))
    landmarks = model.kernel.landmarks @ np.linalg.pinv(model.kernel.metric)
    assert np.abs(landmarks[:, None] - rows).max(axis=2).min() > 1e-3
    assert model.trees
    assert b"7654321" not in contents(tmp_path)


class Particular(Learner):
    """It expects its usual keys and types; with the option `strict`, also its usual categories."""

    def learn(self, examples):
        self.best = {"gold": 0, "silver": 1}

    def probabilities(self, contexts):
        rows = []
        for observation in contexts.observations:
            tier = observation["tier"].lower()
            best = (
                self.best[tier]
                if self.options.get("strict")
                else self.best.get(tier, observation["salary"] & 1)
            )
            rows.append(np.eye(2)[best])
        return np.array(rows)

    def save(self, folder):
        (folder / "best.json").write_text(json.dumps(self.best))

    def load(self, folder):
        self.best = json.loads((folder / "best.json").read_text())
        if self.options.get("forgets"):
            self.best = dict.fromkeys(self.best, 0)


def particular(**options):
    return {"type": f"{__name__}:Particular", "options": options}


@pytest.mark.parametrize("strict", [False, True])
def test_a_learner_gets_its_usual_keys_and_types_and_is_told_if_that_is_not_enough(strict, tmp_path, caplog):
    stored(particular(strict=strict), customers(), tmp_path)
    ModelPolicy.load(tmp_path)
    assert b"example" not in contents(tmp_path)
    assert ("cannot answer made-up observations" in caplog.text) == strict


@pytest.mark.parametrize("strict", [False, True])
def test_a_learner_that_forgets_its_categories_is_refused(strict, tmp_path):
    stored(particular(strict=strict, forgets=True), customers(), tmp_path)
    with pytest.raises(DataError, match="must restore all"):
        ModelPolicy.load(tmp_path)


@pytest.mark.parametrize("name", LEARNERS)
def test_a_released_model_is_handed_on_without_its_rows(name, tmp_path):
    shutil.copytree(MODELS / "format-1" / name, tmp_path, dirs_exist_ok=True)
    assert b"example" in (tmp_path / "policy.json").read_bytes()
    ModelPolicy.withhold_rows(tmp_path)
    assert b"example" not in (tmp_path / "policy.json").read_bytes()
    assert name == "own" or b"example" not in contents(tmp_path)
    require_old_answers(ModelPolicy.load(tmp_path), name)
