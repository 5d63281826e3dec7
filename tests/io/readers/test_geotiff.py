import numpy as np
import pytest
import rasterio
import rioxarray
from rasterio.transform import Affine

from daskmeans.io.opening import open_array, open_source
from tests.io.reading import assert_rows_equal, convert_to_dense, make_values

TRANSFORM = Affine(30, 0, 500_000, 0, -30, 4_000_000)


def write_raster(path, values, mask=None, properties=None, **options):
    count, height, width = values.shape
    options = {"driver": "GTiff", "crs": "EPSG:32618", "transform": TRANSFORM} | options
    with rasterio.open(path, "w", count=count, height=height, width=width, dtype=values.dtype, **options) as dataset:
        dataset.write(values)
        if mask is not None:
            dataset.write_mask(mask)
        for name, value in (properties or {}).items():
            setattr(dataset, name, value)
    return path


def read_with_rasterio(path):
    with rasterio.open(path) as dataset:
        scales, offsets = np.array([dataset.scales, dataset.offsets])[..., None, None]
        return dataset.read(masked=True) * scales + offsets


@pytest.mark.parametrize("seed", range(16))
def test_values_equal_those_of_rasterio(small_blocks, tmp_path, seed):
    generator = np.random.default_rng(seed)
    values = make_values((3, 40, 50), generator.choice(["u1", "i2", "u2", "i4", "f4", "f8"]), seed)
    options = {"interleave": generator.choice(["pixel", "band"]), "compress": generator.choice(["none", "deflate"])}
    options |= {"tiled": True, "blockxsize": 16, "blockysize": 32} if seed % 2 else {"blockysize": 4}
    if seed % 4 == 1:
        options["mask"] = generator.random((40, 50)) < 0.9
    elif seed % 4:
        options["nodata"] = values[:, 5:9, 7] = np.nan if values.dtype.kind == "f" and seed % 3 else 7
    if seed % 3 == 0:
        options["properties"] = {"scales": [0.5, 2, 1], "offsets": [0, -3, 10]}
    path = write_raster(tmp_path / "a.tif", values, **options)
    expected = read_with_rasterio(path)
    assert len(open_source(path).row_chunks[0]) > 1
    assert open_array(path).npartitions > 1
    np.testing.assert_allclose(convert_to_dense(open_array(path).compute()), convert_to_dense(expected), atol=1e-5)


def test_bands_are_features_and_coordinates_equal_those_of_rioxarray(small_blocks, tmp_path):
    values = make_values((3, 20, 30), "u2")
    path = write_raster(tmp_path / "a.tif", values, driver="COG")
    source = open_source(path)
    assert source.feature_names == ("1", "2", "3")
    assert_rows_equal(source, values.transpose(1, 2, 0))
    assert_rows_equal(open_source(path, columns=["3", "1"]), values[[2, 0]].transpose(1, 2, 0))
    np.testing.assert_array_equal(open_array(path, columns=[1]), values[[1]])
    labels = source.coordinates.to_data_array(np.zeros(source.row_shape))
    with rioxarray.open_rasterio(path) as expected:
        assert (labels.rio.crs, labels.rio.transform()) == (expected.rio.crs, TRANSFORM)
        for name in ("x", "y"):
            np.testing.assert_array_equal(labels[name], expected[name])


def test_alpha_band_masks_the_others(tmp_path):
    values = make_values((4, 6, 7), "u1")
    values[3] = np.where(values[3] < 30, 0, 255)
    path = write_raster(tmp_path / "a.tif", values, photometric="RGB", alpha="yes")
    expected = read_with_rasterio(path)
    assert np.ma.is_masked(expected)
    assert_rows_equal(open_source(path), expected.transpose(1, 2, 0))


def test_one_file_per_band(small_blocks, tmp_path):
    values = make_values((3, 20, 30), "u2")
    for band, name in zip(values, ("B2", "B8", "B10"), strict=True):
        write_raster(tmp_path / f"scene_2024_{name}_10m.tif", band[None], nodata=3, blockysize=4)
    source = open_source(tmp_path / "scene_*.tif")
    assert source.feature_names == ("B2", "B8", "B10")
    assert source.coordinates.get_mapping_attribute("GeoTransform").split()[0] == "500000.0"
    expected = np.ma.masked_equal(values, 3).transpose(1, 2, 0)
    assert_rows_equal(source, expected)
    assert_rows_equal(open_source(tmp_path / "scene_*.tif", feature_axis="time"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"crs": "EPSG:32619"}, "CRS"), ({"transform": TRANSFORM @ Affine.translation(1, 0)}, "coordinate 'x'")],
)
def test_bands_on_different_grids_are_refused(tmp_path, options, message):
    write_raster(tmp_path / "b1.tif", make_values((1, 4, 5)))
    write_raster(tmp_path / "b2.tif", make_values((1, 4, 5)), **options)
    with pytest.raises(ValueError, match=message):
        open_source(tmp_path / "b*.tif")


def test_remote_raster_with_band_descriptions(s3_filesystem, s3_bucket, tmp_path):
    values = make_values((2, 6, 7))
    path = write_raster(tmp_path / "a.tif", values, properties={"descriptions": ["red", "nir"]})
    s3_filesystem.put_file(path, f"{s3_bucket}/a.tif")
    source = open_source(f"{s3_bucket}/a.tif")
    assert source.feature_names == ("red", "nir")
    np.testing.assert_array_equal(source.to_dask().compute(scheduler="threads"), values.transpose(1, 2, 0))


def test_truncated_raster_is_named(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_values((2, 60, 70)), compress="deflate")
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ValueError, match=r"a\.tif"):
        open_array(path).compute()


def test_raster_at_a_signed_url(tmp_path, http_server):
    write_raster(tmp_path / "a.tif", values := make_values((2, 6, 7)))
    http_server.required_query = "sig=1"
    assert_rows_equal(open_source(f"{http_server.url}/a.tif?sig=1"), values.transpose(1, 2, 0))


@pytest.mark.filterwarnings("error")
def test_image_without_georeferencing(tmp_path):
    with pytest.warns(rasterio.errors.NotGeoreferencedWarning):
        path = write_raster(tmp_path / "a.tif", values := make_values((2, 6, 7)), crs=None, transform=None)
    assert open_source(path).coordinates.grid_mapping is None
    assert_rows_equal(open_source(path), values.transpose(1, 2, 0))
