"""Chunked rows and weights with map and reduce operations, on a thread pool or on Dask."""
