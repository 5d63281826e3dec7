"""Cluster a synthetic Zarr store that is larger than the memory of a local cluster, and write its labels back."""

import logging
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
import typer
from dask.utils import format_bytes, parse_bytes
from distributed import Client

from daskmeans import KMeans, write_array

CLUSTER_COUNT, FEATURE_COUNT, CHUNK_ROWS, WORKER_COUNT = 20, 32, 2**16, 2


def generate_block(centers: np.ndarray, block_id: tuple[int, ...]) -> np.ndarray:
    generator = np.random.default_rng(block_id)
    noise = generator.standard_normal((CHUNK_ROWS, FEATURE_COUNT), np.float32)
    return centers[generator.integers(len(centers), size=CHUNK_ROWS)] + noise


def main(size: str = "2GiB", worker_memory: str = "768MiB", output_directory: Path = Path("output")) -> None:
    true_centers = np.random.default_rng(1).uniform(-5, 5, (CLUSTER_COUNT, FEATURE_COUNT)).astype(np.float32)
    chunk_count = max(parse_bytes(size) // (CHUNK_ROWS * true_centers[0].nbytes), 1)
    chunks = ((CHUNK_ROWS,) * chunk_count, (FEATURE_COUNT,))
    points = da.map_blocks(generate_block, centers=true_centers, chunks=chunks, meta=true_centers[:0])
    output_directory.mkdir(parents=True, exist_ok=True)

    # For a real cluster, use Client("tcp://scheduler:8786") and a path or URL that every worker can reach.
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        tempfile.TemporaryDirectory(dir=output_directory) as directory,
        Client(n_workers=WORKER_COUNT, threads_per_worker=1, memory_limit=worker_memory, **options),
    ):
        print(f"Writing {format_bytes(points.nbytes)} for {WORKER_COUNT} workers of {worker_memory}")
        write_array(points, source := f"{directory}/lake.zarr")

        start = time.perf_counter()
        model = KMeans(CLUSTER_COUNT, random_state=0, verbose=True).fit(source)
        print(f"Clustered {len(points):,} rows in {time.perf_counter() - start:.1f} s and {model.n_passes_:.1f} passes")
        write_array(model.labels_, output_directory / "lake_labels.zarr", overwrite=True)

    print(f"Largest distance from a true center to a fitted one: {model.transform(true_centers).min(axis=1).max():.4f}")


if __name__ == "__main__":
    typer.run(main)
