"""Assignment of rows to centers: metrics, centers, statistics and the assigners. It uses neither Dask nor I/O."""
