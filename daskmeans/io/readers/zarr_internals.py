"""Every use of zarr's interfaces that its documentation does not list as public."""

import threading
from collections.abc import AsyncIterator
from typing import Any

import zarr
from zarr.core.array import get_array_metadata
from zarr.core.sync import sync
from zarr.storage import StorePath

# The fused pipeline has the least overhead per chunk.
_CONFIGURATION = {
    "codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline",
    "array.rectilinear_chunks": True,
}
_configuration_lock = threading.Lock()


def open_array(store_path: StorePath) -> zarr.Array:
    """Open an array. Unlike ``zarr.open_array``, this reads the store before it locks the configuration."""
    return build_array(sync(get_array_metadata(store_path, None)), store_path)


def build_array(metadata: Any, store_path: StorePath, config: Any = None) -> zarr.Array:
    # zarr's configuration is global, and binds when an array is constructed.
    with _configuration_lock, zarr.config.set(_CONFIGURATION):
        return zarr.Array(zarr.AsyncArray(metadata, store_path, config))


def collect_keys(keys: AsyncIterator[str]) -> list[str]:
    """Return the keys of a store's listing, which must run on zarr's event loop."""

    async def collect() -> list[str]:
        return [key async for key in keys]

    return sync(collect())


def has_key(store: Any, key: str) -> bool:
    return sync(store.exists(key))
