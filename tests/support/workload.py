"""The data layout, estimator parameters and cluster options that the tests share."""

CHUNK_COUNT, CHUNK_ROWS, FEATURE_COUNT = 37, 1024, 6
PARAMETERS = {"n_clusters": 6, "algorithm": "lloyd", "max_iter": 4, "tol": 0, "random_state": 0}
CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
    "memory_limit": "1GiB",
}
