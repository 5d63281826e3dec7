"""Interrupted writes and refused destinations leave every file as it was."""

import errno
import os
import resource
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import anndata
import dask
import dask.array as da
import dask.dataframe as dd
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore, WrapperStore

from daskmeans import open_array, write_array
from daskmeans.io import locking
from daskmeans.io.archive import read_archive, write_archive
from daskmeans.io.atomic import open_atomic
from daskmeans.io.opening import open_source
from daskmeans.io.provenance import mark_labels
from daskmeans.io.writing import check_disjoint, check_file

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
    monkeypatch.setattr("daskmeans.io.writers.zarr_arrays.CHUNK_BYTES", LABELS.nbytes // 2)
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


def open_by_closure(path, lock):
    def read_points():
        with lock:
            return np.load(path)

    return da.from_delayed(dask.delayed(read_points, name="points")(), POINTS.shape, POINTS.dtype)


def open_netcdf_variable(engine):
    return xr.open_dataset("data.nc", group="nested", engine=engine, chunks={})["points"].data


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
    (tmp_path / "alias.zarr").symlink_to("group.zarr/nested/points")
    zarr.create_array("group.zarr/unlisted/points", data=POINTS)
    pd.DataFrame(POINTS, columns=["x", "y"]).to_parquet("points.parquet")
    pd.DataFrame(POINTS, columns=["x", "y"]).to_csv("points.csv", index=False)
    xr.DataArray(POINTS, name="points").to_netcdf("data.nc", group="nested", engine="h5netcdf")
    with h5py.File("data.h5", "r+") as file:
        file["soft"], file["shortcut"] = h5py.SoftLink("nested/points"), h5py.SoftLink("/nested")
    with h5py.File("index.h5", "w") as file:
        file["external"], file["group"] = (h5py.ExternalLink("data.h5", name) for name in ("soft", "nested"))
        layout = h5py.VirtualLayout(POINTS.shape, POINTS.dtype)
        layout[:] = h5py.VirtualSource("data.h5", "nested/points", POINTS.shape)
        file.create_virtual_dataset("virtual", layout)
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
        ("group.zarr/unlisted", "is a group"),
        ("index.h5/group/labels", "is a link"),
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
        (lambda: da.from_zarr(zarr.open_array(WrapperStore(LocalStore("points.zarr")))), "points.zarr"),
        (lambda: open_array("points.npy"), "link.npy"),
        (lambda: open_array("group.zarr/nested/points"), "group.zarr/nested/points"),
        (lambda: open_array("part-1.h5"), "part-1.h5/x"),
        (lambda: da.from_array(h5py.File("data.h5")["nested/points"]), "data.h5/nested/points"),
        (lambda: open_array("part-*.h5/x"), "part-1.h5/x"),
        (lambda: open_array("group.zarr/unlisted/points"), "group.zarr/unlisted/points"),
        (lambda: open_array("alias.zarr"), "group.zarr/nested/points"),
        (lambda: open_array("group.zarr/nested/points"), "alias.zarr"),
        (lambda: open_array("data.h5/soft"), "data.h5/nested/points"),
        (lambda: open_array("data.h5/nested/points"), "data.h5/shortcut/points"),
        (lambda: open_array("index.h5/external"), "data.h5/nested/points"),
        (lambda: open_array("index.h5/virtual"), "data.h5/nested/points"),
        (lambda: open_array(np.load("points.npy", mmap_mode="r")[::2]), "points.npy"),
        (lambda: open_array("points.parquet"), "points.parquet"),
        (lambda: dd.read_parquet("points.parquet").to_dask_array(), "points.parquet"),
        (lambda: dd.read_csv("points.csv").to_dask_array(), "points.csv"),
        (lambda: open_by_closure("points.npy", threading.Lock()), "points.npy"),
        (lambda: open_netcdf_variable("h5netcdf"), "data.nc/nested/points"),
        (lambda: open_netcdf_variable("netcdf4"), "data.nc/nested/points"),
    ],
)
def test_overwrite_refuses_the_input_of_a_lazy_array(lake, open_input, name):
    before = read_tree(lake)
    with pytest.raises(ValueError, match="is the input"):
        write_array(open_input().argmax(axis=1), name, overwrite=True)
    assert read_tree(lake) == before


@pytest.mark.parametrize(
    "open_input",
    [
        lambda: "points.npy",
        lambda: np.load("points.npy", mmap_mode="r"),
        lambda: open_array(np.load("points.npy", mmap_mode="r")),
    ],
)
def test_overwrite_refuses_the_input_of_computed_labels(lake, open_input):
    X = open_input()
    with pytest.raises(ValueError, match="is the input"):
        write_array(mark_labels(LABELS, open_source(X), 40, X), "points.npy", overwrite=True)


def test_earlier_labels_beside_the_input_can_be_replaced(lake):
    for _ in range(2):
        write_array(open_netcdf_variable("h5netcdf").argmax(axis=1), "data.nc/nested/labels", overwrite=True)
    assert sorted(xr.load_dataset("data.nc", group="nested", engine="h5netcdf")) == ["labels", "points"]


@pytest.mark.parametrize(
    "path", ["points.zarr/zarr.json", "points.zarr/c/9/0", "alias.zarr/c/0/0", "group.zarr/zarr.json"]
)
def test_file_is_never_written_into_a_zarr_node(lake, path):
    before = read_tree(lake)
    with pytest.raises(ValueError, match="belongs to a Zarr store"):
        check_file(path, overwrite=True)
    with pytest.raises(ValueError, match="belongs to a Zarr store"):
        write_archive(path, "model", {}, {})
    assert read_tree(lake) == before


def make_calling_labels(callback):
    """Return LABELS as a Dask array whose only task calls `callback`."""
    return da.from_array(LABELS).map_blocks(lambda block: (callback(), block)[1], meta=LABELS[:0])


@pytest.mark.parametrize("name", ["a.h5", "a.npy", "a.parquet", "a.csv"])
def test_file_that_appears_during_the_write_is_kept(tmp_path, name):
    with pytest.raises(OSError, match=r"exists|changed the file"):
        write_array(make_calling_labels(lambda: (tmp_path / name).write_bytes(b"other")), tmp_path / name)
    assert read_tree(tmp_path) == {tmp_path / name: b"other"}


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr/labels"])
def test_array_that_appears_during_the_write_is_kept(tmp_path, name):
    with pytest.raises(FileExistsError, match="overwrite"):
        write_array(make_calling_labels(lambda: write_array(POINTS, tmp_path / name)), tmp_path / name)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / name, mode="r")[...], POINTS)


@pytest.mark.parametrize("name", ["a.zarr", "a.h5", "cells.zarr/obs", "s3.zarr"])
def test_concurrent_writes_to_one_container_are_all_kept(tmp_path, request, name):
    url = f"{request.getfixturevalue('s3_bucket') if name == 's3.zarr' else tmp_path}/{name}"
    anndata.AnnData(POINTS).write_zarr(tmp_path / "cells.zarr")
    names, barrier = ["first", "second", "third"], threading.Barrier(3)

    def write_labels(offset):
        barrier.wait()
        write_array(da.from_array(LABELS + offset), f"{url}/{names[offset]}")

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(write_labels, range(len(names))))
    if name == "cells.zarr/obs":
        arrays = anndata.read_zarr(tmp_path / "cells.zarr").obs
    else:
        arrays = h5py.File(url) if name == "a.h5" else zarr.open_group(url, mode="r")
    assert [np.asarray(arrays[key][:]).astype(int)[0] for key in names] == [0, 1, 2]


def test_lock_of_a_killed_process_in_s3_expires(s3_bucket, monkeypatch):
    monkeypatch.setattr(locking, "EXPIRY_SECONDS", 0.1)
    filesystem = fsspec.filesystem("s3")
    filesystem.pipe_file(f"{s3_bucket}/.a.zarr.lock.partial", b"holder")
    write_array(LABELS, f"{s3_bucket}/a.zarr")
    assert [path.rpartition("/")[2] for path in filesystem.ls(s3_bucket, refresh=True)] == ["a.zarr"]


def test_s3_prefix_without_metadata_is_replaced_only_if_it_holds_chunks(s3_bucket):
    filesystem, url = fsspec.filesystem("s3"), f"{s3_bucket}/a.zarr"
    filesystem.pipe({f"{url}/interrupted/c/0": b"chunk", f"{url}/photos/holiday.jpg": b"image"})
    for name, overwrite in ("interrupted", False), ("photos", True):
        with pytest.raises(FileExistsError):
            write_array(LABELS, f"{url}/{name}", overwrite=overwrite)
    write_array(LABELS, f"{url}/interrupted", overwrite=True)
    np.testing.assert_array_equal(zarr.open_group(url, mode="r")["interrupted"][...], LABELS)
    assert filesystem.cat_file(f"{url}/photos/holiday.jpg") == b"image"


@pytest.mark.parametrize("locking", [True, False])
def test_hdf5_file_that_is_open_for_writing_is_refused(tmp_path, locking):
    write_array(POINTS, tmp_path / "data.h5/points")
    with h5py.File(tmp_path / "data.h5", "r+", locking=locking), pytest.raises(OSError, match="open for writing"):
        write_array(LABELS, tmp_path / "data.h5/labels")


@pytest.mark.parametrize(("name", "convert"), [("a.zarr", np.asarray), ("a.zarr", da.asarray), ("a.tif", np.asarray)])
def test_full_disk_leaves_no_partial_output(tmp_path, name, convert):
    values, limits = convert(np.random.default_rng(0).random((2048, 1024))), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large|disk may be full|Write failed"):
            write_array(values, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize(("name", "mode"), [("a.h5/labels", 0o600), ("a.zarr", 0o700), ("a.zarr/labels", 0o700)])
def test_permissions_are_kept_throughout(tmp_path, name, mode):
    write_array(LABELS, tmp_path / name)
    (path := tmp_path / name.partition("/")[0]).chmod(mode)
    owner = (12345, 23456) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    modes = []

    def record_modes():
        modes.extend(each.stat().st_mode & 0o77 for each in tmp_path.iterdir() if each.is_dir() or each.stat().st_size)

    write_array(make_calling_labels(record_modes), tmp_path / name, overwrite=True)
    assert modes == [0, 0]
    assert (path.stat().st_mode & 0o777, path.stat().st_uid, path.stat().st_gid) == (mode, *owner)


def test_checkpoint_is_private(tmp_path):
    (path := tmp_path / "job.npz").touch(0o644)
    write_archive(path, "checkpoint", {}, {"rows": POINTS})
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileExistsError):
        write_archive(path, "model", {}, {}, overwrite=False)


def test_archive_size_is_limited_by_its_expansion_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("daskmeans.io.archive.MAX_EXPANSION_BYTES", 0)
    write_archive(tmp_path / "stored.npz", "model", {}, {"centers": np.zeros(2**17)})
    assert read_archive(tmp_path / "stored.npz", "model")[1]["centers"].shape == (2**17,)
    with zipfile.ZipFile(tmp_path / "stored.npz") as stored, zipfile.ZipFile(tmp_path / "small.npz", "w") as small:
        for name in stored.namelist():
            small.writestr(name, stored.read(name), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="arrays expand to"):
        read_archive(tmp_path / "small.npz", "model")


def test_shape_must_fit_the_format(tmp_path):
    with pytest.raises(ValueError, match=r"shape \(2, 4, 5\)"):
        write_array(LABELS.reshape(2, 4, 5), tmp_path / "labels.csv")
    with pytest.raises(ValueError, match="one unnamed array"):
        write_array((LABELS, LABELS / 2), tmp_path / "labels.npy")


def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.delitem(sys.modules, "daskmeans.io.writers.parquet", raising=False)
    with pytest.raises(ImportError, match="tables"):
        write_array(LABELS, tmp_path / "labels.parquet")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a.csv", "./a.csv"),
        ("a.h5", "a.h5/x"),
        ("a.zarr/x", "a.zarr/x/y"),
        ("a.csv/x", "a.csv/y"),
        ("a.zarr/x_distance", "a.zarr/x"),
        ("a.zarr", "a.zarr/model.npz"),
    ],
)
def test_colliding_outputs(first, second):
    check_disjoint({"labels": "a.h5/x", "centers": "a.h5/xy"})
    with pytest.raises(ValueError, match="labels and centers"):
        check_disjoint({"labels": first, "centers": second})
