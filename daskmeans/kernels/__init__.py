"""Numba kernels. This package imports neither Dask nor scikit-learn."""
