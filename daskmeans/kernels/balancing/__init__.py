"""Kernels for bounds on the cluster sizes."""
