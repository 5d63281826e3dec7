import numpy as np
import pyarrow.parquet as pq


def test_deduplicate_embeddings(run_example):
    (pair_percentage,), (removed_count, duplicate_count), (lost_count,) = run_example(
        "deduplicate_embeddings", "--document-count", "3000", "--cluster-count", "40"
    )
    assert pair_percentage < 5
    assert removed_count >= 0.97 * duplicate_count > 0
    assert lost_count == 0
    assert pq.read_metadata("output/duplicates.parquet").num_rows == removed_count


def test_faiss_index(run_example):
    reference, bounded, unbounded = np.array(
        run_example("faiss_index", "--vector-count", "5000", "--list-count", "100")[1:]
    )
    assert bounded[0] < min(reference[0], unbounded[0])
    assert (np.diff(bounded[1:]) > 0).all()
    assert (bounded[1:] > reference[1:] - 0.03).all()
