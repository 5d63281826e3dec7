import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse

from daskmeans.io.opening import open_array, open_source, open_weights
from tests.io.reading import assert_rows_equal, make_values


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "u1", "i8", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_matrix_is_one_block_of_views(small_blocks, dtype, order):
    values = np.asarray(make_values((500, 3), dtype), order=order)
    source = open_source(values)
    assert source.is_in_memory
    assert source.row_chunks == ((500,),)
    assert np.shares_memory(source.read((slice(3, 9),)), values)
    assert open_source(source) is source
    assert_rows_equal(source, values)


def test_ndarray_imports_no_storage_library():
    script = (
        "import sys, numpy; from daskmeans.io.opening import open_source; open_source(numpy.eye(2));"
        "print(sys.modules.keys() & {'dask', 'zarr', 'h5py', 'pandas', 'xarray', 'fsspec', 'scipy'})"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_masked_arrays_memory_maps_and_lists(tmp_path):
    values = make_values((20, 3))
    masked = np.ma.masked_greater(values, 90)
    assert_rows_equal(open_source(masked), masked)
    np.save(tmp_path / "x.npy", values)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert np.shares_memory(open_source(mapped).read((slice(0, 20),)), mapped)
    assert_rows_equal(open_source(values.tolist()), values)
    assert_rows_equal(open_source(values.astype(object)), values)
    assert_rows_equal(open_source(values, columns=[2, 0]), values[:, [2, 0]])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("wrap", [np.asarray, lambda values: da.from_array(values, (2, 7, 9))])
def test_feature_axis(small_blocks, axis, wrap):
    values = make_values((5, 20, 30))
    assert_rows_equal(open_source(wrap(values), feature_axis=axis), np.moveaxis(values, axis, -1))


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
@pytest.mark.parametrize(
    ("values", "feature_axis", "message"),
    [
        (np.zeros(4), None, "Reshape your data"),
        (np.zeros((2, 3, 4)), None, r"shape \(2, 3, 4\), so feature_axis"),
        (np.zeros((2, 3)), 2, "from -2 to 1; got 2"),
        (np.zeros((2, 3)), "band", "got 'band'"),
        (np.zeros((2, 2), complex), None, "Complex data not supported"),
        (np.array([["a"]]), None, "dtype <U1"),
        (np.zeros((0, 3)), None, r"0 sample\(s\)"),
        (np.zeros((3, 0)), None, r"0 feature\(s\) \(shape=\(3, 0\)\)"),
    ],
)
def test_bad_arrays(wrap, values, feature_axis, message):
    with pytest.raises(ValueError, match=message):
        open_source(wrap(values), feature_axis=feature_axis)


def test_unsupported_type():
    with pytest.raises(TypeError, match="got dict"):
        open_source({"a": 1})


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_formats(convert):
    matrix = sparse.random_array((40, 9), density=0.3, rng=0)
    assert_rows_equal(open_source(convert(matrix)), matrix)


def test_csr_rows_are_views_and_duplicates_are_summed_in_a_copy():
    matrix = sparse.random_array((40, 9), density=0.3, rng=0, format="csr")
    assert np.shares_memory(open_source(matrix).read((slice(5, 9),)).data, matrix.data)
    duplicated = sparse.csr_array(([1.0, 2.0, 4.0], np.int64([1, 1, 0]), np.int64([0, 2, 3])), (2, 2))
    assert open_source(duplicated).read((slice(0, 2),)).data.tolist() == [3, 4]
    assert duplicated.data.tolist() == [1, 2, 4]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    row_chunks=st.lists(st.sampled_from([0, 1, 3, 40, 700]), min_size=1, max_size=6).filter(any),
    column_chunks=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    is_sparse=st.booleans(),
)
def test_dask_chunk_layouts(small_blocks, row_chunks, column_chunks, is_sparse):
    values = make_values((sum(row_chunks), sum(column_chunks)))
    array = da.from_array(values, (tuple(row_chunks), tuple(column_chunks)))
    source = open_source(array.map_blocks(sparse.csr_matrix) if is_sparse else array)
    assert source.is_sparse == is_sparse
    assert not source.is_in_memory
    assert_rows_equal(source, values)


def test_tiny_dask_chunks_are_merged_and_oversized_ones_split():
    assert open_source(da.zeros((1000, 4), chunks=(10, 2))).row_chunks == ((1000,),)
    assert open_source(da.zeros((2**25, 2), chunks=-1)).row_chunks == ((2**20,) * 32,)


def test_unknown_chunk_sizes_cost_one_pass_and_leave_the_input_unchanged():
    values = make_values((50, 2))
    array = da.from_array(values, (5, 2))
    filtered = array[array[:, 0] > 80]
    source = open_source(filtered)
    assert source.opening_passes == 1
    assert np.isnan(filtered.shape[0])
    assert_rows_equal(source, values[values[:, 0] > 80])


@pytest.fixture
def cube():
    values = make_values((3, 8, 50))
    values[1, 2, 3] = np.nan
    coordinates = {"band": ["r", "g", "b"], "y": np.arange(8.0), "x": np.arange(50), "crs": ((), 0, {"epsg": 4326})}
    return xr.DataArray(values, coordinates, ("band", "y", "x"), "image", {"grid_mapping": "crs"})


@pytest.mark.parametrize("kind", ["memory", "dask", "file"])
def test_xarray_objects(small_blocks, tmp_path, cube, kind):
    expected = np.ma.masked_invalid(np.moveaxis(cube.values, 0, -1))
    if kind == "file":
        cube.to_netcdf(tmp_path / "cube.nc", engine="h5netcdf")
        cube = xr.open_dataset(tmp_path / "cube.nc", engine="h5netcdf")["image"]
    cube = cube.chunk(y=3) if kind == "dask" else cube
    source = open_source(cube, feature_axis="band")
    assert source.is_in_memory == (kind == "memory")
    assert source.feature_names == ("r", "g", "b")
    assert source.coordinates.dimensions == ("y", "x")
    assert source.coordinates.grid_mapping == "crs"
    assert source.coordinates.dataset.variables.keys() == {"y", "x", "crs"}
    assert_rows_equal(source, expected)
    assert_rows_equal(open_source(cube, feature_axis="band", columns=["b", "g"]), expected[..., [2, 1]])
    assert_rows_equal(open_source(cube.to_dataset(), feature_axis=0), expected)
    variables = open_source(cube.to_dataset("band"))
    assert variables.feature_names == ("r", "g", "b")
    assert variables.coordinates.dimensions == ("y", "x")
    assert_rows_equal(variables, expected)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("dimensions", [("y",), ("x",), ("x", "y")])
def test_weights_broadcast_by_dimension_name(small_blocks, cube, dimensions, is_lazy):
    source = open_source(cube, feature_axis="band")
    weights = xr.DataArray(make_values([cube.sizes[name] for name in dimensions]), dims=dimensions)
    opened = open_weights(weights.chunk(3) if is_lazy else weights, source)
    assert opened.row_chunks == source.row_chunks
    assert_rows_equal(opened, weights.broadcast_like(cube[0]).transpose("y", "x").values[..., None])


def test_weights_are_matched_by_coordinate(cube):
    source = open_source(cube, feature_axis="band")
    assert_rows_equal(open_weights(cube["y"][::-1], source), np.broadcast_to(np.arange(8)[:, None, None], (8, 50, 1)))
    with pytest.raises(ValueError, match="coordinate 'y' of sample_weight"):
        open_weights(cube["y"].assign_coords(y=cube["y"] + 0.5), source)


def test_weight_types(tmp_path):
    source, weights = open_source(make_values((4, 2))), np.array([1.0, 2, 3, 4])
    np.save(tmp_path / "w.npy", weights)
    (tmp_path / "w.csv").write_text("name,weight\na,1\nb,2\nc,3\nd,4\n")
    series = xr.DataArray(weights).to_series()
    lazy = da.from_array(weights, 3)
    for value in (
        weights,
        weights.tolist(),
        series,
        lazy,
        lazy[lazy > 0],
        tmp_path / "w.npy",
        tmp_path / "w.csv/weight",
    ):
        assert_rows_equal(open_weights(value, source), weights[:, None])
    assert_rows_equal(open_weights(2, source), np.full((4, 1), 2))
    with pytest.raises(ValueError, match=r"sample_weight.shape == \(3,\), expected \(4,\)!"):
        open_weights([1, 2, 3], source)
    with pytest.raises(ValueError, match=r"\(4, 2\), expected \(4,\)"):
        open_weights(np.ones((4, 2)), source)


def test_modified_lazy_array_is_read_through_its_graph(tmp_path):
    values = make_values((6, 2))
    np.save(tmp_path / "x.npy", values)
    array = open_array(tmp_path / "x.npy")
    assert_rows_equal(open_source(array * 2), values * 2)
    array[0] = values[0] = 7
    assert_rows_equal(open_source(array), values)
