import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditflow.learners.features import LARGEST, MAX_COLUMNS, Encoder

NAN = float("nan")


def named(encoder, observation):
    [row] = encoder.encode([observation])
    return {
        (column.name, column.category): value
        for column, value in zip(encoder.columns, row.tolist(), strict=True)
    }


@pytest.mark.parametrize(
    ("observation", "number", "category"),
    [
        ({"x": 5}, 5, 0),
        ({"x": "5"}, NAN, 1),
        ({"x": True}, 1, 0),
        ({"x": None}, NAN, 0),
        ({"x": NAN}, NAN, 0),
        ({"x": float("inf")}, NAN, 0),
        ({"x": 1e39}, LARGEST, 0),
        ({"x": -(10**400)}, -LARGEST, 0),
        ({}, NAN, 0),
        ({"x": 5, "new": 1}, 5, 0),
        ({"x": "unseen"}, NAN, 0),
    ],
)
def test_each_kind_of_value_has_one_meaning(observation, number, category):
    encoder = Encoder().extended([{"x": 1}, {"x": "5"}, {"x": "5"}])
    expected = {("x", None): number, ("x", "5"): category}
    assert named(encoder, observation) == pytest.approx(expected, nan_ok=True)
    assert np.isfinite(encoder.standardise(encoder.encode([observation]))).all()


VALUES = st.one_of(st.floats(), st.integers(), st.booleans(), st.none(), st.sampled_from(["5", "a|b"]))


@given(
    st.lists(
        st.lists(VALUES, max_size=3) | st.lists(st.floats(), min_size=2, max_size=2), min_size=1, max_size=6
    )
)
def test_a_row_is_encoded_alike_alone_in_a_batch_and_as_an_object(observations):
    encoder = Encoder.model_validate_json(Encoder().extended(observations * 2).model_dump_json())
    together = encoder.encode(observations)
    for observation, row in zip(observations, together, strict=True):
        np.testing.assert_array_equal(encoder.encode([observation])[0], row)
        np.testing.assert_array_equal(
            encoder.encode([{str(n): v for n, v in enumerate(observation)}])[0], row
        )


def test_extending_keeps_the_place_and_scale_of_known_features():
    first = Encoder().extended([{"a": 1}, {"a": 3}])
    second = first.extended([{"b": 5, "a": 1000}, {"b": 6}])
    assert second.columns[0] == first.columns[0]
    assert [column.name for column in second.columns] == ["a", "b"]


def test_ids_do_not_crowd_out_real_features():
    encoder = Encoder().extended([{"user": f"u{n % 3000}", "age": n} for n in range(6000)])
    assert (encoder.columns[0].name, len(encoder.columns)) == ("age", MAX_COLUMNS)
