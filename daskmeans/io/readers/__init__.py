"""Readers that present each storage format and in-memory type as a ``StoredArray`` or a Dask array."""
