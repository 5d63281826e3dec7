import ctypes

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import zarr

from daskmeans.io.opening import open_array, open_column, open_source
from tests.io.reading import assert_rows_equal, make_values

VALUES = make_values((40, 4)).round()


def write_virtual_dataset(directory, row_count=40, **options):
    with h5py.File(directory / "source.h5", "w") as file:
        file.create_dataset("x", data=VALUES, **options)
    layout = h5py.VirtualLayout((row_count, 4), VALUES.dtype)
    layout[:40] = h5py.VirtualSource("source.h5", "x", VALUES.shape)
    with h5py.File(directory / "virtual.h5", "w") as file:
        file.create_virtual_dataset("view", layout)
        file["x"], file["link"] = -VALUES, h5py.ExternalLink("source.h5", "x")
    return directory / "virtual.h5/view"


def test_virtual_dataset_needs_its_sources(tmp_path):
    path = write_virtual_dataset(tmp_path, **hdf5plugin.LZ4())
    source = open_source(path)
    assert source.notes == ()
    assert_rows_equal(source, VALUES)
    h5py.File(tmp_path / "source.h5", "w").close()
    with pytest.raises(ValueError, match=r"source\.h5 has no dataset"):
        open_source(path)
    (tmp_path / "source.h5").unlink()
    with pytest.raises(ValueError, match=r"source\.h5 does not exist"):
        open_source(path)
    with pytest.raises(FileNotFoundError, match=r"source\.h5"):
        source.read((slice(0, 40),))


def test_values_without_storage_are_reported(tmp_path):
    assert "40 of 200 values" in open_source(write_virtual_dataset(tmp_path, 50)).notes[0]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4, 2), "f4")
    assert "never written" in open_source(tmp_path / "a.h5").notes[0]


@pytest.mark.parametrize(("name", "message"), [("view", "virtual dataset"), ("link", "link to another file")])
def test_remote_references_to_other_files_are_refused(tmp_path, http_server, name, message):
    write_virtual_dataset(tmp_path)
    with pytest.raises(ValueError, match=message):
        open_source(f"{http_server.url}/virtual.h5/{name}")


def test_blosc_with_snappy(tmp_path):
    hdf5plugin.register(force=True)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.tile(VALUES, (20, 1)), chunks=(400, 4), **hdf5plugin.Blosc("snappy"))
    assert_rows_equal(open_source(tmp_path / "a.h5"), np.tile(VALUES, (20, 1)))


def test_unfiltered_edge_chunks(tmp_path):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((30, 3))
    properties.set_deflate()
    do_not_filter_partial_chunks = 2
    ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), do_not_filter_partial_chunks)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(VALUES.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_FLOAT, space, properties))[...] = VALUES
    assert_rows_equal(open_source(tmp_path / "a.h5"), VALUES)


def test_array_with_several_paths_and_a_cycle_is_one_candidate(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["entry/x"] = VALUES
        file["hard"], file["soft"], file["entry/loop"] = file["entry/x"], h5py.SoftLink("/entry/x"), file["entry"]
    assert_rows_equal(open_source(tmp_path / "a.h5"), VALUES)


def test_matlab_variable_has_its_own_orientation(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=VALUES.T, compression="gzip").attrs["MATLAB_class"] = np.bytes_("single")
        file.create_dataset("title", data=np.ones((5, 1), "u2")).attrs["MATLAB_class"] = np.bytes_("char")
    with pytest.raises(ValueError, match=r"-v7\.3"):
        open_source(tmp_path / "a.mat")
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert_rows_equal(open_source(tmp_path / "a.mat"), VALUES)


def test_ome_zarr_defaults_to_its_full_resolution(tmp_path):
    image = {"axes": [{"name": name} for name in "cyx"], "datasets": [{"path": "s0"}, {"path": "s1"}]}
    group = zarr.create_group(tmp_path / "a.zarr", attributes={"ome": {"multiscales": [image]}})
    values = make_values((2, 4, 6))
    group["s0"], group["s1"] = values, values[:, ::2, ::2]
    assert_rows_equal(open_source(tmp_path / "a.zarr", feature_axis="c"), values.transpose(1, 2, 0))


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_numbered_members_of_anndata_are_found_by_name(tmp_path, suffix):
    table = pd.DataFrame({"tissue": pd.Categorical(list("ab" * 20))}, [f"cell{index}" for index in range(40)])
    cells = anndata.AnnData(VALUES, table, pd.DataFrame(index=list("wxyz")), layers={"raw": -VALUES})
    path = tmp_path / f"cells.{suffix}"
    getattr(cells, f"write_{suffix}")(path, compat="0.14")
    source = open_source(path / "layers/raw")
    assert source.feature_names == tuple("wxyz")
    assert_rows_equal(source, -VALUES)
    assert open_column(path, "tissue", source).compute().tolist() == table["tissue"].tolist()
    assert open_column(path, "_index", source).compute().tolist() == table.index.tolist()


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning", "ignore::FutureWarning")
def test_anndata_0_7(data_directory):
    path = data_directory / "files/anndata_0_7_8.h5ad"
    expected, source = anndata.read_h5ad(path), open_source(path)
    assert (open_array(path).compute() != expected.X).nnz == 0
    assert open_column(path, "obs_cat", source).compute().tolist() == expected.obs["obs_cat"].tolist()
