import logging
import ntpath
import traceback

import numpy as np
import pytest
import xarray as xr

from daskmeans.io.location import make_absolute, make_url, parse_location
from daskmeans.io.opening import open_array, open_source
from daskmeans.io.redaction import redact_urls
from tests.io.reading import assert_rows_equal, make_values


@pytest.mark.parametrize(
    ("text", "url", "name", "format_name"),
    [
        ("/data/a.h5/group/x", "/data/a.h5", "group/x", "hdf5"),
        ("file:///data/cells.zarr.zip/obsm/pca", "/data/cells.zarr.zip", "obsm/pca", "zarr"),
        ("s3://lake.csv/t.parquet/part-?.parquet/v", "s3://lake.csv/t.parquet/part-?.parquet", "v", "parquet"),
        ("https://host/a.h5/x?key=a/b.csv", "https://host/a.h5?key=a/b.csv", "x", "hdf5"),
        ("/data/a.zarr/", "/data/a.zarr", "", "zarr"),
        ("/data/store/x", "/data/store/x", "", None),
    ],
)
def test_parse_location(text, url, name, format_name):
    assert parse_location(text) == (url, name, format_name)


def test_windows_path_gets_forward_slashes():
    assert make_absolute(r"C:\data\a.h5\group\x", ntpath) == "C:/data/a.h5/group/x"


def test_parent_of_a_link_is_that_of_its_target(tmp_path):
    (tmp_path / "archive/run").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "archive/run")
    assert parse_location(f"{tmp_path}/link/../a.h5/x")[:2] == (f"{tmp_path}/archive/a.h5", "x")


def test_make_url():
    assert make_url("memory://lake/part-*.npy", "/lake/part-1.npy") == "memory://lake/part-1.npy"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://ann:p@ss@host:80/a.npy", "https://***@host:80/a.npy"),
        ("https://token@host/a.npy", "https://***@host/a.npy"),
        ("Cannot read sftp://ann:secret@host/a.h5/x: denied", "Cannot read sftp://***@host/a.h5/x: denied"),
        ("url='http://h/a.npy?sig=a%2F&se=10:00Z', and", "url='http://h/a.npy?***', and"),
        ("abfs://container@account/part-?.npy", "abfs://container@account/part-?.npy"),
        ("/data/a@b?x=1.npy", "/data/a@b?x=1.npy"),
    ],
)
def test_redact_urls(text, expected):
    assert redact_urls(text) == expected


def test_credentials_are_not_shown(tmp_path, http_server, caplog):
    np.save(tmp_path / "a.npy", values := make_values((5, 2)))
    secret = "hunter" + "2"
    http_server.required_query = f"sig={secret}"
    url = http_server.url.replace("//", f"//ann:{secret}@") + f"/a.npy?sig={secret}"
    source = open_source(url)
    assert_rows_equal(source, values)
    logging.getLogger("daskmeans").warning("Reading %s", url)
    (tmp_path / "a.npy").unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.npy") as read_error:
        source.read((slice(0, 5),))
    with pytest.raises(FileNotFoundError, match=r"a\.npy") as open_error:
        open_array(url)
    tracebacks = [traceback.format_exception(error.value) for error in (read_error, open_error)]
    assert secret not in str([source.name, source.files, caplog.text, tracebacks])


def test_http_status_is_named_and_transient_errors_are_retried(tmp_path, http_server):
    np.save(tmp_path / "a.npy", values := make_values((5, 2)))
    http_server.error_statuses = [503] * 2
    np.testing.assert_array_equal(open_array(f"{http_server.url}/a.npy").compute(scheduler="threads"), values)
    with pytest.raises(PermissionError, match="403"):
        open_array(f"{http_server.url}/a.npy?expired=1")


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_group_on_a_server_with_a_signed_url(tmp_path, http_server, zarr_format):
    data = xr.DataArray(make_values((6, 2)), name="v").chunk(dim_0=2)
    data.to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format, consolidated=True)
    http_server.required_query = "sig=1"
    source = open_source(f"{http_server.url}/a.zarr?sig=1")
    assert source.notes == ()
    assert_rows_equal(source, data.values)
    (tmp_path / "a.zarr/v" / ("c/1/0" if zarr_format == 3 else "1.0")).unlink()
    with pytest.raises(FileNotFoundError, match="existed when"):
        source.read((slice(0, 6),))
    assert "1 of 3 chunks" in open_source(f"{http_server.url}/a.zarr?sig=1").notes[0]
