"""Remove near-duplicate documents from Parquet shards, comparing embeddings only within their cluster."""

import tempfile
from pathlib import Path

import dask
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import typer

from daskmeans import KMeans

DIMENSION_COUNT, TOPIC_COUNT, SHARD_COUNT, DUPLICATE_SHARE = 128, 40, 12, 0.2


def write_shards(directory: Path, document_count: int) -> np.ndarray:
    """Write synthetic embeddings, some of them noisy copies of others. Return the original of each document."""
    generator = np.random.default_rng(0)
    original_count = round(document_count * (1 - DUPLICATE_SHARE))
    topics = generator.standard_normal((TOPIC_COUNT, DIMENSION_COUNT), np.float32)
    vectors = topics[generator.integers(TOPIC_COUNT, size=original_count)]
    vectors += generator.standard_normal(vectors.shape, np.float32)
    copies = generator.integers(original_count, size=document_count - original_count)
    originals = generator.permutation(np.r_[:original_count, copies])
    vectors = vectors[originals] + 0.15 * generator.standard_normal((document_count, DIMENSION_COUNT), np.float32)
    directory.mkdir()
    for index, ids in enumerate(np.array_split(np.arange(document_count), SHARD_COUNT)):
        embeddings = pa.FixedSizeListArray.from_arrays(vectors[ids].ravel(), DIMENSION_COUNT)
        pq.write_table(pa.table({"document_id": ids, "embedding": embeddings}), directory / f"part-{index}.parquet")
    return originals


def find_duplicates(cluster_directory: Path, min_similarity: float) -> np.ndarray:
    """Return the documents of one cluster that resemble a document nearer to its center."""
    cluster = pq.read_table(cluster_directory)  # sorted by distance
    vectors = np.stack(cluster["embedding"].to_numpy())
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    is_duplicate = np.tril(vectors @ vectors.T >= min_similarity, -1).any(axis=1)
    return cluster["document_id"].to_numpy()[is_duplicate]


def main(
    document_count: int = 100_000,
    cluster_count: int = 200,
    min_similarity: float = 0.95,
    output_directory: Path = Path("output"),
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory) as directory:
        shards, clusters = Path(directory, "shards"), Path(directory, "clusters.parquet")
        originals = write_shards(shards, document_count)

        model = KMeans(cluster_count, metric="cosine", random_state=0).fit(shards)
        model.write_labels(shards, clusters, keep_columns=["document_id", "embedding"], partition_by_label=True)
        tasks = [dask.delayed(find_duplicates)(path, min_similarity) for path in clusters.glob("label=*")]
        duplicates = np.sort(np.concatenate(dask.compute(*tasks)))
    pq.write_table(pa.table({"document_id": duplicates}), output_directory / "duplicates.parquet")

    original_count = len(np.unique(originals))
    lost_count = original_count - len(np.unique(np.delete(originals, duplicates)))
    pair_share = np.sum(np.square(model.cluster_sizes_ / document_count))
    print(f"Compared {pair_share:.2%} of all pairs")
    print(f"Removed {len(duplicates) - lost_count:,} of {document_count - original_count:,} duplicates")
    print(f"Lost {lost_count:,} distinct documents")


if __name__ == "__main__":
    typer.run(main)
