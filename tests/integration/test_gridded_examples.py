"""The examples for rasters and climate series, on their synthetic data and on files that are passed to them."""

import netCDF4
import numpy as np
import pytest
import rasterio
import xarray as xr
from sklearn.metrics import pairwise_distances_argmin


def test_land_cover(run_example):
    table = np.array(run_example("land_cover")[-5:])
    with rasterio.open("output/synthetic_scene.tif") as scene, rasterio.open("output/land_cover.tif") as result:
        assert (result.crs, result.transform) == (scene.crs, scene.transform)
        classes, bands = result.read(1, masked=True), scene.read()
    np.testing.assert_array_equal(classes.mask, bands[0] == 0)
    np.testing.assert_array_equal(
        classes.compressed(), pairwise_distances_argmin(bands[:, ~classes.mask].T, table[:, 1:5])
    )
    np.testing.assert_allclose(np.sort(table[:, 4]), [150, 1900, 2800, 3700, 4500], rtol=0.01)


def test_land_cover_of_a_landsat_scene(run_example, data_directory):
    table = np.array(run_example("land_cover", str(data_directory / "files/landsat_rgb.tif"), "--n-clusters", "3")[-3:])
    assert table[:, -1].sum() == 718 * 791 - 185_533


def test_ocean_regimes(run_example):
    run_example("ocean_regimes")
    sst = xr.open_mfdataset("output/synthetic_ocean/*.nc")["sst"].load()
    regions, phases = (xr.load_dataset(f"output/ocean_{name}.nc") for name in ("regions", "phases"))
    areas, is_ocean = np.cos(np.radians(sst.lat)), sst[0].notnull().drop_vars("time")
    nearest = ((sst - regions["center"]) ** 2).sum("time").argmin("cluster")
    xr.testing.assert_equal(regions["label"], nearest.where(is_ocean))
    anomalies = sst.groupby("time.month") - sst.groupby("time.month").mean()
    nearest = (areas * (anomalies - phases["center"]) ** 2).sum(["lat", "lon"]).argmin("cluster")
    np.testing.assert_array_equal(phases["label"], nearest)
    assert (phases["center"].notnull() == is_ocean).all()
    assert np.sort(phases["center"].sel(lat=1, lon=235))[[0, -1]] == pytest.approx([-2, 2], abs=0.5)


def test_ocean_regimes_of_model_output(run_example, tmp_path):
    """Packed values, other names, a 360-day calendar, a depth of length 1 and descending latitudes."""
    values = np.random.default_rng(0).normal(15, 0.1, (2, 12, 1, 4, 5)) + np.array([0, 0, 9, 9])[:, None]
    for year, block in enumerate(values):
        with netCDF4.Dataset(tmp_path / f"tos-{year}.nc", "w") as file:
            coordinates = {
                "t": 15 + 30 * np.arange(12),
                "depth": [0],
                "latitude": [60, 20, -20, -60],
                "longitude": range(5),
            }
            for name, coordinate in coordinates.items():
                file.createDimension(name, len(coordinate))
                file.createVariable(name, "f4", name)[:] = list(coordinate)
            file["t"].setncatts({"units": f"days since {2000 + year}-01-01", "calendar": "360_day"})
            file.createVariable("tos", "i2", tuple(coordinates), fill_value=-999).scale_factor = 0.01
            block[..., 0, 0] = -9.99
            file["tos"][:] = block
    region_sizes, phase_sizes = run_example("ocean_regimes", "tos-*.nc", "--variable", "tos", "--region-count", "2")
    assert (sorted(region_sizes), sum(phase_sizes)) == ([9, 10], 24)
