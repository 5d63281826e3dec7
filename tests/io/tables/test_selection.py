import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from daskmeans.io.features import get_vector_column, match_features, summarize_features
from daskmeans.io.inspection import describe_source
from daskmeans.io.opening import open_array, open_column, open_source, open_weights
from tests.io.reading import assert_rows_equal, make_values

VECTORS = make_values((5, 3), "f8")
VECTOR_NAMES = ("embedding[0]", "embedding[1]", "embedding[2]")


def select_values(frame, names):
    return np.ma.masked_invalid(frame[list(names)].to_numpy("f8", na_value=np.nan))


def test_numeric_columns_other_than_identifiers_are_the_features(table, frame):
    source = open_source(table)
    assert source.feature_names == ("age", "income", "is_member")
    assert source.skipped_columns.items() >= {"city": "not numeric", "customer_id": "identifier"}.items()
    assert [note.split()[1] for note in source.notes] == ["'customer_id'"]
    assert len(source.row_chunks[0]) > 1 or source.name.endswith(".gz")
    assert_rows_equal(source, select_values(frame, source.feature_names))
    assert json.loads(json.dumps(describe_source(source)))["skipped_columns"] == source.skipped_columns


def test_columns_override_the_default(table, frame):
    source = open_source(table, columns=["income", "customer_id"])
    assert source.feature_names == ("income", "customer_id")
    assert_rows_equal(source, select_values(frame, source.feature_names))
    assert open_source(table, exclude=["income"]).feature_names == ("age", "is_member")
    with pytest.raises(ValueError, match=r"no column 'salary'\. Its columns are .*'income'"):
        open_source(table, columns=["salary"])
    with pytest.raises(ValueError, match=r"Column 'city' of .* is not numeric"):
        open_source(table, columns=["city"])


def test_features_of_a_model_are_matched_by_name(table, frame):
    names = ("is_member", "customer_id", "income")
    for data in (table, open_array(table)) if not hasattr(table, "dask") else (table,):
        source = open_source(data, feature_names=names)
        assert (source.feature_names, source.notes) == (names, ())
        assert_rows_equal(source, select_values(frame, names))
    with pytest.raises(ValueError, match="lacks features that the centers have: 'salary'"):
        open_source(table, feature_names=["income", "salary"])


def test_identifier_and_weight_columns(table, frame):
    source = open_source(table, columns=["age"])
    cities = open_column(table, "city", source)
    assert cities.chunks == source.row_chunks
    assert cities.compute().tolist() == frame["city"].tolist()
    assert_rows_equal(open_weights(open_column(table, "income", source), source), frame[["income"]].to_numpy())


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        ("CustomerID", np.arange(100) // 4, "identifier"),
        ("id_client", np.r_[np.nan, 1:100], "identifier"),
        ("userid", np.arange(100), "identifier"),
        ("rownames", np.arange(1, 101), "identifier"),
        ("policy_number", np.r_[0:97, 0:3] * 7, "identifier"),
        ("Unnamed: 0", np.arange(100), "row index"),
        ("order date", np.arange(45_000, 45_100), "date"),
        ("uv_index", np.arange(100) % 11, None),
        ("price_index", np.arange(100) + 0.5, None),
        ("pipe_id", np.arange(100) / 8, None),
        ("paid", np.arange(100), None),
        ("has_id", np.arange(100) % 2 == 0, None),
        ("days_since_date", np.arange(100), None),
    ],
)
def test_identifier_rule(name, values, reason):
    assert open_source(pd.DataFrame({name: values, "x": 0.5})).skipped_columns.get(name) == reason


def test_identifier_is_not_the_last_resort():
    with pytest.raises(ValueError, match=r"no numeric feature column.*id \(identifier\)"):
        open_source(pd.DataFrame({"id": [1, 2], "text": ["a", "b"]}))


def test_vector_column_is_matched_under_any_name():
    table = pa.table({"score": np.ones(5), "vector": VECTORS.tolist(), "other": VECTORS[:, :2].tolist()})
    source = open_source(table, feature_names=VECTOR_NAMES)
    assert get_vector_column(source.feature_names) == "vector"
    assert_rows_equal(source, VECTORS)
    assert_rows_equal(
        open_source(pd.DataFrame(VECTORS, columns=VECTOR_NAMES).iloc[:, ::-1], feature_names=VECTOR_NAMES), VECTORS
    )
    with pytest.raises(ValueError, match=r"several list columns: vector \(3 values\), other \(2 values\)"):
        open_source(table)
    with pytest.raises(ValueError, match=r"'embedding' .* has 2 value\(s\) in each row, but the centers have 3"):
        open_source(table.rename_columns({"other": "embedding"}), feature_names=VECTOR_NAMES)


def test_vector_column_beside_listed_scalars():
    table = pa.table({"embedding": VECTORS.tolist(), "score": np.ones(5)})
    names = open_source(table, columns=["score", "embedding"]).feature_names
    assert summarize_features(names) == ["score", "embedding (3 values)"]
    assert_rows_equal(open_source(table, feature_names=names), np.c_[np.ones(5), VECTORS])


def test_input_without_names_is_matched_by_position():
    for data in (VECTORS, pd.DataFrame(VECTORS), pa.array(VECTORS.tolist())):
        assert_rows_equal(open_source(data, feature_names=["a", "b", "c"]), VECTORS)
    wavelengths = pd.DataFrame(VECTORS, columns=[400, 410, 420])
    assert_rows_equal(
        open_source(wavelengths[[420, 400, 410]], feature_names=open_source(wavelengths).feature_names), VECTORS
    )


def test_match_features():
    assert match_features("X", ["b", "c", "a"], ["a", "b"]) == [2, 0]
    assert match_features("X", ["v[0]", "v[1]"], ["w[0]", "w[1]"]) is None
    with pytest.raises(ValueError, match="several have one name"):
        match_features("X", ["b", "a", "a"], ["a", "b"])


def test_columns_must_be_a_list_of_distinct_names(frame):
    with pytest.raises(TypeError, match="lists of names; got columns='age'"):
        open_source(frame, columns="age")
    with pytest.raises(ValueError, match="more than once"):
        open_source(frame, columns=["age", "age"])
