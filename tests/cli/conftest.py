import json
import shlex

import numpy as np
import pandas as pd
import pytest
import zarr
from typer.testing import CliRunner

from daskmeans.cli import application


@pytest.fixture(autouse=True)
def points(tmp_path, monkeypatch):
    """Three separated clusters of 100 rows, in order, stored as points.zarr in the working directory."""
    monkeypatch.chdir(tmp_path)
    points = np.repeat([[0.0, 0.0], [10.0, 0.0], [0.0, 10.0]], 100, axis=0)
    points += np.random.default_rng(0).normal(scale=0.5, size=points.shape)
    zarr.create_array("points.zarr", data=points, chunks=(70, 2))
    return points


@pytest.fixture
def table(points):
    """The points, an identifier and text, stored as table.csv and table.parquet."""
    table = pd.DataFrame({"customer_id": np.arange(300) * 1000, "x": points[:, 0], "y": points[:, 1]})
    table["name"] = [f"customer {index}" for index in range(300)]
    table.to_csv("table.csv", index=False)
    table.to_parquet("table.parquet")
    return table


@pytest.fixture
def run_cli():
    def run_cli(command, exit_code=0):
        result = CliRunner().invoke(application, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run_cli


@pytest.fixture
def run_json(run_cli):
    return lambda command: json.loads(run_cli(f"{command} --json").stdout)
