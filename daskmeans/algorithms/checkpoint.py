"""The state from which an interrupted fit resumes."""

from collections.abc import Callable
from typing import Any

import numpy as np

type Arrays = dict[str, np.ndarray]


class Checkpoint:
    """One stage's view of the saved state. Stages nest, and saving a stage discards those inside it.

    `write` stores the arrays of all stages, by ``stage/name``. Without it, nothing is saved.
    """

    def __init__(self, arrays: Arrays, write: Callable[[Arrays], None] | None, prefix: str = "") -> None:
        self._arrays, self._write, self._prefix = arrays, write, prefix

    @property
    def is_enabled(self) -> bool:
        return self._write is not None

    def enter(self, stage: str) -> Checkpoint:
        return Checkpoint(self._arrays, self._write, f"{self._prefix}{stage}/")

    def restore(self) -> Arrays:
        """Return the arrays that this stage last saved, which are none on its first run."""
        names = {key: key.removeprefix(self._prefix) for key in self._arrays if key.startswith(self._prefix)}
        return {name: self._arrays[key] for key, name in names.items() if "/" not in name}

    def update(self, **arrays: Any) -> None:
        """Replace this stage's state, which the next save of any stage writes. The arrays are not copied."""
        if self._write is None:
            return
        for key in [key for key in self._arrays if key.startswith(self._prefix)]:
            del self._arrays[key]
        self._arrays.update({self._prefix + name: np.asarray(value) for name, value in arrays.items()})

    def save(self, **arrays: Any) -> None:
        """Replace this stage's state, and write that of all stages."""
        if self._write is not None:
            self.update(**arrays)
            self._write(self._arrays)


NO_CHECKPOINT = Checkpoint({}, None)
