"""Fast k-means for data larger than RAM.

The public names load on first use, so that workers and ``daskmeans --help`` do not import scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daskmeans.estimators.kmeans import KMeans
    from daskmeans.estimators.selection import ClusterCountSelection, select_n_clusters
    from daskmeans.estimators.xmeans import XMeans
    from daskmeans.io.opening import open_array
    from daskmeans.io.writing import write_array
    from daskmeans.reports.writing import write_report

__all__ = [
    "ClusterCountSelection",
    "KMeans",
    "XMeans",
    "open_array",
    "select_n_clusters",
    "write_array",
    "write_report",
]

_MODULES = {
    "ClusterCountSelection": "estimators.selection",
    "KMeans": "estimators.kmeans",
    "XMeans": "estimators.xmeans",
    "open_array": "io.opening",
    "select_n_clusters": "estimators.selection",
    "write_array": "io.writing",
    "write_report": "reports.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
