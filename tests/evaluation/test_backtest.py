from functools import partial

import numpy as np
import pytest

from banditflow.evaluation.backtest import Backtest, Fall, Gain
from banditflow.evaluation.variance import Totals
from banditflow.jobs.evaluate.backtest import Backtester
from banditflow.learners.policy import UniformPolicy
from banditflow.store.models import load_model
from banditflow.store.reading import read_rows
from banditflow.store.sources import source_of
from tests.histories import fit
from tests.rig import hours
from tests.serving.shop import by_colour, shop, stock


def gain(value, error=0.01, moved=0.1, unsupported=0):
    return Gain(value=value, error=error, logged=0.5, moved=moved, unsupported=unsupported)


@pytest.mark.parametrize(
    ("windows", "failure"),
    [
        ([gain(-0.2), gain(0, 1e-6), gain(0.2, 0.5)], None),  # no loss in all
        ([gain(-0.2), gain(0, 1e-6), gain(0, 0.5)], "behind"),  # only the first window can tell
        ([gain(-0.01, 0.001)] * 4, None),  # it explores a little more
        ([gain(-0.2), gain(0.015)], None),  # the world has moved on
        ([gain(-0.2), gain(0.015, moved=0.9)], "behind"),
        ([gain(0, moved=0.9, unsupported=0.8)] * 2, "unsupported"),
    ],
)
def test_what_a_backtest_objects_to(windows, failure):
    assert Backtest(rows=1, windows=windows).failure == failure


def clicks(*counts):
    return [Totals(2000, count, count) for count in counts]


def test_a_fall_is_measured_from_the_windows_that_agree_with_the_last():
    assert not Fall.between(clicks(60), clicks(38)).is_clear
    assert Fall.between(clicks(25, 58, 62, 60), clicks(38, 38)).is_clear
    assert not Fall.between(clicks(120, 120, 40), clicks(38, 38)).is_clear  # it fell before the refit


def test_a_lower_base_rate_is_not_blamed_on_the_refit():
    fall = Fall(before=1, after=0.5, error=0.01)
    assert not fall.is_explained_by(gain(0.05, 0.3))
    assert not fall.is_explained_by(gain(0, moved=0.9))
    assert fall.is_explained_by(gain(0.4))
    assert fall.is_explained_by(gain(0, moved=0.9, unsupported=0.8))


@pytest.mark.parametrize("slots", [1, 3])
def test_a_sample_of_a_window_gives_the_true_gain(rig, slots):
    """Of 12 items, 4 have the right colour. A uniform choice takes one in a third of the places."""
    shop(
        stock(rig), 0, 2000, lambda *shown: 0.3 * by_colour(*shown), **({"slots": slots} if slots > 1 else {})
    )
    rig.join(hours(0))
    model, part = load_model(rig.store.outputs, fit(rig).id), source_of(rig.state.timeline[0]).row_range()
    backtester = Backtester(partial(read_rows, rig.store), usual=None, cap=None)
    backtest = backtester.backtest([part], (UniformPolicy(), model))
    [window] = backtest.windows
    assert np.isclose(window.value, -0.2 * slots, rtol=0.3) and window.error < 0.05 * slots
    assert backtest.failure == "behind"
    assert backtester.backtest([part], (UniformPolicy(), model)) == backtest
