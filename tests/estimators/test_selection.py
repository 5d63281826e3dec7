import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import cluster, datasets, metrics
from sklearn.preprocessing import normalize, scale

from daskmeans import select_n_clusters
from daskmeans.io.opening import open_source
from tests.support.oracles import assert_consistent
from tests.support.selection import compute_bic, make_separated_blobs

X = make_separated_blobs(900, 5, 4, separation=6)


def assert_scores_match(selection, rows, labels, metric="euclidean"):
    """Compare the scores of the recommended candidate with those of its labels."""
    expected = {
        "calinski_harabasz": metrics.calinski_harabasz_score(rows, labels),
        "davies_bouldin": metrics.davies_bouldin_score(rows, labels),
        "silhouette": metrics.silhouette_score(rows, labels, metric=metric),
    } | ({"bic": compute_bic(rows, labels)} if metric == "euclidean" else {})
    index = selection.candidates.tolist().index(selection.n_clusters)
    assert {name: selection.scores[name][index] for name in expected} == pytest.approx(expected, rel=1e-7)
    assert selection.inertia[index] == selection.model.inertia_


def test_each_kind_of_input(convert):
    selection = select_n_clusters(convert(X), [7, 2, 3, 4, 4], random_state=0)
    assert selection.candidates.tolist() == [2, 3, 4, 7]
    assert (selection.model.n_clusters, set(selection.optima.values()), selection.boundary_optima) == (4, {4}, ())
    assert_consistent(selection.model, X)
    assert_scores_match(selection, X, np.asarray(selection.model.labels_))


@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array])
def test_scores_under_cosine_and_standardize(kind):
    selection = select_n_clusters(kind(X), range(2, 7), metric="cosine", random_state=0)
    assert selection.n_clusters == 4
    assert_scores_match(selection, normalize(X), selection.model.labels_, "cosine")
    selection = select_n_clusters(kind(X * [1, 10, 100, 1000, 5]), [3, 9], standardize=True, random_state=0)
    assert_scores_match(selection, scale(X), selection.model.labels_)


def test_weights_count_as_copies_and_omitted_rows_do_not_count():
    rows, weights = X.copy(), np.random.default_rng(0).integers(4, size=len(X))
    rows[::50, 1] = np.nan
    selection = select_n_clusters(rows, [3, 6], sample_weight=weights, nan_policy="omit", random_state=0)
    weights[::50] = 0
    assert_scores_match(selection, X.repeat(weights, axis=0), selection.model.labels_.repeat(weights))


def test_scores_use_the_means_where_the_centers_come_from_a_sample():
    rows = make_separated_blobs(200_000, 3, 3, separation=5)
    selection = select_n_clusters(rows, [5], random_state=0)
    labels = selection.model.labels_
    assert selection.bic[0] == pytest.approx(compute_bic(rows, labels), rel=1e-9)
    assert selection.calinski_harabasz[0] == pytest.approx(metrics.calinski_harabasz_score(rows, labels), rel=1e-9)
    assert selection.davies_bouldin[0] == pytest.approx(metrics.davies_bouldin_score(rows, labels), rel=1e-9)
    assert selection.silhouette[0] == pytest.approx(metrics.silhouette_score(rows[::50], labels[::50]), abs=0.02)


def test_thirty_candidates_share_their_reads():
    rows, reads = make_separated_blobs(400_000, 6, 6), []

    def read_block(index):
        reads.append(index)
        return rows[4000 * index : 4000 * (index + 1)]

    blocks = [da.from_delayed(dask.delayed(read_block)(index), (4000, 6), float) for index in range(100)]
    assert len(open_source(da.concatenate(blocks)).row_chunks[0]) > 1
    with dask.config.set({"daskmeans.memory-limit": "68MB"}):
        selection = select_n_clusters(da.concatenate(blocks), range(1, 31), random_state=0)
    assert selection.n_clusters == 6
    assert 3 * len(blocks) <= len(reads) <= 4 * len(blocks)
    assert selection.model.n_passes_ <= 4


def test_results_are_identical_on_a_cluster(request):
    rows = da.from_array(make_separated_blobs(400_000, 4, 3), chunks=(140_000, 4))
    assert len(open_source(rows).row_chunks[0]) > 1
    expected = select_n_clusters(rows, range(1, 6), random_state=0)
    request.getfixturevalue("client")
    np.testing.assert_equal(select_n_clusters(rows, range(1, 6), random_state=0).scores, expected.scores)


def test_inertia_is_near_that_of_restarts(data_directory):
    rows = np.load(data_directory / "s1.npz")["X"].astype(float)
    selection = select_n_clusters(rows, range(1, 21), random_state=0)
    expected = [cluster.KMeans(count, n_init=5, random_state=0).fit(rows).inertia_ for count in range(1, 21)]
    assert set(selection.optima.values()) == {15}
    np.testing.assert_array_less(selection.inertia / expected, 1.02)


@pytest.mark.parametrize(
    ("load", "standardize", "expected"),
    [(datasets.load_iris, False, 2), (datasets.load_wine, True, 3), (datasets.load_breast_cancer, True, 2)],
)
def test_consensus_overrules_the_bic_on_real_tables(load, standardize, expected):
    selection = select_n_clusters(load().data, range(2, 13), standardize=standardize, random_state=0)
    assert (selection.criterion, selection.n_clusters) == ("consensus", expected)
    assert selection.optima["bic"] > 6
    assert "bic" not in selection.supporting_criteria


def test_consensus_finds_clusters_of_unequal_size(data_directory):
    selection = select_n_clusters(np.load(data_directory / "unbalance.npz")["X"], range(2, 15), random_state=0)
    assert (selection.n_clusters, selection.optima["silhouette"], selection.has_consensus) == (8, 2, True)
    assert "disagree" not in str(selection)


def test_disagreement_is_reported_and_one_criterion_can_decide():
    rows = np.random.default_rng(0).normal(size=(400, 10))
    selection = select_n_clusters(rows, range(2, 16), criterion="davies_bouldin", random_state=0)
    assert selection.n_clusters == selection.optima["davies_bouldin"] != selection.optima["bic"]
    assert not selection.has_consensus
    assert "The criteria disagree" in str(select_n_clusters(rows, range(2, 16), random_state=0))


def test_recommended_model_converges_on_all_rows_and_is_scored_again():
    rows = np.random.default_rng(0).normal(size=(60_000, 6))
    selection = select_n_clusters(rows, [5, 6], tol=1e-5, silhouette_sample_size=100, random_state=0)
    model, index = selection.model, selection.n_clusters - 5
    means = np.array([rows[model.labels_ == label].mean(axis=0) for label in range(model.n_clusters)])
    assert model.n_iter_ > 1
    assert model.cluster_sizes_ @ np.square(means - model.cluster_centers_).sum(axis=1) <= 1e-5 * model.inertia_
    assert selection.inertia[index] == model.inertia_
    assert selection.bic[index] == pytest.approx(compute_bic(rows, model.labels_), rel=1e-9)


def test_one_cluster_has_an_inertia_and_a_bic():
    rows = np.random.default_rng(0).normal(size=(500, 2))
    selection = select_n_clusters(rows, range(1, 5), random_state=0)
    assert selection.n_clusters == 1
    assert selection.inertia[0] == pytest.approx(500 * rows.var(axis=0).sum())
    assert selection.bic[0] == pytest.approx(compute_bic(rows, np.zeros(500, int)))
    assert np.isnan([selection.calinski_harabasz[0], selection.davies_bouldin[0], selection.silhouette[0]]).all()
    assert "bic (lower is better): k=1, at the end of the range" in str(selection)


def test_duplicates_and_as_many_clusters_as_rows():
    selection = select_n_clusters(np.repeat([[0.1], [0.4], [0.9]], 3, axis=0), range(1, 10), random_state=0)
    assert (selection.n_clusters, selection.optima["silhouette"]) == (3, 3)
    np.testing.assert_allclose(selection.inertia[2:], 0, atol=1e-30)


def test_memory_does_not_grow_with_rows_times_clusters():
    rows = np.random.default_rng(0).standard_normal((20_000, 2), np.float32)
    select_n_clusters(rows[:100], [2, 3])  # loads the kernels
    tracemalloc.start()
    select_n_clusters(rows, range(100, 700, 100), random_state=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(rows) * 2100 * 8 / 4


@pytest.mark.parametrize(
    ("rows", "candidates", "parameters", "message"),
    [
        (X, [], {}, "candidates must hold"),
        (X, 5, {}, "candidates must hold"),
        (X, [2, 0], {}, r"'candidates\[1\]' parameter"),
        (X, range(2, 10**12), {}, "candidates sum to"),
        (X, [901], {}, r"n_samples=900 should be >= max\(candidates\)=901"),
        (X, [2], {"criterion": "elbow"}, "'criterion' parameter"),
        (X, [2], {"metric": "kl"}, "'metric' parameter"),
        (X, [2], {"sample_weight": 1 / 900}, "sample_weight sums to 1,"),
        (X, [1], {"criterion": "silhouette"}, "undefined for all candidates"),
        (sp.csr_array((1000, 500_000)), range(1, 101), {}, r"sum\(candidates\)=5050 times 500000 features"),
    ],
)
def test_bad_input(rows, candidates, parameters, message):
    with pytest.raises(ValueError, match=message):
        select_n_clusters(rows, candidates, **parameters)
