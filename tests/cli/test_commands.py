import shutil
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from daskmeans import KMeans
from daskmeans.cli.inputs import InputOptions
from daskmeans.cli.parameters import ParameterOptions


def assert_three_clusters(labels):
    labels = np.reshape(labels, (3, 100))
    assert (labels == labels[:, :1]).all()
    assert sorted(labels[:, 0]) == [0, 1, 2]


def test_every_parameter_has_a_flag_with_its_default(run_cli):
    defaults = KMeans().get_params()
    assert (
        ParameterOptions(verbose=False).get_parameters() | InputOptions().get_parameters() | {"n_clusters": 8}
        == defaults
    )
    text = run_cli("fit --help").stdout
    assert [name for name in defaults if f"--{name.replace('_', '-')}" not in text] == []


def test_fit_matches_the_library_and_predict(run_json, points):
    result = run_json("fit points.zarr -k 3 --random-state 1 --n-init 2 --model m.npz --labels a.zarr --centers c.npy")
    expected = KMeans(3, random_state=1, n_init=2).fit("points.zarr")
    assert result["inertia"] == expected.inertia_ == pytest.approx(result["distortion"] * 300)
    assert (result["n_samples"], result["n_iter"], result["cluster_sizes"]) == (300, expected.n_iter_, [100] * 3)
    assert result["n_passes"] == expected.n_passes_
    np.testing.assert_array_equal(np.load("c.npy"), expected.cluster_centers_)
    np.testing.assert_array_equal(zarr.open_array("a.zarr")[:], expected.labels_)

    assert run_json("predict m.npz points.zarr --labels b.parquet --distances")["n_samples"] == 300
    predicted = pd.read_parquet("b.parquet")
    np.testing.assert_array_equal(predicted.label, expected.labels_)
    np.testing.assert_allclose(predicted.distance, expected.transform(points).min(axis=1))

    description = run_json("info m.npz")
    assert (description["inertia"], description["parameters"]["n_init"]) == (expected.inertia_, 2)


def test_progress_goes_to_stderr_unless_quiet(run_cli):
    result = run_cli("fit points.zarr -k 3 --labels a.zarr")
    assert "(write): 100%" in result.stderr
    assert "Inertia" in result.stdout
    assert "rows/s" not in result.stdout
    assert run_cli("fit points.zarr -k 3 --quiet").stderr == ""


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_table(run_cli, table, name):
    result = run_cli(f"fit {name} -k 3 --id-column name --labels labels.csv --centers centers.csv --model m.npz")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["Columns", "used:", "x,", "y"] in lines
    assert ["cluster", "rows", "x", "y"] in lines
    assert "customer_id (identifier)" in result.stdout
    assert "of the variance" not in result.stderr
    labels = pd.read_csv("labels.csv")
    assert_three_clusters(labels.label)
    assert labels.name.tolist() == table.name.tolist()
    assert pd.read_csv("centers.csv").columns.tolist() == ["x", "y"]

    table[["y", "name", "x"]].assign(extra=1.0).to_parquet("reordered.parquet")
    run_cli("predict m.npz reordered.parquet --labels again.csv")
    run_cli("fit reordered.parquet -k 3 --columns y,x --init centers.csv --labels refit.csv")
    assert pd.read_csv("again.csv").label.tolist() == pd.read_csv("refit.csv").label.tolist() == labels.label.tolist()
    table.rename(columns={"y": "z"}).to_parquet("renamed.parquet")
    assert "'y'" in run_cli("predict m.npz renamed.parquet --labels wrong.csv", exit_code=1).stderr


@pytest.mark.usefixtures("table")
def test_dominant_column_is_pointed_out(run_cli):
    command = "fit table.csv -k 3 --columns customer_id,x,y"
    assert "'customer_id' holds about 100% of the variance" in run_cli(command).stderr
    assert "of the variance" not in run_cli(f"{command} --standardize").stderr


def test_weights_from_a_column_or_a_source(run_json):
    pd.DataFrame({"x": [0.0, 6.0], "count": [5, 10]}).to_csv("counts.csv", index=False)
    np.save("weights.npy", [5, 10])
    assert run_json("fit counts.csv -k 1 --weights count")["inertia"] == pytest.approx(120)
    assert run_json("fit counts.csv -k 1 --columns 0 --weights weights.npy")["inertia"] == pytest.approx(120)


def test_glob_with_identifiers(run_cli, run_json, points):
    for number, rows in zip((1, 2, 10), np.split(np.arange(300), [50, 180]), strict=True):
        with h5py.File(f"part-{number}.h5", "w") as file:
            file["x"], file["keys"] = points[rows], [f"key{row}" for row in rows]
    run_cli("fit part-*.h5/x -k 3 --id-column keys --distances --labels labels.parquet")
    labels = pd.read_parquet("labels.parquet")
    assert_three_clusters(labels.label)
    assert labels["keys"].tolist() == [f"key{row}" for row in range(300)]
    assert [line[-10:] for line in run_cli("info part-*.h5/x").stdout.splitlines()[-3:]] == [
        "/part-1.h5",
        "/part-2.h5",
        "part-10.h5",
    ]
    assert [file["row_count"] for file in run_json("info part-*.h5/x")["files"]] == [50, 130, 120]
    assert run_json("info part-*.h5/x")["chunks"] is None
    assert "one glob in quotes" in run_cli("fit part-1.h5 part-2.h5 -k 3", exit_code=2).stderr


def test_csv_identifiers_are_copied_as_text(run_cli):
    parts = [["001", "02", "30"], ["1.50", "1e3", "12345678901234567890123"], ["NA", "null", " 7", ""]]
    for number, identifiers in enumerate(parts):
        rows = (f"{identifier},{index},2\n" for index, identifier in enumerate(identifiers))
        Path(f"part-{number}.csv").write_text("code,x,weight\n" + "".join(rows))
    expected = [identifier for identifiers in parts for identifier in identifiers]
    run_cli("fit part-*.csv -k 2 --id-column code --weights weight --model m.npz --labels labels.csv")
    assert pd.read_csv("labels.csv", dtype=str, keep_default_na=False).code.tolist() == expected
    run_cli("predict m.npz part-0.csv --id-column code --labels labels.parquet")
    assert pd.read_parquet("labels.parquet").code.tolist() == parts[0]


def test_report(run_cli):
    assert "report.html" in run_cli("fit points.zarr -k 3 --report report.html").stdout
    assert "All 300 rows" in Path("report.html").read_text("utf-8")
    assert "exists" in run_cli("fit points.zarr -k 3 --model m.npz --report report.html", exit_code=1).stderr
    assert not Path("m.npz").exists()
    run_cli("select-k points.zarr --max-clusters 5 --report report.html --overwrite --criterion bic")
    assert "BIC recommends k = 3" in Path("report.html").read_text("utf-8")


def test_raster_with_missing_values(run_cli, run_json, points):
    values = points.T.reshape(2, 15, 20).copy()
    values[:, 0, :3] = values[0, 1, :2] = np.nan
    cube = xr.Dataset({"bands": (("band", "y", "x"), values)}, {"y": np.arange(15.0), "x": np.arange(20.0)})
    cube.to_netcdf("cube.nc", encoding={"bands": {"_FillValue": -9999}})
    result = run_json("fit cube.nc/bands -k 3 --feature-axis band --labels cube.nc/cluster --model m.npz")
    assert (result["n_samples"], result["n_omitted"], result["n_partly_missing"]) == (300, 5, 2)
    written = xr.load_dataset("cube.nc")
    xr.testing.assert_equal(written.bands, cube.bands)
    xr.testing.assert_equal(written.cluster.isnull(), cube.bands.isnull().any("band"))
    for name in "labels.zarr", "labels.nc":
        for flags in "", "--distances --overwrite":
            output = run_cli(f"predict m.npz cube.nc/bands --labels {name} {flags}").stdout
            assert "5 with label -1, of which 2 are only partly missing" in output
        xr.testing.assert_equal(xr.load_dataset(name).label, written.cluster)


def test_labels_in_the_anndata_input(run_json, data_directory):
    shutil.copyfile(data_directory / "anndata_sparse.h5ad", "cells.h5ad")
    result = run_json("fit cells.h5ad/X -k 4 --labels cells.h5ad/obs/kmeans")
    assert np.bincount(anndata.read_h5ad("cells.h5ad").obs.kmeans.cat.codes).tolist() == result["cluster_sizes"]


def test_absent_chunks_are_reported(run_cli):
    Path("points.zarr/c/1/0").unlink()
    run_cli("fit points.zarr -k 3 --model m.npz")
    for command in "fit points.zarr -k 3", "info points.zarr", "predict m.npz points.zarr --labels a.npy":
        assert run_cli(command).output.count("1 of 5 chunks") == 1


def test_memory_plan(run_cli, run_json):
    assert run_json("info points.zarr -k 3")["memory_plan"]["is_feasible"]
    zarr.create_array("wide.zarr", shape=(10**6, 500), chunks=(5000, 500), dtype="f4")
    assert "would be refused" in run_cli("info wide.zarr -k 1000 --memory-limit 8MiB").stdout
    assert "limit is 8.00 MiB" in run_cli("fit wide.zarr -k 1000 --memory-limit 8MiB", exit_code=1).stderr


def test_names_are_not_markup_or_escapes(run_cli, points):
    pd.DataFrame(points, columns=["[bold]x[/red]", "\x1b[2Jy"]).to_parquet("names.parquet")
    for command, exit_code in ("fit names.parquet -k 2", 0), ("fit names.parquet -k 2 --columns z", 1):
        output = run_cli(command, exit_code).output
        assert "[bold]x[/red]" in output
        assert "\\x1b[2Jy" in output
        assert "\x1b" not in output
