"""The commands' outputs beyond one label per row, and the flags that select features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from daskmeans import KMeans
from tests.support.oracles import compute_costs


def test_update_continues_the_running_means(run_cli, run_json, table):
    table[::2].to_parquet("first.parquet", index=False)
    table[1::2][["y", "name", "x"]].to_csv("second.csv", index=False)
    run_cli("fit first.parquet -k 3 --model model.npz")
    expected = KMeans.load("model.npz").partial_fit(table[1::2])
    run_cli("update model.npz second.csv --model other.npz")
    assert KMeans.load("model.npz").cluster_sizes_.tolist() == [50] * 3
    result = run_json("update model.npz second.csv --labels labels.npy")
    assert (result["cluster_sizes"], result["distortion"]) == ([100] * 3, pytest.approx(expected.inertia_ / 150))
    for path in "model.npz", "other.npz":
        assert_allclose(KMeans.load(path).cluster_centers_, expected.cluster_centers_)
    assert_array_equal(np.load("labels.npy"), expected.labels_)
    content = Path("model.npz").read_bytes()
    run_cli("update model.npz second.csv --labels labels.npy", exit_code=1)
    assert Path("model.npz").read_bytes() == content


@pytest.mark.parametrize(
    "command", ["fit table.parquet -k 3 --random-state 0", "predict model.npz table.parquet --random-state 0"]
)
def test_exemplars_samples_and_nearest_centers(run_cli, table, points, command):
    (model := KMeans(3, random_state=0).fit("table.parquet")).save("model.npz")
    flags = "--exemplars e.csv --n-exemplars 2 --sample s.parquet --rows-per-cluster 7 --keep-columns name,x"
    run_cli(f"{command} --labels l.parquet --n-nearest 2 {flags}")
    costs, labels = compute_costs(points, model.cluster_centers_), pd.read_parquet("l.parquet")
    assert_array_equal(np.stack(labels["label"]), costs.argsort(axis=1)[:, :2])
    pd.testing.assert_frame_equal(labels[["name", "x"]], table[["name", "x"]])
    exemplars, sample = pd.read_csv("e.csv"), pd.read_parquet("s.parquet")
    assert_array_equal(exemplars["index"], costs.argsort(axis=0)[:2].T.ravel())
    assert_array_equal(exemplars[["label", "rank"]], [[label, rank] for label in range(3) for rank in range(2)])
    assert_array_equal(sample["index"], model.sample_clusters(points, 7, random_state=0))
    for rows in exemplars, sample:
        assert rows["name"].tolist() == table["name"][rows["index"]].tolist()
        assert_array_equal(rows["label"], costs.argmin(axis=1)[rows["index"]])


def test_partitions_keep_every_identifier(run_json, table):
    command = "fit table.csv -k 3 --labels clusters --partition-by-label --id-column customer_id --id-column name"
    assert run_json(f"{command} --exclude y")["columns"] == ["x"]
    written = pd.read_parquet("clusters")
    assert sorted(written["name"]) == sorted(table["name"])
    assert written["customer_id"].nunique() == 300
    assert written.groupby("label", observed=True)["distance"].is_monotonic_increasing.all()


def test_vector_column_is_one_feature(run_cli, run_json, points):
    pd.DataFrame({"embedding": list(points)}).to_parquet("vectors.parquet")
    result = run_cli("fit vectors.parquet -k 3 --centers centers.parquet --model model.npz")
    assert "embedding[" not in result.output
    assert run_json("info model.npz")["columns"] == run_json("info vectors.parquet")["columns"] == ["embedding"]
    assert_array_equal(
        np.stack(pd.read_parquet("centers.parquet")["embedding"]), KMeans.load("model.npz").cluster_centers_
    )


@pytest.mark.parametrize("weights", ["0,2", "y=2,x=0"])
def test_feature_weights_by_position_or_name(run_cli, table, weights):
    run_cli(f"fit table.csv -k 2 --feature-weights {weights} --model model.npz")
    assert KMeans.load("model.npz").feature_weights_.tolist() == [0, 2]


def test_grid_to_one_file(run_cli, run_json):
    coordinates = {"time": pd.date_range("2020-01-01", periods=30), "lat": [10.0, 50], "lon": [0.0, 1, 2]}
    cube = xr.DataArray(np.random.default_rng(0).random((30, 2, 3)), coordinates, tuple(coordinates), name="sst")
    cube[:, 0, 1] = np.nan
    cube.to_netcdf("sst.nc", engine="h5netcdf")
    np.cos(np.deg2rad(cube["lat"])).rename("area").to_netcdf("area.nc", engine="h5netcdf")
    assert run_json("info sst.nc")["dimensions"] == ["time", "lat", "lon"]
    assert "--feature-axis" in run_cli("info sst.nc -k 2", exit_code=1).stderr
    flags = "--feature-axis lat,lon --feature-weights area.nc/area --labels out.nc --centers out.nc --model model.npz"
    run_cli(f"fit sst.nc -k 2 {flags}")
    written, model = xr.load_dataset("out.nc"), KMeans.load("model.npz")
    assert_array_equal(written["label"], model.predict(cube))
    assert_array_equal(written["time"], cube["time"])
    xr.testing.assert_equal(
        written["center"].drop_vars("cluster", errors="ignore"), model.to_xarray()["center"].drop_vars("cluster")
    )


def test_written_labels_meet_the_size_bounds(run_cli):
    run_cli("fit points.zarr -k 4 --max-cluster-size 75 --labels l.csv --distances --sample s.csv --model model.npz")
    assert np.bincount(pd.read_csv("l.csv")["label"]).tolist() == [75] * 4
    assert np.bincount(pd.read_csv("s.csv")["label"]).tolist() == [75] * 4
    assert "at least 75" in run_cli("fit points.zarr -k 4 --max-cluster-size 74", exit_code=1).stderr


def test_info_predicts_the_passes(run_json):
    assert run_json("info points.zarr -k 3")["n_passes"] >= 1


def test_model_from_centers_is_described(run_json):
    KMeans.from_centers([[0, 0], [1, 1]]).save("model.npz")
    assert run_json("info model.npz")["cluster_sizes"] == [0, 0]


def test_predict_needs_an_output(run_cli):
    assert "--labels" in run_cli("predict model.npz points.zarr", exit_code=2).stderr
