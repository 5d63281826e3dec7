"""Interrupted writes and refused destinations leave every file as it was."""

import errno
import os
import subprocess
import sys
from itertools import groupby

import dask.array as da
import fsspec
import h5py
import numpy as np
import pytest
import zarr

from daskmeans import open_array, write_array
from daskmeans.io.atomic import open_atomic
from daskmeans.io.writers.output import Output
from daskmeans.io.writing import check_destination, check_disjoint

LABELS = np.arange(40, dtype=np.int32)
POINTS = np.arange(80.0).reshape(40, 2)
NAMES = ["a.zarr", "a.zarr/group/labels", "a.h5", "a.h5/labels", "a.nc", "a.npy", "a.parquet", "a.csv"]


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def make_failing_labels(error):
    def fail_on_last_block(block):
        if block[-1] == LABELS[-1]:
            raise error
        return block

    return da.from_array(LABELS, chunks=10).map_blocks(fail_on_last_block, meta=LABELS[:0])


def test_open_atomic_keeps_the_file_when_the_disk_is_full(tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.npz").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space"), open_atomic(tmp_path / "model.npz") as file:
        file.write(b"new")
    assert read_tree(tmp_path) == {tmp_path / "model.npz": b"old"}


def test_open_atomic_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with open_atomic(link) as file:
        file.write(b"new")
    assert (target.read_bytes(), target.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o600, True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_interrupted_write_changes_nothing(tmp_path, name, error):
    with pytest.raises(error):
        write_array(make_failing_labels(error), tmp_path / name)
    assert read_tree(tmp_path) == {}
    write_array(LABELS[::-1], tmp_path / name)
    before = read_tree(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite"):
        write_array(LABELS, tmp_path / name)
    with pytest.raises(error):
        write_array(make_failing_labels(error), tmp_path / name, overwrite=True)
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("name", ["a.zarr", "a.h5/labels"])
def test_killed_write_changes_no_visible_file(tmp_path, name):
    write_array(LABELS, tmp_path / name)
    before = read_tree(tmp_path)
    script = (
        "import os, sys, dask.array, daskmeans\n"
        "labels = dask.array.ones(9, chunks=3).map_blocks(lambda block: os._exit(9), meta=dask.array.ones(0))\n"
        "daskmeans.write_array(labels, sys.argv[1], overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / name]).returncode == 9
    assert {path: data for path, data in read_tree(tmp_path).items() if ".partial" not in str(path)} == before


def test_failed_publication_in_s3_restores_the_earlier_output(s3_bucket, monkeypatch):
    url, filesystem = f"{s3_bucket}/labels.zarr", fsspec.filesystem("s3")
    write_array(LABELS, url)
    before = filesystem.find(s3_bucket)
    copy, published = filesystem.copy, []

    def fail_on_new_metadata(sources, targets):
        if ".partial" in sources[0]:
            if targets[0].endswith("zarr.json"):
                raise ConnectionError
            published.append(filesystem.exists(f"{url}/zarr.json"))
        copy(sources, targets)

    monkeypatch.setattr(filesystem, "copy", fail_on_new_metadata)
    with pytest.raises(ConnectionError):
        write_array(LABELS + 1, url, overwrite=True)
    assert published == [False]
    assert filesystem.find(s3_bucket) == before
    np.testing.assert_array_equal(zarr.open_array(url, mode="r")[...], LABELS)


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr/group/labels"])
def test_s3_output_is_absent_or_complete_after_every_request(s3_bucket, monkeypatch, name):
    url, filesystem, states = f"{s3_bucket}/{name}", fsspec.filesystem("s3"), []
    monkeypatch.setattr("daskmeans.io.writers.zarr.CHUNK_BYTES", LABELS.nbytes // 2)
    copy_file, remove = filesystem.cp_file, filesystem.rm

    def record_state():
        filesystem.invalidate_cache()
        try:
            states.append(open_array(url).compute().tolist())
        except OSError, ValueError:
            states.append(None)

    def copy_singly(sources, targets):
        for source, target in zip(sources, targets, strict=True):
            copy_file(source, target)
            record_state()

    def remove_singly(paths):
        for path in paths:
            remove(path)
            record_state()

    monkeypatch.setattr(filesystem, "copy", copy_singly)
    monkeypatch.setattr(filesystem, "rm", remove_singly)
    write_array(LABELS + 1, url)
    write_array(LABELS + 2, url, overwrite=True)
    assert [state for state, _ in groupby(states)] == [None, (LABELS + 1).tolist(), None, (LABELS + 2).tolist()]


def test_chunks_on_an_unshared_file_system_are_detected(client):
    with pytest.raises(OSError, match="not visible to the client"):
        write_array(da.from_array(LABELS), "memory://unshared/labels.zarr")


def test_concurrent_change_of_an_hdf5_file_is_kept(tmp_path):
    path = tmp_path / "data.h5"
    write_array(POINTS, path / "points")

    def add_dataset(block):
        with h5py.File(path, "r+") as file:
            file["other"] = block
        return block

    with pytest.raises(OSError, match="changed the file"):
        write_array(da.from_array(LABELS).map_blocks(add_dataset, meta=LABELS[:0]), path / "labels")
    with h5py.File(path) as file:
        assert set(file) == {"points", "other"}


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "points.zarr", "points.npy", "group.zarr/nested/points", "data.h5/nested/points", "part-1.h5/x":
        write_array(POINTS, name)
    for name in "photos.zarr", "photos.csv":
        (tmp_path / name).mkdir()
        (tmp_path / name / "holiday.jpg").touch()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "link.npy").symlink_to("points.npy")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("photos.zarr", "not a Zarr store"),
        ("photos.csv", "not a regular file"),
        ("group.zarr", "holds other arrays"),
        ("data.h5", "holds other arrays"),
        ("group.zarr/nested", "is a group"),
        ("data.h5/nested", "is a group"),
        ("points.zarr/labels", "is an array"),
        ("data.h5/nested/points/labels", "is an array"),
        ("group.zarr/zarr.json", "array name"),
        ("notes.txt/labels.csv", "Not a directory"),
        ("labels.xlsx", "format"),
        ("cells.zarr.zip", "format"),
        ("cells.h5ad", "existing"),
        ("labels.npy/name", "one unnamed array"),
    ],
)
def test_overwrite_refuses(lake, name, message):
    before = read_tree(lake)
    with pytest.raises((OSError, ValueError), match=message):
        write_array(LABELS, name, overwrite=True)
    assert read_tree(lake) == before


@pytest.mark.parametrize(
    ("open_input", "name"),
    [
        (lambda: open_array("points.zarr"), "./points.zarr/"),
        (lambda: da.from_zarr("points.zarr"), "points.zarr"),
        (lambda: open_array("points.npy"), "link.npy"),
        (lambda: open_array("group.zarr/nested/points"), "group.zarr/nested/points"),
        (lambda: open_array("data.h5"), "data.h5/nested/points"),
        (lambda: da.from_array(h5py.File("data.h5")["nested/points"]), "data.h5/nested/points"),
        (lambda: open_array("part-*.h5/x"), "part-1.h5/x"),
    ],
)
def test_overwrite_refuses_the_input_of_a_lazy_array(lake, open_input, name):
    before = read_tree(lake)
    with pytest.raises(ValueError, match="is the input"):
        write_array(open_input().argmax(axis=1), name, overwrite=True)
    assert read_tree(lake) == before


def test_shape_must_fit_the_format(tmp_path):
    with pytest.raises(ValueError, match=r"shape \(2, 4, 5\)"):
        check_destination(Output.from_labels(LABELS.reshape(2, 4, 5)), tmp_path / "labels.csv")
    with pytest.raises(ValueError, match="one unnamed array"):
        check_destination(Output.from_labels(LABELS, LABELS), tmp_path / "labels.npy")


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match="tables"):
        check_destination(Output.from_labels(LABELS), tmp_path / "labels.parquet")


@pytest.mark.parametrize(
    ("first", "second"), [("a.csv", "./a.csv"), ("a.h5", "a.h5/x"), ("a.zarr/x", "a.zarr/x/y"), ("a.csv/x", "a.csv/y")]
)
def test_colliding_outputs(first, second):
    check_disjoint({"labels": "a.h5/x", "centers": "a.h5/xy"})
    with pytest.raises(ValueError, match="labels and centers"):
        check_disjoint({"labels": first, "centers": second})
