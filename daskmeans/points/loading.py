"""Reading of blocks."""

from dataclasses import dataclass
from typing import Any

from daskmeans.execution.retries import call_with_retries
from daskmeans.io.source import ReadableSource, Region, flatten_block
from daskmeans.points.blocks import Block, BlockPlan


@dataclass(frozen=True, eq=False)
class BlockLoader:
    """Builds blocks. `rows` or `weights` is None where a Dask graph supplies them, or there are no weights."""

    plan: BlockPlan
    rows: ReadableSource | None
    weights: ReadableSource | None

    def load_region(self, region: Region, rows: Any = None, weights: Any = None) -> Block:
        """Return the block of `region`. `rows` and `weights` are the computed blocks of Dask arrays."""
        rows = flatten_block(rows) if self.rows is None else call_with_retries(self.rows.read, region)
        if self.weights is not None:
            weights = call_with_retries(self.weights.read, region)
        return self.plan.build_block(region, rows, weights)
