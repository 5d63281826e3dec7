"""The algorithms, each written once against the points interface."""
