"""Kernels for bounds on the cluster sizes. Neither module inlines code of the other."""
