"""The choice of features, their matching by name, their weights, and features on a grid."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from daskmeans import KMeans, XMeans, select_n_clusters
from tests.support.oracles import compute_costs, make_blobs, run_lloyd

X = make_blobs(300, 3, 4)[0]
FRAME = pd.DataFrame({"order_id": np.arange(300), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "note": "text"})
LLOYD = {"algorithm": "lloyd", "tol": 0}


def read_format_version(model, path):
    model.save(path)
    return np.load(path)["format_version"]


@pytest.mark.parametrize(
    ("parameters", "weights", "expected"),
    [
        ({}, None, ["a", "b", "c"]),
        ({"columns": ["c", "order_id"]}, None, ["c", "order_id"]),
        ({"exclude": ["b"]}, None, ["a", "c"]),
        ({}, "mass", ["a", "b", "c"]),
    ],
)
def test_selected_columns_are_found_again_by_name(tmp_path, parameters, weights, expected):
    frame = FRAME.assign(mass=np.arange(300) % 3) if weights else FRAME
    model = KMeans(4, random_state=0, **parameters).fit(frame, sample_weight=weights)
    reference = KMeans(4, random_state=0).fit(frame[expected].to_numpy(), sample_weight=frame.get("mass"))
    assert list(model.feature_names_in_) == expected
    assert_allclose(model.cluster_centers_, reference.cluster_centers_)
    assert read_format_version(model, tmp_path / "model.npz") == 1 + bool(parameters)
    for query in (FRAME.iloc[:, ::-1].assign(extra=1.5), FRAME[expected], FRAME[expected].to_numpy()):
        assert_array_equal(KMeans.load(tmp_path / "model.npz").predict(query), model.labels_)


def test_column_indices_apply_to_queries():
    for columns in [2, 0], [1, 2, 0]:
        model = KMeans(4, columns=columns, random_state=0).fit(X)
        assert_array_equal(model.predict(X), compute_costs(X[:, columns], model.cluster_centers_).argmin(axis=1))
    model = KMeans(4, columns=[2, 0], random_state=0).fit(X)
    assert_array_equal(model.predict(X[:, [2, 0]]), model.labels_)


def test_other_estimators_select_columns():
    options = {"exclude": ["b"], "feature_weights": {"a": 1, "c": 2}}
    for model in XMeans(**options).fit(FRAME), select_n_clusters(FRAME, [2, 3], **options).model:
        assert (list(model.feature_names_in_), model.feature_weights_.tolist()) == (["a", "c"], [1, 2])


@pytest.mark.parametrize("kind", ["frame", "source", "model", "model file"])
def test_init_is_matched_by_name(tmp_path, kind):
    frame = FRAME[:4][["c", "a", "b"]]
    frame.to_csv(tmp_path / "centers.csv", index=False)
    (earlier := KMeans.from_centers(frame)).save(tmp_path / "earlier.npz")
    init = {
        "frame": frame,
        "source": tmp_path / "centers.csv",
        "model": earlier,
        "model file": tmp_path / "earlier.npz",
    }
    model = KMeans(4, init=init[kind], max_iter=1, **LLOYD).fit(FRAME)
    assert_allclose(model.cluster_centers_, run_lloyd(X, X[:4], 1)[0])
    model.save(tmp_path / "model.npz")
    assert_array_equal(KMeans.load(tmp_path / "model.npz").fit(FRAME).cluster_centers_, model.cluster_centers_)
    with pytest.raises(ValueError, match="'d'"):
        model.fit(FRAME.rename(columns={"c": "d"}))


@pytest.mark.parametrize("standardize", [False, True])
def test_feature_weights_scale_the_cost(convert, tmp_path, standardize):
    weights = np.array([4, 0, 0.3])
    model = KMeans(4, init=X[:4], feature_weights=weights, standardize=standardize, **LLOYD).fit(convert(X))
    scale = np.sqrt(weights) / (X.std(axis=0) if standardize else 1)
    _, labels, inertia = run_lloyd(X * scale, X[:4] * scale, 100)
    assert_array_equal(model.labels_, labels)
    assert_allclose(model.inertia_, inertia)
    assert_allclose(model.cluster_centers_, [X[labels == label].mean(axis=0) for label in range(4)])
    assert_allclose(model.scale_, X.std(axis=0)) if standardize else assert_array_equal(model.scale_, None)
    assert read_format_version(model, tmp_path / "model.npz") == 2
    loaded = KMeans.load(tmp_path / "model.npz")
    assert_allclose(loaded.transform(X) ** 2, compute_costs(X * scale, model.cluster_centers_ * scale))
    assert_allclose(loaded.partial_fit(X).inertia_, inertia)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"feature_weights": [1, -1, 1]}, "is -1.0 for 'b'"),
        ({"feature_weights": [0, 0, 0]}, "positive"),
        ({"feature_weights": [1, 1]}, "shape"),
        ({"feature_weights": [1, 1, 1], "metric": "cosine"}, "euclidean"),
        ({"columns": "a"}, "columns"),
        ({"exclude": "a"}, "exclude"),
        ({"feature_axis": ()}, "feature_axis"),
    ],
)
def test_bad_feature_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        KMeans(2, **parameters).fit(FRAME)


@pytest.fixture
def cube():
    """Sea temperatures on a grid of 3 by 4 cells, of which two are land."""
    coordinates = {"time": pd.date_range("2020-01-01", periods=60), "lat": [-60.0, 0, 30], "lon": [0.0, 90, 180, 270]}
    values = make_blobs(60, 12, 3)[0].reshape(60, 3, 4)
    values[:, 1, 1:3] = np.nan
    return xr.DataArray(values, coordinates, tuple(coordinates), name="sst", attrs={"units": "K"})


@pytest.mark.parametrize("kind", ["memory", "dask", "file", "cluster"])
def test_maps_as_rows(cube, tmp_path, request, kind):
    if kind == "cluster":
        request.getfixturevalue("client")
    cube.to_netcdf(path := tmp_path / "sst.nc", engine="h5netcdf")
    source = {"memory": cube, "dask": cube.chunk(time=20)}.get(kind, path)
    area = np.cos(np.deg2rad(cube["lat"]))
    model = KMeans(3, init=cube[:3], feature_axis=("lat", "lon"), feature_weights=area[::-1], **LLOYD).fit(source)
    rows = (cube * np.sqrt(area)).stack(cell=("lat", "lon")).dropna("cell").to_numpy()
    _, labels, inertia = run_lloyd(rows, rows[:3], 100)
    assert_allclose(model.inertia_, inertia)
    dataset = model.to_xarray()
    xr.testing.assert_equal(dataset["label"], xr.DataArray(labels, {"time": cube["time"]}))
    expected = cube.groupby(dataset["label"].compute().rename("cluster")).mean()
    xr.testing.assert_allclose(dataset["center"], expected)
    assert_array_equal(dataset["size"], np.bincount(labels))

    assert read_format_version(model, tmp_path / "model.npz") == 2
    loaded = KMeans.load(tmp_path / "model.npz")
    xr.testing.assert_identical(loaded.to_xarray()["center"], dataset["center"])
    assert_array_equal(loaded.predict(cube.sortby("lat", ascending=False).transpose("lon", "time", "lat")), labels)
    unweighted = ((cube - dataset["center"]) ** 2).sum(("lat", "lon")).argmin("cluster")
    assert_array_equal(KMeans.from_centers(dataset["center"]).predict(cube), unweighted)
    assert_allclose(loaded.partial_fit(cube).cluster_centers_, model.cluster_centers_)
    with pytest.raises(ValueError, match="degC"):
        loaded.predict(cube.assign_attrs(units="degC"))


def test_feature_with_one_value_is_not_left_out(cube):
    cube[7, 1, 1] = 0
    cube.encoding["_FillValue"] = np.nan
    with pytest.raises(ValueError, match=r"NaN at row|feature \(1, 1\)"):
        KMeans(1, feature_axis=("lat", "lon")).fit(cube)


def test_time_series_as_rows_keep_the_grid(cube):
    cube[5] = np.nan
    dataset = KMeans(2, feature_axis="time", nan_policy="omit").fit(cube).to_xarray()
    assert (dataset["label"].dims, dataset["center"].dims) == (("lat", "lon"), ("cluster", "time"))
    assert_array_equal(dataset["label"] == -1, cube[0].isnull())
    assert_array_equal(dataset["center"].isnull().all("cluster"), np.arange(60) == 5)
    assert dataset["label"].attrs["_FillValue"] == -1


@pytest.mark.parametrize("null_count", [20, 200])
def test_missing_values_name_their_column(tmp_path, caplog, null_count):
    FRAME.assign(b=FRAME["b"].where(FRAME.index >= null_count)).to_parquet(path := tmp_path / "table.parquet")
    if null_count > 150:
        with pytest.raises(ValueError, match="'b'"):
            KMeans(2).fit(path)
    assert KMeans(2, nan_policy="omit" if null_count > 150 else "raise").fit(path).n_omitted_ == null_count
    assert f"lack 'b' ({null_count} rows)" in caplog.text


def test_lack_of_rows_names_the_missing_feature():
    with pytest.raises(ValueError, match="lack feature 1"):
        KMeans(2).fit(np.ma.MaskedArray(X, np.broadcast_to([False, True, False], X.shape)))


def test_notices_are_limited_to_findings(caplog):
    caplog.set_level(logging.WARNING)
    KMeans(2).fit(FRAME.drop(columns="order_id")).predict(FRAME)
    KMeans(2).fit(pd.DataFrame({"vector": list(X * [1000, 1, 1])}))
    KMeans(2, standardize=True, exclude=["order_id"]).fit(FRAME.assign(b=1000 * FRAME["b"]))
    assert caplog.text == ""
    KMeans(2).fit(FRAME.assign(b=1000 * FRAME["b"]))
    assert "Column 'b' holds about 100% of the variance" in caplog.text


def test_model_file_has_no_credentials(tmp_path):
    model = KMeans(2).fit(X).set_params(checkpoint="s3://key:secret@lake/job.npz", init="https://lake/c.csv?sig=secret")
    model.save(tmp_path / "model.npz")
    assert b"secret" not in (tmp_path / "model.npz").read_bytes()
    assert "columns" not in json.loads(np.load(tmp_path / "model.npz")["header"].item())["parameters"]


def test_files_of_the_user_are_not_replaced(tmp_path):
    np.save(path := tmp_path / "points.npy", X)
    model = KMeans(2).fit(path)
    with pytest.raises(FileExistsError, match="overwrite"):
        model.save(path)
    with pytest.raises(ValueError, match="another checkpoint path"):
        KMeans(2, checkpoint=path).fit(path)
    assert_array_equal(np.load(path), X)
    for _ in range(2):
        model.save(tmp_path / "model.npz")
    model.save(path, overwrite=True)
    assert_array_equal(KMeans.load(path).cluster_centers_, model.cluster_centers_)
