import dask
import dask.array as da
import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from daskmeans import KMeans, XMeans
from daskmeans.io.opening import open_source
from tests.support.oracles import assert_consistent
from tests.support.selection import compute_bic, make_separated_blobs

X = make_separated_blobs(1500, 6, 5)
REASON = "scikit-learn's KMeans fails too: repeated rows change the random draws"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [XMeans(max_clusters=8)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": REASON for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("name", "expected"), [("s1", 15), ("unbalance", 8), ("a3", 50)])
def test_finds_the_published_counts(data_directory, name, expected):
    rows = np.load(data_directory / f"{name}.npz")["X"]
    assert [XMeans(random_state=seed).fit(rows).n_clusters_ for seed in range(5)] == [expected] * 5


@pytest.mark.parametrize("min_clusters", [1, 2, 5])
@pytest.mark.parametrize("shape", [(200, 1), (1000, 2), (200_000, 2), (30_000, 200)])
def test_stays_at_the_minimum_on_one_gaussian(shape, min_clusters):
    rows = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert XMeans(min_clusters, 12, random_state=0).fit(rows).n_clusters_ == min_clusters


def test_each_kind_of_input(convert):
    model = XMeans(max_clusters=12, random_state=0).fit(convert(X))
    assert (model.n_clusters_, model.reached_max_clusters_) == (5, False)
    assert_consistent(model, X)
    assert model.bic_ == pytest.approx(compute_bic(X, np.asarray(model.labels_)))


def test_streamed_rows_with_a_rare_distant_cluster():
    rows = make_separated_blobs(1_000_000, 4, 4)
    rows[600_000:600_020] -= 150 + rows[600_000]
    array = da.from_array(rows, chunks=(50_000, 4), name=False)
    assert len(open_source(array).row_chunks[0]) > 1
    with dask.config.set({"daskmeans.memory-limit": "40MB"}):
        model = XMeans(max_clusters=12, random_state=0).fit(array)
    assert sorted(model.cluster_sizes_) == [20, 249_980, 250_000, 250_000, 250_000]
    assert model.n_passes_ < 4.1


def test_sampling_noise_in_many_dimensions_is_not_structure():
    rows = make_separated_blobs(20_000, 600, 3).astype(np.float32)
    assert XMeans(max_clusters=16, random_state=0).fit(rows).n_clusters_ == 3


@pytest.mark.parametrize("copies", [5, 100_000])
def test_duplicates_give_one_cluster_per_distinct_row(copies):
    model = XMeans(max_clusters=10, random_state=0).fit(np.repeat([[0.1], [0.4], [0.9]], copies, axis=0))
    np.testing.assert_allclose(np.sort(model.cluster_centers_.ravel()), [0.1, 0.4, 0.9])
    assert np.isfinite(model.bic_)


def test_identical_rows_stay_at_the_minimum():
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        assert XMeans(random_state=0).fit(np.full((50, 2), 0.3)).n_clusters_ == 2


def test_weights_count_as_copies():
    weights = np.random.default_rng(0).integers(4, size=len(X)) * (np.arange(len(X)) >= 300)
    model = XMeans(max_clusters=12, random_state=0).fit(X, sample_weight=weights)
    assert model.n_clusters_ == 4
    assert model.bic_ == pytest.approx(compute_bic(X.repeat(weights, axis=0), model.labels_.repeat(weights)))


def test_cosine_ignores_lengths_and_standardize_ignores_units():
    lengths = np.random.default_rng(0).lognormal(size=(len(X), 1))
    assert XMeans(metric="cosine", random_state=0).fit(X * lengths).n_clusters_ == 5
    rows = make_separated_blobs(1500, 4, 4) * [1, 10, 100, 1000]
    assert XMeans(standardize=True, random_state=0).fit(rows).n_clusters_ == 4


def test_reaching_the_upper_limit_is_reported_and_saved(tmp_path):
    with pytest.warns(ConvergenceWarning, match="max_clusters=4"):
        model = XMeans(max_clusters=4, random_state=0).fit(X)
    model.save(tmp_path / "model.npz")
    loaded = KMeans.load(tmp_path / "model.npz")
    assert (type(loaded), loaded.n_clusters_, loaded.reached_max_clusters_) == (XMeans, 4, True)
    np.testing.assert_array_equal(loaded.predict(X), model.labels_)


@pytest.mark.parametrize(
    ("parameters", "weight", "message"),
    [
        ({"min_clusters": 0}, None, "'min_clusters' parameter"),
        ({"min_clusters": 5, "max_clusters": 4}, None, "'max_clusters' parameter must be an integer of at least 5"),
        ({"min_clusters": 2000, "max_clusters": 2000}, None, "n_samples=1500 should be >= min_clusters=2000"),
        ({"metric": "kl"}, None, "'metric' parameter"),
        ({}, 1 / len(X), "sample_weight sums to 1,"),
    ],
)
def test_bad_input(parameters, weight, message):
    with pytest.raises(ValueError, match=message):
        XMeans(**parameters).fit(X, sample_weight=weight)
