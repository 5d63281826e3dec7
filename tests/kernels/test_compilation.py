"""A damaged or unwritable compilation cache costs time, and never fails a job."""

import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from daskmeans.kernels.compilation import kernel


def compile_kernel():
    def double(value):
        return 2 * value

    return kernel(double)


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("size", [0, 50])
def test_truncated_file_is_replaced(tmp_path, pattern, size):
    compile_kernel()(1)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:size])
    assert compile_kernel()(2) == 4
    cached = compile_kernel()
    assert cached(3) == 6
    assert cached.stats.cache_hits.total() == 1


def test_full_disk_is_ignored(monkeypatch):
    def save(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", save)
    assert compile_kernel()(2) == 4
