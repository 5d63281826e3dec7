"""The passes and the memory of a fit with the default algorithm, from metadata alone."""

from typing import Any

from daskmeans.algorithms.fitting import FitPlan, Settings, plan_fit
from daskmeans.io.source import Source
from daskmeans.points.factory import plan_blocks
from daskmeans.points.memory_plan import MemoryPlan, plan_memory


def build_default_settings(n_clusters: int, tol: float = 1e-4) -> Settings:
    return Settings(n_clusters, init="k-means||", algorithm="auto", n_init=1, max_iter=300, tol=float(tol))


def plan_default_fit(source: Source, n_clusters: int, client: Any) -> tuple[FitPlan, MemoryPlan]:
    """Return the plans for the workers of `client`, or for threads. The passes include opening and rechunking."""
    plan = plan_fit(plan_blocks(source, n_clusters), build_default_settings(n_clusters))
    if plan.pass_count is not None and plan.max_pass_count is not None:
        extra_count = source.opening_passes + source.needs_preparation
        plan = plan._replace(pass_count=plan.pass_count + extra_count, max_pass_count=plan.max_pass_count + extra_count)
    return plan, plan_memory(source, n_clusters, client, client_bytes=plan.client_bytes)
