"""The gate, for models that differ only in what they shortlist."""

import zlib

import numpy as np
import pytest

from banditflow import Learner
from banditflow.steps import deploy
from benchmarks import shortlists
from tests.rig import hours, learn
from tests.serving.shop import shop
from tests.serving.test_whole_catalogue import put, suits, table

pytestmark = pytest.mark.slow
EVENTS = 400


class Retriever(Learner):
    """Chooses evenly from any menu. It shortlists by colour until it has learned `knows_until` rows."""

    def learn(self, examples):
        self.knows = len(examples) < self.options["knows_until"]

    def probabilities(self, contexts):
        return contexts.eligible.astype(float)

    def score_catalogue(self, observation, items):
        numbers = np.array([int(name[1:]) for name in items.ids])
        seed = zlib.crc32(repr((observation, self.options, self.knows)).encode())
        noise = np.random.default_rng(seed).random(10_000)[numbers]
        liked = ["red", "blue", "green", None].index(observation.get("likes"))
        return noise + self.knows * (numbers % 3 == liked), np.ones(len(items))

    def save(self, folder):
        (folder / "knows").write_text("1" * self.knows)

    def load(self, folder):
        self.knows = bool((folder / "knows").read_text())


def retriever(knows_until, **options):
    return {"type": f"{__name__}:Retriever", "options": {"knows_until": knows_until, **options}}


def serve(rig, hour):
    shop(rig, hour, EVENTS, suits)
    return learn(rig.store, hours(hour))


@pytest.mark.parametrize(("live_knows", "candidate_knows"), [(0, 1), (1, 1), (1, 0)])
def test_a_canary_proves_a_better_shortlist_and_no_other(rig, live_knows, candidate_knows):
    serve(put(rig, table(1200), learner=retriever(live_knows * 10**6)), 0)
    first = rig.state.serving.live
    serve(rig.configure(learner=retriever(candidate_knows * 10**6, other=True)), 1)
    assert rig.state.serving.live == first and rig.state.serving.canary
    serve(rig, 2), serve(rig, 3)
    assert (rig.state.serving.live != first) == (candidate_knows > live_knows)


def test_a_window_that_explores_uses_up_no_stage_of_a_canary(rig):
    """Both models then choose at random nine times in ten, which would hide how each ranks its shortlist."""
    serve(put(rig, table(1200), learner=retriever(10**6), monitor={"recover": False}), 0)
    serve(rig.configure(learner=retriever(10**6, other=True)), 1)
    canary = rig.state.serving.canary
    deploy.set_exploration(rig.store, 0.9, rig.state.serving.live, "monitor")
    serve(rig, 2)
    assert canary and rig.state.serving.canary == canary


@pytest.mark.parametrize("stays_good", [True, False])
def test_a_refit_that_would_shortlist_otherwise_needs_proof(rig, stays_good):
    serve(put(rig, table(1200), learner=retriever(10**6 if stays_good else EVENTS + 1)), 0)
    first = rig.state.serving.live
    serve(rig, 1), serve(rig, 2)
    assert (rig.state.serving.live != first) == stays_good


def test_most_slots_suit_in_a_whole_catalogue_and_a_refit_does_not_forget_why(monkeypatch):
    monkeypatch.setattr(shortlists, "WINDOWS", 3)
    first, second, third = windows = list(shortlists.play("default", 0.3, 0.03, seed=2))
    assert first.suiting < 0.1 and second.suiting > 0.8
    assert third.suiting > 0.8  # though in the second window nearly all items suited, which shows no contrast
    assert not any(window.broken for window in windows)
