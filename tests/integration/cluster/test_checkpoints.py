"""A fit resumes from every saved state with the same result, and never overwrites a file that is not its own."""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest
import scipy.sparse
import zarr

from daskmeans import KMeans
from daskmeans.estimators import resume
from tests.support.faults import assert_identical
from tests.support.workload import CHUNK_ROWS, FEATURE_COUNT, PARAMETERS


@pytest.fixture
def saved_states(monkeypatch):
    """The content of the checkpoint after each save."""
    states, write_archive = [], resume.write_archive

    def write_and_record(path, *arguments):
        write_archive(path, *arguments)
        with open(path, "rb") as file:  # noqa: PTH123
            states.append(file.read())

    monkeypatch.setattr(resume, "write_archive", write_and_record)
    return states


def fit_until_interrupted(X, checkpoint, save_count, sample_weight=None, **parameters):
    write_archive, counter = resume.write_archive, itertools.count(1)

    def write_and_interrupt(*arguments):
        write_archive(*arguments)
        if next(counter) == save_count:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resume, "write_archive", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            KMeans(**PARAMETERS | parameters, checkpoint=checkpoint).fit(X, sample_weight=sample_weight)


@pytest.mark.parametrize("algorithm", ["lloyd", "auto"])
@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("store", {"n_clusters": 3}),  # few enough for "auto" to draw a sample
        ("store", {"standardize": True, "n_init": 2, "init": "random"}),
        ("store", {"init": np.arange(36.0).reshape(6, 6) ** 2}),
        ("weighted", {"init": "k-means++", "metric": "cosine"}),
        ("sparse", {"init": "random-partition", "n_init": 2}),
        ("small", {"standardize": True}),
    ],
)
def test_resume_from_every_state(rows, store_path, tmp_path, saved_states, algorithm, kind, parameters):
    X = {"sparse": scipy.sparse.csr_array(rows * (rows > 1)), "small": rows[:500]}.get(kind, store_path)
    weights = np.abs(rows[:, 0]) if kind == "weighted" else None
    parameters, path = PARAMETERS | parameters | {"algorithm": algorithm}, tmp_path / "checkpoint.npz"
    expected = KMeans(**parameters).fit(X, sample_weight=weights)
    expected.labels_ = np.asarray(expected.labels_)
    assert_identical(KMeans(**parameters, checkpoint=path).fit(X, sample_weight=weights), expected)
    assert len(saved_states) > 1
    for state in list(saved_states):
        path.write_bytes(state)
        assert_identical(KMeans(**parameters, checkpoint=path).fit(X, sample_weight=weights), expected)


def test_hartigan_resumes_from_every_state(rows, tmp_path, saved_states):
    X, parameters = rows[:3000], {"n_clusters": 40, "algorithm": "hartigan", "init": "random", "n_init": 1}
    model = KMeans(**parameters, random_state=0, max_iter=5, checkpoint=tmp_path / "checkpoint.npz")
    expected = KMeans(**model.get_params() | {"checkpoint": None}).fit(X)
    assert_identical(model.fit(X), expected)
    assert sum(b"hartigan/sweeps/" in state for state in saved_states) >= 2
    for state in list(saved_states):
        model.checkpoint.write_bytes(state)
        assert_identical(model.fit(X), expected)


@pytest.mark.parametrize("random_state", [None, np.random.default_rng(0)])
def test_resume_without_an_integer_seed(store_path, tmp_path, saved_states, random_state):
    model = KMeans(**PARAMETERS | {"random_state": random_state}, checkpoint=tmp_path / "checkpoint.npz")
    expected = KMeans(**model.get_params()).fit(store_path)
    model.checkpoint.write_bytes(saved_states[2])
    assert_identical(model.fit(store_path), expected)


@pytest.mark.usefixtures("streamed")
def test_resume_repeats_no_pass(faulty_array, faults, tmp_path):
    fit_until_interrupted(faulty_array, tmp_path / "checkpoint.npz", 5)
    model = KMeans(**PARAMETERS, checkpoint=tmp_path / "checkpoint.npz").fit(faulty_array)
    assert faults.count_reads()[1] == model.n_passes_


@pytest.mark.parametrize("algorithm", ["lloyd", "auto"])
def test_fit_on_threads_resumes_on_a_cluster(store_path, tmp_path, fit_undisturbed, request, algorithm):
    fit_until_interrupted(store_path, tmp_path / "checkpoint.npz", 2, algorithm=algorithm)
    moved_path = shutil.copytree(store_path, tmp_path / "moved.zarr")
    request.getfixturevalue("client")
    model = KMeans(**PARAMETERS | {"algorithm": algorithm}, checkpoint=tmp_path / "checkpoint.npz").fit(moved_path)
    assert_identical(model, fit_undisturbed(algorithm=algorithm))


def test_checkpoint_in_s3(store_path, s3_bucket, s3_filesystem, fit_undisturbed):
    url = f"{s3_bucket}/jobs/checkpoint.npz"
    fit_until_interrupted(store_path, url, 4)
    with pytest.raises(ValueError, match="tol was 0 and is 1"):
        KMeans(**PARAMETERS | {"tol": 1}, checkpoint=url).fit(store_path)
    assert_identical(KMeans(**PARAMETERS, checkpoint=url).fit(store_path), fit_undisturbed())
    assert s3_filesystem.find(s3_bucket) == [url.removeprefix("s3://")]


@pytest.mark.parametrize(
    ("parameters", "difference"),
    [
        ({"n_clusters": 7}, "n_clusters was 6 and is 7. Delete"),
        ({"random_state": None}, "random_state was 0 and is None"),
        ({"standardize": True, "init": "random"}, "init was .* and is 'random'; standardize was False and is True"),
    ],
)
def test_other_parameters_are_refused(store_path, tmp_path, parameters, difference):
    fit_until_interrupted(store_path, path := tmp_path / "checkpoint.npz", 3)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=difference):
        KMeans(**PARAMETERS | parameters, checkpoint=path).fit(store_path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(("algorithm", "row_count"), [("lloyd", 500), ("auto", 500), ("auto", None), ("hartigan", 500)])
@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("shape", r"shape of X was \[\d+, 6\] and is \[400, 6\]"),
        ("dtype", "dtype of X was 'float64' and is 'float32'"),
        ("one value", "values of X or sample_weight differ"),
        ("one weight", "values of X or sample_weight differ"),
    ],
)
def test_other_data_are_refused(rows, tmp_path, algorithm, row_count, change, difference):
    def write_store(values):
        return zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(CHUNK_ROWS, FEATURE_COUNT), overwrite=True)

    values, path = rows[:row_count].copy(), tmp_path / "checkpoint.npz"
    weights, model = np.ones(len(values)), KMeans(**PARAMETERS | {"algorithm": algorithm}, checkpoint=path)
    model.fit(write_store(values), sample_weight=weights)
    content = path.read_bytes()
    if change == "shape":
        values, weights = values[:400], weights[:400]
    elif change == "dtype":
        values = values.astype(np.float32)
    else:
        (values if change == "one value" else weights)[123] += 1
    with pytest.raises(ValueError, match=difference):
        model.fit(write_store(values), sample_weight=weights)
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["model.npz", "rows.npy", "arrays.npz", "empty", "truncated.npz"])
def test_foreign_file_is_not_overwritten(rows, tmp_path, name):
    np.save(tmp_path / "rows.npy", rows)
    np.savez(tmp_path / "arrays.npz", rows=rows)
    (tmp_path / "empty").touch()
    KMeans(**PARAMETERS, checkpoint=tmp_path / "truncated.npz").fit(rows).save(tmp_path / "model.npz")
    os.truncate(tmp_path / "truncated.npz", 500)
    content = (tmp_path / name).read_bytes()
    with pytest.raises(ValueError, match=f"{name} is not a valid daskmeans checkpoint"):
        KMeans(**PARAMETERS, checkpoint=tmp_path / name).fit(tmp_path / "rows.npy")
    assert (tmp_path / name).read_bytes() == content


@pytest.mark.parametrize("name", ["", "zarr.json/checkpoint.npz"])
@pytest.mark.usefixtures("streamed")
def test_unusable_path_fails_before_any_read(faulty_array, faults, store_path, name):
    with pytest.raises(ValueError, match=r"rows\.zarr"):
        KMeans(**PARAMETERS, checkpoint=store_path / name).fit(faulty_array)
    assert not faults.list_reads()


def test_full_disk_leaves_the_earlier_checkpoint(store_path, tmp_path, fit_undisturbed, monkeypatch):
    fit_until_interrupted(store_path, path := tmp_path / "checkpoint.npz", 4)
    content, model = path.read_bytes(), KMeans(**PARAMETERS, checkpoint=path)

    def write_part(file, *_, **__):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("numpy.lib.format.write_array", write_part)
        with pytest.raises(OSError, match=r"checkpoint\.npz: No space left"):
            model.fit(store_path)
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]
    assert_identical(model.fit(store_path), fit_undisturbed())
