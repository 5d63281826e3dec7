from daskmeans.cli.scheduling import ClusterOptions

__all__ = ["ClusterOptions"]
