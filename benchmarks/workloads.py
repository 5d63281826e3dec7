"""The data of the benchmarks."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from vectors import make_descriptors, make_tokens

CACHE_DIRECTORY = Path(tempfile.gettempdir(), "daskmeans-benchmarks")
CLUSTER_COUNTS = {"pixels": 32, "mixture": 64, "intrusion": 100, "patches": 256, "embeddings": 1024}
LARGE_CLUSTER_COUNTS = {"tokens": 8192, "descriptors": 16_384}


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def select_blas_kernels() -> None:
    """Call before importing faiss, whose OpenBLAS does not recognize recent CPUs and would use slow kernels."""
    if (cpu_info := Path("/proc/cpuinfo")).exists() and "avx2" in (flags := cpu_info.read_text()):
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512bw" in flags else "Haswell"


def compute_inertia(rows: np.ndarray, centers: np.ndarray) -> float:
    """Return the float64 inertia, independently of the solver that found `centers`."""
    centers, total = centers.astype(np.float64), 0.0
    origin = np.median(centers, axis=0)
    centers = centers - origin
    for part in np.array_split(rows, len(rows) * max(len(centers), 256) // 2**21 + 1):
        offsets = part - origin
        nearest = (np.square(centers).sum(axis=1) - 2 * offsets @ centers.T).argmin(axis=1)
        total += np.square(offsets - centers[nearest]).sum()
    return float(total)


def make_mixture(row_count: int, feature_count: int, cluster_count: int, seed: int = 1, part: int = 0) -> np.ndarray:
    """Return overlapping float32 Gaussians of unequal size and spread. Each `part` has other rows of one mixture."""
    model, draws = np.random.default_rng(seed), np.random.default_rng([seed, part])
    means = model.normal(0, 8 / feature_count**0.5, (cluster_count, feature_count)).astype(np.float32)
    spreads = model.uniform(0.6, 1.6, (cluster_count, 1)).astype(np.float32)
    labels = draws.choice(cluster_count, row_count, p=model.dirichlet(np.ones(cluster_count)))
    return means[labels] + spreads[labels] * draws.standard_normal((row_count, feature_count), np.float32)


def read_photographs() -> list[np.ndarray]:
    from skimage import data

    names = "retina hubble_deep_field astronaut coffee chelsea immunohistochemistry rocket"
    return [getattr(data, name)() for name in names.split()]


def make_patches() -> np.ndarray:
    """Return 100,000 color patches of 6 x 6 pixels from each photograph, less their means."""
    generator, parts = np.random.default_rng(2), []
    for image in read_photographs():
        windows = np.lib.stride_tricks.sliding_window_view(image, (6, 6), axis=(0, 1))
        parts.append(windows[tuple(generator.integers(size, size=100_000) for size in windows.shape[:2])])
    patches = np.concatenate(parts).reshape(-1, 108).astype(np.float32)
    return patches - patches.mean(axis=1, keepdims=True)


def make_embeddings() -> np.ndarray:
    """Return synthetic unit vectors: 4,000 subtopics of 60 topics, with a decaying spectrum in a random basis."""
    generator = np.random.default_rng(3)

    def draw_normal(count: int) -> np.ndarray:
        return generator.standard_normal((count, 384), np.float32)

    subtopics = draw_normal(60)[generator.integers(60, size=4000)] + draw_normal(4000)
    rows = subtopics[generator.choice(4000, 200_000, p=generator.dirichlet(np.full(4000, 0.5)))]
    rows = (rows + 1.4 * draw_normal(200_000)) * np.arange(1, 385, dtype=np.float32) ** -0.35
    rows = rows @ np.linalg.qr(draw_normal(384))[0]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def load_workload(name: str, data_directory: Path) -> np.ndarray:
    """Return a workload. "intrusion" is the numeric columns of the KDD Cup 1999 10% set, from `data_directory`."""
    if name == "intrusion":
        return np.load(data_directory / "kddcup99_10pct.npz")["X"]
    builders = {
        "pixels": lambda: np.concatenate([image.reshape(-1, 3) for image in read_photographs()], dtype=np.float32),
        "mixture": lambda: make_mixture(4_000_000, 16, 64),
        "patches": make_patches,
        "embeddings": make_embeddings,
        "tokens": lambda: make_tokens(500_000),
        "descriptors": lambda: make_descriptors(read_photographs(), 1_000_000),
    }
    if not (path := CACHE_DIRECTORY / f"{name}.npy").exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        np.save(partial_path := path.with_suffix(".partial.npy"), builders[name]())
        partial_path.rename(path)
    return np.load(path)
