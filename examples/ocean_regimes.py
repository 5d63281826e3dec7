"""Find regions with similar time series, and recurring anomaly maps, in NetCDF files of sea surface temperature."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter

from daskmeans import KMeans


def generate_files(directory: Path) -> str:
    """Write eight yearly files of a synthetic ocean: seasons, an equatorial oscillation, noise and land."""
    time = xr.date_range("2001-01-01", periods=96, freq="MS")
    grid = xr.Dataset(coords={"time": time, "lat": np.arange(-59.0, 60, 2), "lon": np.arange(121.0, 290, 2)})
    generator, month = np.random.default_rng(0), xr.DataArray(np.arange(len(time)), dims="time")
    field = xr.DataArray(gaussian_filter(generator.normal(size=(60, 85)), 5), dims=("lat", "lon"))
    latitude = grid.lat + 80 * field  # Meanders displace the zones.
    oscillation = np.sin(month / 6.5) * 2.5 * np.exp(-((grid.lat / 9) ** 2) - ((grid.lon - 235) / 40) ** 2)
    sst = 29 * np.cos(np.radians(1.3 * latitude)) - latitude / 12 * np.cos((month - 1) * np.pi / 6) + oscillation
    sst = (sst + generator.normal(0, 0.3, sst.shape)).where((grid.lon - 130) ** 2 / 4 + (grid.lat + 25) ** 2 > 150)
    grid["sst"] = sst.transpose("time", ...).astype(np.float32).assign_attrs(units="degC")
    directory.mkdir(exist_ok=True)
    for year, dataset in grid.groupby("time.year"):
        dataset.to_netcdf(directory / f"sst-{year}.nc", engine="h5netcdf")
    return str(directory / "sst-*.nc")


def main(
    files: Annotated[str | None, typer.Argument(help="A glob in quotes. By default, a synthetic ocean.")] = None,
    variable: Annotated[str, typer.Option(help="It has the dimensions time, latitude and longitude.")] = "sst",
    region_count: int = 6,
    phase_count: int = 3,
    output_directory: Path = Path("output"),
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    suffix = "" if files else " (synthetic ocean)"
    files = files or generate_files(output_directory / "synthetic_ocean")
    sst = xr.open_mfdataset(files, data_vars="minimal")[variable].squeeze(drop=True)
    time, latitude, longitude = sst.dims
    areas = np.cos(np.radians(sst[latitude].astype(float)))  # In float32, the cosine of a pole is negative.

    # Each cell is a row, and its time series holds the features. Land is missing, and gets the label -1.
    model = KMeans(region_count, feature_axis=time, nan_policy="omit", random_state=0)
    regions = model.fit(f"{files}/{variable}", sample_weight=areas).to_xarray().compute()
    regions.to_netcdf(output_directory / "ocean_regions.nc", engine="h5netcdf")

    # Each time step is a row, and the cells of its anomaly map are the features.
    anomalies = sst.groupby(f"{time}.month") - sst.groupby(f"{time}.month").mean()
    model = KMeans(phase_count, feature_axis=(latitude, longitude), feature_weights=areas, random_state=0)
    phases = model.fit(anomalies).to_xarray()
    phases.to_netcdf(output_directory / "ocean_phases.nc", engine="h5netcdf")
    print(f"Cells per region{suffix}:", *regions["size"].to_numpy())
    print(f"Time steps per phase{suffix}:", *phases["size"].to_numpy())

    top, bottom = (figure := Figure((10, 6), layout="constrained")).subfigures(2)
    map_axes, series_axes = top.subplots(1, 2)
    labels = regions["label"].where(regions["label"] >= 0)
    labels.plot(ax=map_axes, cmap=colormaps["tab10"], vmin=-0.5, vmax=9.5, add_colorbar=False)
    map_axes.set_title(f"Regions{suffix}")
    series_axes.plot(sst[time].dt.decimal_year, regions["center"].T)
    series_axes.set(title="Center of each region", xlabel="year", ylabel=sst.attrs.get("units", variable))
    limit, panels = float(abs(phases["center"]).max()), bottom.subplots(1, phase_count, sharey=True, squeeze=False)[0]
    for axes, center, size in zip(panels, phases["center"], phases["size"].to_numpy(), strict=True):
        mesh = center.plot(ax=axes, cmap="RdBu_r", vmin=-limit, vmax=limit, add_colorbar=False)
        axes.set(title=f"Phase {int(center.cluster)}: {size} time steps", facecolor="lightgray")
        axes.label_outer()
    bottom.colorbar(mesh, ax=panels, label="anomaly")
    figure.savefig(output_directory / "ocean_regimes.png")


if __name__ == "__main__":
    typer.run(main)
