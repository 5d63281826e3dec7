"""Build a faiss IVF index from daskmeans' centers, and compare it with one that faiss trains."""

import faiss
import numpy as np
import typer
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from daskmeans import KMeans

NEIGHBOR_COUNT, QUERY_COUNT, PATCH_SHAPE = 10, 1000, (6, 6)
SCANNED_SHARES = (0.01, 0.02, 0.04, 0.08)


def load_vectors(count: int) -> np.ndarray:
    """Return distinct patches of two photographs in random order, each without its mean and of unit length."""
    patches = [
        extract_patches_2d(image, PATCH_SHAPE, max_patches=count, random_state=0)
        for image in load_sample_images().images
    ]
    vectors = np.unique(np.concatenate(patches).reshape(-1, np.prod(PATCH_SHAPE) * 3), axis=0).astype(np.float32)
    vectors = np.random.default_rng(0).permutation(vectors[np.ptp(vectors, axis=1) > 0])[:count]
    vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def measure_recall(index: faiss.IndexIVF, queries: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the recall at each of `SCANNED_SHARES`. Equal `nprobe` would favor the index with longer lists."""
    shares, recalls = [0.0], [0.0]
    index.nprobe = 1
    while shares[-1] < max(SCANNED_SHARES):
        faiss.cvar.indexIVF_stats.reset()
        _, found = index.search(queries, NEIGHBOR_COUNT)
        shares.append(faiss.cvar.indexIVF_stats.ndis / len(queries) / index.ntotal)
        recalls.append((found[:, :, np.newaxis] == neighbors[:, np.newaxis]).sum() / neighbors.size)
        index.nprobe += 1
    return np.interp(SCANNED_SHARES, shares, recalls)


def main(vector_count: int = 50_000, list_count: int = 512) -> None:
    queries, vectors = np.split(load_vectors(QUERY_COUNT + vector_count), [QUERY_COUNT])
    _, neighbors = faiss.knn(queries, vectors, NEIGHBOR_COUNT)

    # The least inertia leaves dense regions in long lists, which are slow to scan. A size bound splits them.
    models = {
        "faiss": None,
        "daskmeans": KMeans(list_count, max_cluster_size=2 * len(vectors) // list_count, random_state=0),
        "without bound": KMeans(list_count, random_state=0),
    }
    print(f"{'Centers':14}{'Imbalance':>10}" + "".join(f"{f'Recall at {share:.0%}':>14}" for share in SCANNED_SHARES))
    for name, model in models.items():
        index = faiss.index_factory(vectors.shape[1], f"IVF{list_count},Flat")
        if model is not None:
            # faiss skips its own k-means if the quantizer already holds one center per list.
            index.quantizer.add(model.fit(vectors).cluster_centers_.astype(np.float32))
        index.train(vectors)
        index.add(vectors)
        recalls = "".join(f"{recall:14.3f}" for recall in measure_recall(index, queries, neighbors))
        print(f"{name:14}{index.invlists.imbalance_factor():10.2f}{recalls}")


if __name__ == "__main__":
    typer.run(main)
