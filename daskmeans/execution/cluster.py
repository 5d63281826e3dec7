from daskmeans.execution.cluster_executor import ClusterExecutor

__all__ = ["ClusterExecutor"]
