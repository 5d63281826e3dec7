from pathlib import Path

import numpy as np
import pytest
import zarr
from sklearn.metrics import davies_bouldin_score

from daskmeans import KMeans


def test_json_describes_the_written_model(run_json, points):
    result = run_json("select-k points.zarr --min-clusters 1 --max-clusters 6 --labels labels.zarr --model model.npz")
    labels = zarr.open_array("labels.zarr")[:]
    assert (result["n_clusters"], result["candidates"]) == (3, [1, 2, 3, 4, 5, 6])
    assert set(result["optima"].values()) == {3}
    assert result["scores"]["silhouette"][0] is None
    assert result["scores"]["davies_bouldin"][2] == pytest.approx(davies_bouldin_score(points, labels))
    np.testing.assert_array_equal(KMeans.load("model.npz").predict(points), labels)


def test_table_marks_an_optimum_at_the_end_of_the_range(run_cli, table):
    output = run_cli("select-k table.csv --min-clusters 3 --max-clusters 7 --step 2 --criterion silhouette").stdout
    assert "silhouette (higher is better): k=3, at the end of the range" in output
    assert "Recommended by silhouette: n_clusters=3" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-clusters 5 --max-clusters 4", "--min-clusters 5 exceeds --max-clusters 4"),
        ("--criterion elbow", "'criterion' parameter must be one of"),
        ("--metric kl", "'metric' parameter must be one of"),
        ("--max-clusters 301", "n_samples=300"),
        ("--model existing.npz", "--overwrite"),
    ],
)
def test_bad_input_gets_one_message(run_cli, flags, message):
    Path("existing.npz").touch()
    assert message in run_cli(f"select-k points.zarr {flags}", exit_code=1).stderr
