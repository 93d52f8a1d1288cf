import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditflow.features.dense import MAX_COLUMNS, MIN_ROWS_BY_FIELD, Encoder
from banditflow.features.flatten import flatten, is_quoted
from banditflow.features.paths import by_path
from banditflow.features.scaling import LARGEST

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
        ({"x": 5}, 5, 1),
        ({"x": "5"}, 5, 1),
        ({"X": "5.0"}, 5, 1),
        ({"x": "6"}, 6, 0),
        ({"x": "05"}, NAN, 0),
        ({"x": True}, 1, 0),
        ({"x": None}, NAN, 0),
        ({"x": NAN}, NAN, 0),
        ({"x": float("inf")}, NAN, 0),
        ({"x": 1e39}, LARGEST, 0),
        ({"x": -(10**400)}, -LARGEST, 0),
        ({}, NAN, 0),
        ({"x": 5, "new": 1}, 5, 1),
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


FIELDS = st.dictionaries(
    st.sampled_from(["n", "a", "a.n", "_text"]),
    VALUES | st.just(10**400) | st.fixed_dictionaries({"n": st.floats()}),
)


@given(st.lists(FIELDS, min_size=1, max_size=4))
def test_many_objects_are_read_by_field_as_each_is_alone(distinct):
    observations = distinct * MIN_ROWS_BY_FIELD
    encoder = Encoder().extended(observations)
    keys = {key for observation in distinct for key, _ in flatten(observation, is_code=is_quoted)}
    assert {(column.name, column.category) for column in encoder.columns} == keys
    alone = np.vstack([encoder.encode([observation]) for observation in distinct])
    np.testing.assert_array_equal(encoder.encode(observations)[: len(distinct)], alone)


def test_extending_keeps_the_place_and_scale_of_known_features():
    first = Encoder().extended([{"a": 1}, {"a": 3}])
    second = first.extended([{"b": 5, "a": 1000}, {"b": 6}])
    assert second.columns[0] == first.columns[0]
    assert [column.name for column in second.columns] == ["a", "b"]


def test_ids_do_not_crowd_out_real_features():
    encoder = Encoder().extended([{"user": f"u{n % 3000}", "age": n} for n in range(6000)])
    assert (encoder.columns[0].name, len(encoder.columns)) == ("age", MAX_COLUMNS)


def read(observation):
    return dict(flatten(observation))


SCALARS = st.one_of(st.floats(), st.booleans(), st.none(), st.sampled_from(["p", "q"]))
OBJECTS = st.dictionaries(st.sampled_from("abcdef"), SCALARS | st.lists(SCALARS, max_size=2), min_size=1)


@given(OBJECTS, st.randoms(use_true_random=False))
def test_a_list_of_objects_reads_as_one_object_in_any_order(merged, random):
    items = [{key: value} for key, value in merged.items()]
    random.shuffle(items)
    assert read(items) == read(merged)
    assert read({"FromUrl": items}) == read({"FromUrl": merged})


def test_a_repeated_key_keeps_all_its_categories_the_mean_of_its_numbers_and_their_order():
    assert read({"cart": [{"tag": "a", "price": 1}, {"shop": "s"}, {"tag": "b", "price": 9}]}) == {
        ("cart.tag", "a"): 1,
        ("cart.tag", "b"): 1,
        ("cart.price", None): 5,
        ("cart.shop", "s"): 1,
        ("cart.0.tag", "a"): 1,
        ("cart.0.price", None): 1,
        ("cart.1.tag", "b"): 1,
        ("cart.1.price", None): 9,
    }
    assert read([{"price": None}, {"price": 9}]) != read([{"price": 9}, {"price": None}])


@given(st.lists(OBJECTS | st.dictionaries(st.sampled_from("ab"), st.lists(OBJECTS, max_size=3)), max_size=3))
def test_the_dense_and_the_hashed_output_name_the_same_fields(observation):
    def is_known(value):
        return isinstance(value, str) or np.isfinite(value)

    paths = {path for path, column in by_path([observation]).items() if any(map(is_known, column.values))}
    assert {path for path, _ in read(observation)} == paths


def test_a_list_with_anything_but_objects_goes_by_position():
    assert read([{"a": 1}, None, 5]) == {("0.a", None): 1, ("2", None): 5}


def test_text_is_split_into_words_under_its_key_alone():
    assert read({"q": [{"_text": " red\ttent  red"}], "city": "New York"}) == {
        ("q._text", "red"): 1,
        ("q._text", "tent"): 1,
        ("city", "New York"): 1,
    }


def standardised(encoder, observations):
    return encoder.standardise(encoder.encode(observations))


@pytest.mark.parametrize("value", [1, True, 0, False, -3, 0.1, 1e-9, 1e39])
def test_a_constant_is_one_step_from_its_absence(value):
    for there, absent in (({"x": value}, {}), ([value], [None])):
        encoder = Encoder().extended([there, absent] * 20)
        assert np.abs(standardised(encoder, [there, absent])).tolist() == [[1], [0]]


@pytest.mark.parametrize("later", [[5, None], [5, 5.001], [0, 1], [2e6, 3e6], [1e-5, 2e-5]])
def test_a_column_that_was_constant_tells_later_values_apart(later):
    rows = [[value] for value in later]
    first = Encoder.model_validate_json(Encoder().extended([[5]] * 20).model_dump_json())
    assert 0.5 <= np.ptp(standardised(first.extended(rows * 20), rows)) <= 4


@pytest.mark.parametrize(
    "values",
    [[1, 2] * 8, [1, 2] * 500, [1, None] * 500, [0] * 995 + [1] * 5],
    ids=["few", "many", "or absent", "rare"],
)
def test_one_wild_value_does_not_squeeze_the_others_together(values):
    rows = [{"x": value} for value in values]
    assert np.ptp(standardised(Encoder().extended([*rows, {"x": 1e12}]), rows)) >= 1


def test_one_wide_row_takes_no_columns():
    rows = [{"age": n} for n in range(50)]
    wide = {f"k{n}": n for n in range(5000)} | {"_text": "again and again"}
    assert [column.name for column in Encoder().extended([*rows, wide]).columns] == ["age"]


def test_a_stored_encoder_holds_no_key_or_category_and_reads_the_same():
    rows = [{"email": "ann@example.com", "visits": {"bob@example.com": n}, "odd": "\ud800"} for n in range(5)]
    encoder = Encoder().extended(rows)
    stored = encoder.model_dump_json()
    assert "example" not in stored
    loaded = Encoder.model_validate_json(stored)
    assert loaded.model_dump_json() == stored
    assert loaded.extended(rows).encode(rows).tolist() == [[1, 1, n] for n in range(5)]
