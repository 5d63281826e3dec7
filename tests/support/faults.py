"""A Zarr store that records its reads and injects faults, controlled by files that every process can see."""

import asyncio
import os
import time
import uuid
from collections import Counter

import numpy as np
import zarr
from zarr.storage import LocalStore, WrapperStore


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


class Faults:
    """Each injected fault is a file, which the read that triggers it removes."""

    def __init__(self, directory):
        self.directory = directory
        (directory / "pending").mkdir(parents=True)
        (directory / "reads").touch()

    def inject(self, action, chunk="any", count=1):
        """Make `count` reads of the row chunk `chunk` "kill" their process, "fail", or "block" until ``unblock``."""
        for _ in range(count):
            (self.directory / "pending" / f"{action}.{chunk}.{uuid.uuid4().hex}").touch()

    def count_pending(self):
        return len(list((self.directory / "pending").iterdir()))

    def unblock(self):
        (self.directory / "unblocked").touch()

    def list_reads(self):
        """Return the chunk index and the process ID of each read."""
        return [tuple(map(int, line.split())) for line in (self.directory / "reads").read_text().splitlines()]

    def count_reads(self):
        return Counter(chunk for chunk, _ in self.list_reads())

    def claim_action(self, chunk):
        with (self.directory / "reads").open("a") as file:
            file.write(f"{chunk} {os.getpid()}\n")
        for path in (self.directory / "pending").iterdir():
            action, target, _ = path.name.split(".")
            if target in ("any", chunk):
                try:
                    path.unlink()
                except FileNotFoundError:
                    continue
                return action
        return None


class FaultyStore(WrapperStore):
    def __init__(self, store, faults=None):
        super().__init__(store)
        self.faults = faults

    def _with_store(self, store):
        return FaultyStore(store, self.faults)

    def _trigger(self, key):
        action = self.faults.claim_action(key.split("/")[1]) if key.startswith("c/") else None
        if action == "kill":
            os._exit(1)
        if action == "fail":
            raise ConnectionResetError(f"connection reset while reading {key}")
        if action == "block":
            wait_until((self.faults.directory / "unblocked").exists)

    async def get(self, key, prototype, byte_range=None):
        await asyncio.to_thread(self._trigger, key)
        return await super().get(key, prototype, byte_range)

    def get_sync(self, key, **options):
        self._trigger(key)
        return self._store.get_sync(key, **options)


def open_faulty_array(path, faults):
    return zarr.open_array(FaultyStore(LocalStore(path, read_only=True), faults), mode="r")


def assert_identical(model, expected):
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    assert (model.inertia_, model.n_passes_, model.n_iter_) == (expected.inertia_, expected.n_passes_, expected.n_iter_)
    assert model.history_ == expected.history_
