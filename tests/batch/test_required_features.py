"""A batch that lacks a feature on which a served model depends is refused."""

import json
import shutil

import pytest

from banditflow.errors import DataError
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from tests.rig import DATA, Rig, banditflow
from tests.serving.servers import logged
from tests.serving.test_batch import decide
from tests.serving.test_limited_batch import put_live


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("trained"))
    rig.serve(0, sent=lambda seen: {"user": {"mood": "up" if seen[0] > 0 else "down"}, "noise": seen[1]})
    rig.join()
    return rig.folder / "store", train.run(rig.store, TrainOptions()).id


@pytest.fixture
def model(rig, trained):
    shutil.copytree(trained[0], rig.folder / "store", ignore=shutil.ignore_patterns("decisions", "rewards"))
    return trained[1]


def decide_on(rig, *observations):
    (rig.folder / "c.jsonl").write_text(
        "".join(json.dumps({"observation": row}) + "\n" for row in observations)
    )
    return decide(rig, contexts="c.jsonl")


@pytest.mark.parametrize("is_canary", [False, True])
@pytest.mark.parametrize("observation", [{"noise": 1}, {"mood": "up"}, {"user": {"age": 3}}, ["up", 1], {}])
def test_without_it_nothing_is_decided(rig, model, observation, is_canary):
    put_live(rig, *((None, model) if is_canary else (model,)))
    with pytest.raises(DataError, match=r"lack user\.mood"):
        decide_on(rig, observation)
    assert not logged(rig, "decisions") and not (rig.folder / "out.jsonl").exists()


@pytest.mark.parametrize("header", ["user.mood", "User.MOOD"])
def test_a_flat_column_in_any_letter_case_will_do_and_noise_is_not_needed(rig, model, header):
    put_live(rig, model)
    (rig.folder / "contexts.csv").write_text(f"unit_id,{header}\nann,up\nbob,down\n")
    decide(rig)
    for line, best in zip(logged(rig, "decisions"), (0, 1), strict=True):
        assert line["action_probs"][best] > 0.9


@pytest.mark.parametrize("last", [{"user": {"mood": "up"}}, {"user": {"mood": None}}, {"user": None}])
def test_one_row_that_has_it_or_says_that_it_is_unknown_will_do(rig, model, monkeypatch, last):
    monkeypatch.setattr("banditflow.batch.rows.PARTITION_ROWS", 2)
    put_live(rig, model)
    assert decide_on(rig, {"noise": 1}, {"noise": 2}, last)["rows"] == 3


def test_a_feature_that_the_file_now_drops_is_not_asked_for(rig, model):
    put_live(rig.configure(features={"drop": ["user"]}), model)
    assert decide_on(rig, {"noise": 1})["rows"] == 1


def test_a_stored_batch_is_repeated_whatever_the_model_of_today_needs(rig, model):
    decide_on(rig, {"noise": 1})
    put_live(rig, model)
    assert decide_on(rig, {"noise": 1})["repeated"]


def test_a_released_model_that_goes_by_letter_case_refuses_another(tmp_path):
    shutil.copytree(DATA / "stores/bf302b8-campaign", tmp_path, dirs_exist_ok=True)
    [config] = tmp_path.glob("*.yaml")
    (tmp_path / "in.csv").write_text("unit_id,Spend\n" + "".join(f"u{row},{8 * row}\n" for row in range(12)))
    refused = banditflow("decide", config, tmp_path / "in.csv", tmp_path / "out.csv", check=False)
    assert refused.returncode and "spend in another letter case" in refused.stderr
