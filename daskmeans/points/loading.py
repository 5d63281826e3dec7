"""Reading of blocks, with bounded retries."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from daskmeans.io.source import ReadableSource, Region, Rows, flatten_block
from daskmeans.points.blocks import Block, BlockPlan

RETRY_DELAYS = (0.1, 0.5, 2.0)
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)

logger = logging.getLogger("daskmeans")


def read_region(source: ReadableSource, region: Region) -> Rows:
    for delay in RETRY_DELAYS:
        try:
            return source.read(region)
        except _PERMANENT_ERRORS:
            raise
        except OSError as error:
            logger.info("Retrying in %g s: %s", delay, error)
            time.sleep(delay)
    return source.read(region)


@dataclass(frozen=True, eq=False)
class BlockLoader:
    """Builds blocks. `rows` or `weights` is None where a Dask graph supplies them, or there are no weights."""

    plan: BlockPlan
    rows: ReadableSource | None
    weights: ReadableSource | None

    def load_region(self, region: Region, rows: Any = None, weights: Any = None) -> Block:
        """Return the block of `region`. `rows` and `weights` are the computed blocks of Dask arrays."""
        rows = flatten_block(rows) if self.rows is None else read_region(self.rows, region)
        return self.plan.build_block(
            region, rows, weights if self.weights is None else read_region(self.weights, region)
        )
