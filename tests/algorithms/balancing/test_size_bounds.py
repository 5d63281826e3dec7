import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from typer.testing import CliRunner

from daskmeans import KMeans
from daskmeans.algorithms.balancing import streaming
from daskmeans.algorithms.balancing.sample import BoundedSample
from daskmeans.algorithms.balancing.sizes import SizeBounds
from daskmeans.algorithms.balancing.transport import Duals
from daskmeans.algorithms.checkpoint import Checkpoint
from daskmeans.assignment.centers import Centers
from daskmeans.assignment.metrics import Euclidean
from daskmeans.cli import application
from daskmeans.rows import RowSet
from tests.support.faults import Faults, open_faulty_array
from tests.support.oracles import compute_costs, make_blobs

ROW_COUNT = 6000
BLOBS = make_blobs(ROW_COUNT, 4, 5, spread=2)[0]
EQUAL_SIZES = {"n_clusters": 8, "min_cluster_size": 750, "max_cluster_size": 750, "random_state": 0}
DATA = {
    "blobs": BLOBS,
    "sorted": BLOBS[BLOBS[:, 0].argsort()],
    "all equal": np.ones_like(BLOBS),
    "mostly equal": np.where(np.arange(ROW_COUNT)[:, None] < 4000, BLOBS[0], BLOBS),
    "four values": (BLOBS[:, :2] > 0).astype(np.uint8),
    "distant groups": BLOBS + 1e4 * (np.arange(ROW_COUNT)[:, None] < 2990),
    "outliers": BLOBS * np.where(np.arange(ROW_COUNT)[:, None] < 3, 1e4, 1),
}


def assert_bounded(model, X, weights=None):
    """Check that the labels meet the bounds, and that the attributes describe them."""
    labels, weights = np.asarray(model.labels_), np.ones(len(X)) if weights is None else weights
    X, weights, labels = X[labels >= 0], weights[labels >= 0], labels[labels >= 0]
    sizes, scale = np.bincount(labels, minlength=model.n_clusters), 1 if model.scale_ is None else model.scale_
    assert (model.min_cluster_size or 0) <= sizes.min() <= sizes.max() <= (model.max_cluster_size or len(X))
    np.testing.assert_array_equal(model.cluster_sizes_, sizes)
    np.testing.assert_allclose(model.cluster_weights_, np.bincount(labels, weights, model.n_clusters), atol=1e-9)
    costs = compute_costs(X / scale, model.cluster_centers_ / scale, model.metric)
    np.testing.assert_allclose(model.inertia_, weights @ costs[np.arange(len(X)), labels], rtol=1e-9)


def assert_same_result(model, expected):
    for name in ("cluster_centers_", "cluster_offsets_", "labels_", "inertia_", "n_iter_"):
        np.testing.assert_array_equal(getattr(model, name), getattr(expected, name))


@pytest.mark.usefixtures("_each_method")
@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize(("min_size", "max_size"), [(750, 750), (700, None), (None, 800)])
def test_bounds_hold_exactly(name, min_size, max_size):
    model = KMeans(8, min_cluster_size=min_size, max_cluster_size=max_size, random_state=0).fit(DATA[name])
    assert_bounded(model, DATA[name])
    assert len(model.moved_rows_) < ROW_COUNT / 5


@pytest.mark.usefixtures("_each_method")
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "parameters",
    [
        {"metric": "cosine"},
        {"metric": "kl"},
        {"standardize": True},
        {"algorithm": "lloyd", "max_iter": 2},
        {"init": np.abs(BLOBS[:8]), "tol": 0, "max_iter": 20},
    ],
)
def test_predictions_use_the_offsets(parameters, is_sparse):
    X = np.where(np.abs(BLOBS) > [0, 1, 1, 1], np.abs(BLOBS), 0)
    convert = sparse.csr_array if is_sparse else np.asarray
    model = KMeans(**EQUAL_SIZES, **parameters).fit(convert(X))
    assert_bounded(model, X)
    scale = 1 if model.scale_ is None else model.scale_
    costs = compute_costs(X / scale, model.cluster_centers_ / scale, model.metric)
    scores = costs + model.cluster_offsets_
    labels, distances = model.assign(convert(X), n_nearest=3)
    np.testing.assert_allclose(np.take_along_axis(scores, labels, axis=1), np.sort(scores)[:, :3], atol=1e-9)
    squares = distances ** (2 if model.metric == "euclidean" else 1)
    np.testing.assert_allclose(squares, np.take_along_axis(costs, labels, axis=1), atol=1e-9)
    np.testing.assert_array_equal(model.predict(convert(X)), labels[:, 0])
    assert (labels[:, 0] != model.labels_).mean() < 0.02


@pytest.mark.usefixtures("_each_method")
def test_bounds_count_rows_of_any_weight_but_not_omitted_rows():
    rng = np.random.default_rng(0)
    X, weights = BLOBS.copy(), rng.exponential(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.7)
    X[::5, 1] = np.nan
    model = KMeans(8, min_cluster_size=600, max_cluster_size=600, nan_policy="omit", random_state=0)
    assert_bounded(model.fit(X, sample_weight=weights), X, weights)
    assert model.n_omitted_ == (model.labels_ == -1).sum() == 1200


@pytest.mark.usefixtures("_small_samples")
def test_forced_moves_meet_the_bounds(monkeypatch):
    monkeypatch.setattr(streaming, "_MAX_CORRECTION_PASSES", 1)
    model = KMeans(**EQUAL_SIZES).fit(DATA["mostly equal"])
    assert_bounded(model, DATA["mostly equal"])
    assert len(model.moved_rows_) > ROW_COUNT / 100


@pytest.mark.usefixtures("_small_samples")
def test_passes_with_few_boundary_rows_for_each_pair_of_clusters():
    assert_bounded(KMeans(60, min_cluster_size=100, max_iter=3, random_state=0).fit(BLOBS), BLOBS)


@pytest.mark.parametrize("algorithm", ["auto", "lloyd"])
def test_bounds_that_are_met_change_nothing(algorithm):
    expected = KMeans(5, algorithm=algorithm, random_state=0).fit(BLOBS)
    bounds = {"min_cluster_size": expected.cluster_sizes_.min(), "max_cluster_size": expected.cluster_sizes_.max()}
    model = KMeans(5, algorithm=algorithm, random_state=0, **bounds).fit(BLOBS)
    assert_same_result(model, expected)
    assert (model.n_passes_, model.cluster_offsets_) == (expected.n_passes_, None)


def test_clusters_that_the_bounds_empty_are_relocated():
    X = np.concatenate([BLOBS[:600], np.full((1, 4), 50.0)])
    init = np.concatenate([BLOBS[:3], X[-1:], X[-1:] + 100])
    sample = BoundedSample(RowSet(np.arange(601), X, np.ones(601)), 601, SizeBounds(0, 200), Euclidean(), 5)
    solution = sample.assign(Centers(init, Euclidean()), Duals(np.zeros(5)))
    assert solution.clustering.statistics.sizes[-1] == 0
    assert sample.run_lloyd(solution, 5, 1.0).clustering.statistics.sizes.all()


def test_many_small_clusters_across_gaps():
    X = make_blobs(1200, 3, 10, spread=20)[0]
    model = KMeans(200, min_cluster_size=6, max_cluster_size=6, random_state=0).fit(X)
    assert_bounded(model, X)
    costs = np.repeat(compute_costs(X, model.cluster_centers_), 6, axis=1)
    assert model.inertia_ == pytest.approx(costs[linear_sum_assignment(costs)].sum(), rel=1e-6)


def test_one_row_per_cluster():
    model = KMeans(12, max_cluster_size=1, random_state=0).fit(np.arange(12)[:, None] // 3)
    assert sorted(model.labels_) == list(range(12))
    assert model.inertia_ == 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"min_cluster_size": 858}, "min_cluster_size=858 is infeasible .* at most 857, .* at least 858"),
        ({"max_cluster_size": 857}, "max_cluster_size=857 is infeasible .* at most 857, .* at least 858"),
        ({"min_cluster_size": 9, "max_cluster_size": 8}, "min_cluster_size=9 exceeds max_cluster_size=8"),
        ({"min_cluster_size": -1}, "min_cluster_size must be None or an integer of at least 0"),
        ({"max_cluster_size": 0.5}, "max_cluster_size must be None or an integer of at least 1"),
        ({"max_cluster_size": 900, "algorithm": "hartigan"}, "hartigan"),
    ],
)
def test_invalid_bounds_are_refused_before_the_first_read(tmp_path, parameters, message):
    zarr.create_array(tmp_path / "rows.zarr", data=BLOBS, chunks=(1000, 4))
    faults = Faults(tmp_path / "faults")
    with pytest.raises(ValueError, match=message):
        KMeans(7, **parameters).fit(open_faulty_array(tmp_path / "rows.zarr", faults))
    assert not faults.list_reads()


def test_omitted_rows_can_make_bounds_infeasible():
    X = np.ma.masked_array(BLOBS, np.broadcast_to(np.arange(ROW_COUNT)[:, None] < 8, BLOBS.shape))
    with pytest.raises(ValueError, match=r"n_samples=5992 \(after omitting 8\).* at most 749"):
        KMeans(8, min_cluster_size=750).fit(X)
    assert (KMeans(8, max_cluster_size=749).fit(X).cluster_sizes_ == 749).all()


def test_partial_fit_refuses_bounds():
    with pytest.raises(ValueError, match="cannot keep min_cluster_size"):
        KMeans(**EQUAL_SIZES).partial_fit(BLOBS)


@pytest.mark.usefixtures("_each_method")
def test_schedulers_agree(client, monkeypatch):
    monkeypatch.setattr("daskmeans.io.arrays.dask_graph.BLOCK_BYTES", 1000 * 4 * 8)
    X = da.from_array(BLOBS, chunks=(1000, 4))
    model = KMeans(**EQUAL_SIZES, tol=1e-3).fit(X)
    assert model.labels_.numblocks == (6,)
    assert_bounded(model, BLOBS)
    with dask.config.set(scheduler="threads"):
        assert_same_result(model, KMeans(**EQUAL_SIZES, tol=1e-3).fit(X))


@pytest.mark.usefixtures("_each_method")
def test_resuming_after_any_save_gives_the_same_result(tmp_path, monkeypatch):
    X, parameters = DATA["mostly equal"], EQUAL_SIZES | {"n_init": 2, "max_iter": 2}
    expected, save, resume_count = KMeans(**parameters).fit(X), Checkpoint.save, 0
    saved_states = set()

    def save_and_interrupt(checkpoint, **arrays):
        save(checkpoint, **arrays)
        state = checkpoint._prefix, b"".join(np.asarray(array).tobytes() for array in arrays.values())
        if checkpoint._write is not None and state not in saved_states:
            saved_states.add(state)
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)
    while True:
        try:
            model = KMeans(**parameters, checkpoint=tmp_path / "checkpoint.npz").fit(X)
            break
        except KeyboardInterrupt:
            resume_count += 1
    assert resume_count >= 3
    assert_same_result(model, expected)


@pytest.mark.usefixtures("_each_method")
def test_saved_model_writes_the_bounded_labels_of_its_training_rows(tmp_path):
    X = DATA["mostly equal"]
    fitted = KMeans(**EQUAL_SIZES).fit(X)
    fitted.save(tmp_path / "model.npz")
    assert np.load(tmp_path / "model.npz")["format_version"] == 2
    for model in (KMeans.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fitted))):
        assert model.get_params() == fitted.get_params()
        np.testing.assert_array_equal(model.predict(BLOBS), fitted.predict(BLOBS))
        for rows, expected in (X.copy(), fitted.labels_), (X + 0.1, fitted.predict(X + 0.1)):
            model.write_labels(rows, tmp_path / "labels.npy", overwrite=True)
            np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), expected)
        assert np.bincount(fitted.labels_[model.sample_clusters(X, 700)]).tolist() == [700] * 8
        assert (fitted.labels_[model.find_exemplars(X)[0]] == np.arange(8)[:, None]).all()


@pytest.mark.parametrize("options", ["", "--distances", "--n-nearest 2", "--partition-by-label"])
def test_command_writes_bounded_labels(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("rows.zarr", data=DATA["mostly equal"], chunks=(1000, 4))
    command = f"fit rows.zarr -k 8 --min-cluster-size 750 --max-cluster-size 750 --labels labels.parquet {options}"
    result = CliRunner().invoke(application, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    labels = np.vstack(pd.read_parquet("labels.parquet").filter(like="label").iloc[:, 0].to_numpy())[:, 0]
    assert np.bincount(labels.astype(int)).tolist() == [750] * 8


def test_dask_frame_gets_bounded_labels():
    frame = dd.from_pandas(pd.DataFrame(DATA["mostly equal"], columns=list("abcd")), npartitions=3)
    frame = frame.clear_divisions().map_partitions(lambda part: part[part.index // 2000 != 1])  # an empty partition
    model = KMeans(8, max_cluster_size=500, random_state=0).fit(frame)
    assert_bounded(model, frame.compute().to_numpy())
    np.testing.assert_array_equal(frame.assign(label=model.labels_).compute()["label"], model.labels_)


def test_shuffled_dask_frame_must_be_persisted():
    table = pd.DataFrame(BLOBS, columns=list("abcd"))
    frame = dd.from_pandas(table, npartitions=3).shuffle("a", shuffle_method="tasks")
    with pytest.raises(ValueError, match=r"shuffle.*X\.persist\(\)"):
        KMeans(**EQUAL_SIZES).fit(frame + 1)
    frame = frame.persist()
    model = KMeans(**EQUAL_SIZES).fit(frame)
    labeled = frame.assign(label=model.labels_).compute()
    assert labeled["label"].value_counts().tolist() == [750] * 8
    assert (model.predict(labeled[list("abcd")]) != labeled["label"]).sum() <= 8
