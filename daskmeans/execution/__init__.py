"""Running task graphs on any Dask scheduler, despite lost workers and transient errors."""
