"""Time jobs on rasters and cubes, from the input to labels on disk, against plain reads.

    python benchmarks/gridded.py [--mib 512] [--steps 256] [--directory PATH] [CASE ...]

geotiff  A compressed, tiled raster of 6 bands to a label GeoTIFF, against rasterio's read of it on the workers plus
         its write of one band. Target at --mib 4096: at most 1.5 times that.
script   The same job on threads, on a raster of at most 96 MiB, against rasterio and scikit-learn. Target: 5 times
         as fast.
cube     A Zarr cube with one chunk per time step, clustered by its series, against zarr's read of it on the workers.
         Target at --mib 8192: at most 5 reads and no restart, with the same memory at ten times the steps or cells.

The cluster has two single-threaded workers of 768 MiB on loopback. The kernels and the page cache are warm. The exit
status is 0 if every case meets its target.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import sklearn.cluster
import zarr
from distributed import Client, LocalCluster
from rasterio.transform import from_origin
from rasterio.windows import Window

import daskmeans

CLUSTER_COUNT, BAND_COUNT, WORKER_COUNT = 8, 6, 2
TILE_SIZE, PATCH_SIZE = 512, 32
SCRIPT_MIB, WARM_UP_MIB = 96, 80
MAX_GEOTIFF_RATIO, MIN_SCRIPT_SPEEDUP, MAX_CUBE_READS = 1.5, 5, 5


class Duration(NamedTuple):
    """Seconds on the clock, and of CPU time in the client and the workers."""

    wall: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} s ({self.cpu:.2f} s of CPU)"


def measure(function: Callable[[], Any], client: Client | None = None) -> Duration:
    def get_cpu_seconds() -> float:
        return time.process_time() + (sum(client.run(time.process_time).values()) if client else 0)

    start_cpu, start_time = get_cpu_seconds(), time.perf_counter()
    function()
    return Duration(time.perf_counter() - start_time, get_cpu_seconds() - start_cpu)


@contextmanager
def start_cluster() -> Iterator[Client]:
    options: dict[str, Any] = {"n_workers": WORKER_COUNT, "threads_per_worker": 1, "memory_limit": "768MiB"}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def run_on_workers(client: Client, function: Callable[[Path, int], None], path: Path) -> None:
    workers = enumerate(client.nthreads())
    client.gather([client.submit(function, path, index, workers=worker, pure=False) for index, worker in workers])


def make_classes(random: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Return a map of square patches, each of one class."""
    patches = random.integers(CLUSTER_COUNT, size=(-(-height // PATCH_SIZE), -(-width // PATCH_SIZE)), dtype="u1")
    return patches.repeat(PATCH_SIZE, 0).repeat(PATCH_SIZE, 1)[:height, :width]


def create_raster(path: Path, size: int, **options: Any) -> Any:
    options |= {"crs": "EPSG:32618", "transform": from_origin(500_000, 4_000_000, 30, 30), "compress": "deflate"}
    options |= {"tiled": True, "blockxsize": TILE_SIZE, "blockysize": TILE_SIZE, "bigtiff": "if_safer"}
    return rasterio.open(path, "w", driver="GTiff", width=size, height=size, **options)


def list_windows(size: int) -> list[Window]:
    return [Window(0, top, size, min(TILE_SIZE, size - top)) for top in range(0, size, TILE_SIZE)]


def make_raster(directory: Path, mib: float) -> Path:
    """Write noisy spectra of the classes, with a margin of nodata as a satellite scene has."""
    path, size = directory / f"raster-{mib:g}.tif", math.isqrt(int(mib * 2**20) // (2 * BAND_COUNT))
    if not path.exists():
        random = np.random.default_rng(0)
        spectra = random.uniform(1000, 5000, (BAND_COUNT, CLUSTER_COUNT)).astype("f4")
        options = {"count": BAND_COUNT, "dtype": "uint16", "nodata": 0, "zlevel": 1, "num_threads": "all_cpus"}
        with create_raster(path, size, **options) as dataset:
            for window in list_windows(size):
                values = spectra[:, make_classes(random, window.height, size)]
                values += 150 * random.standard_normal(values.shape, np.float32)
                values[..., : size // 20] = 0
                dataset.write(values.clip(0).astype("u2"), window=window)
    return path


def read_raster(path: Path, worker_index: int) -> None:
    with rasterio.Env(GDAL_CACHEMAX=64 * 2**20), rasterio.open(path) as dataset:
        for _, window in list(dataset.block_windows())[worker_index::WORKER_COUNT]:
            dataset.read(window=window)


def write_band(path: Path, labels: np.ndarray) -> None:
    with create_raster(path, len(labels), count=1, dtype="uint8", nodata=255) as dataset:
        for window in list_windows(len(labels)):
            dataset.write(labels[window.toslices()], 1, window=window)


def cluster_to_file(path: Path, output: Path, **parameters: Any) -> Any:
    model = daskmeans.KMeans(CLUSTER_COUNT, random_state=0, **parameters).fit(path)
    daskmeans.write_array(model.labels_, output, overwrite=True)
    return model


def run_geotiff(directory: Path, mib: float, step_count: int) -> bool:
    path, output = make_raster(directory, mib), directory / "classes.tif"
    with start_cluster() as client:
        cluster_to_file(make_raster(directory, WARM_UP_MIB), output)
        run_on_workers(client, read_raster, path)
        read = measure(lambda: run_on_workers(client, read_raster, path), client)
        job = measure(lambda: cluster_to_file(path, output), client)
    with rasterio.open(output) as dataset:
        labels = dataset.read(1)
    write = measure(lambda: write_band(directory / "band.tif", labels))
    ratio = job.wall / (read.wall + write.wall)
    print(f"geotiff, {mib:g} MiB: read {read}, write {write}, daskmeans {job}; {ratio:.2f} times read plus write")
    return ratio <= MAX_GEOTIFF_RATIO


def run_usual_script(path: Path, output: Path) -> Any:
    with rasterio.open(path) as dataset:
        values = dataset.read(masked=True)
    is_valid = ~np.ma.getmaskarray(values).any(axis=0)
    model = sklearn.cluster.KMeans(CLUSTER_COUNT, random_state=0).fit(values.data[:, is_valid].T.astype("f4"))
    labels = np.full(is_valid.shape, 255, "u1")
    labels[is_valid] = model.labels_
    write_band(output, labels)
    return model


def run_script(directory: Path, mib: float, step_count: int) -> bool:
    mib, output, durations, inertias = min(mib, SCRIPT_MIB), directory / "classes.tif", [], []
    path = make_raster(directory, mib)
    for function in (run_usual_script, cluster_to_file):
        inertias.append(function(path, output).inertia_)  # Also the warm-up.
        durations.append(measure(lambda function=function: function(path, output)))
    speedup = durations[0].wall / durations[1].wall
    print(
        f"script, {mib:g} MiB: rasterio and scikit-learn {durations[0]}, daskmeans {durations[1]}; "
        f"{speedup:.1f} times as fast, inertia {inertias[1] / inertias[0] - 1:+.2%}"
    )
    return speedup >= MIN_SCRIPT_SPEEDUP


def make_cube(directory: Path, mib: float, step_count: int) -> Path:
    """Write noisy seasonal cycles, whose phase and amplitude depend on the class."""
    path, size = directory / f"cube-{mib:g}-{step_count}.zarr", math.isqrt(int(mib * 2**20) // (4 * step_count))
    if not path.exists():
        random = np.random.default_rng(0)
        classes, (phases, amplitudes) = make_classes(random, size, size), random.uniform(1, 6, (2, CLUSTER_COUNT))
        options: dict[str, Any] = {"chunks": (1, size, size), "dtype": "f4", "dimension_names": ("time", "y", "x")}
        array = zarr.create_array(path, shape=(step_count, size, size), **options)
        for step in range(step_count):
            means = (amplitudes * np.sin(phases + step * math.tau / 365)).astype("f4")
            array[step] = means[classes] + random.standard_normal(classes.shape, np.float32)
    return path


def read_cube(path: Path, worker_index: int) -> None:
    array = zarr.open_array(path, mode="r")
    for step in range(worker_index, array.shape[0], WORKER_COUNT):
        array[step]


def get_peak_mib() -> float:
    """Return the peak resident size of this process. A child's ru_maxrss would start at its parent's."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 2**10


def run_cube(directory: Path, mib: float, step_count: int) -> bool:
    path, output = make_cube(directory, mib, step_count), directory / "labels.npy"
    with start_cluster() as client:
        cluster_to_file(make_cube(directory, WARM_UP_MIB, step_count), output, feature_axis="time")
        process_ids = client.run(os.getpid)
        run_on_workers(client, read_cube, path)
        read = measure(lambda: run_on_workers(client, read_cube, path), client)
        job = measure(lambda: cluster_to_file(path, output, feature_axis="time"), client)
        has_restarted, worker_mib = client.run(os.getpid) != process_ids, max(client.run(get_peak_mib).values())
    print(
        f"cube, {mib:g} MiB in {step_count} steps: read {read}, daskmeans {job}; {job.wall / read.wall:.1f} reads; "
        f"peak of a worker {worker_mib:.0f} MiB, of the client {get_peak_mib():.0f} MiB; restart: {has_restarted}"
    )
    return job.wall <= MAX_CUBE_READS * read.wall and not has_restarted


# The cube comes first, so that the client's peak memory is its own.
CASES = {"cube": run_cube, "geotiff": run_geotiff, "script": run_script}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--mib", type=float, default=512, help="decoded size of the data")
    parser.add_argument("--steps", type=int, default=256, help="time steps of the cube")
    parser.add_argument("--directory", type=Path, help="keeps the generated files for later runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.directory or Path(temporary_directory)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        results = [CASES[name](directory, arguments.mib, arguments.steps) for name in arguments.cases or CASES]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
