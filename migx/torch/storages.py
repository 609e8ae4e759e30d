"""A pool of storages for large results, because page faults on new memory cost more than most kernels.

These are ordinary PyTorch storages of the exact size, so a result can be resized, shared and saved like any tensor.
"""

import itertools
import sys
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from migx.device.launch_cache import register_clear_callback
from migx.device.locking import Mutex
from migx.machine import get_memory_bytes

MIN_POOLED_BYTES = 1 << 20  # the system allocator already reuses smaller blocks
MAX_STORAGE_COUNT = 64
MAX_IDLE_BYTES_AFTER_MISS = 256 << 20  # a miss indicates that the result sizes have changed


class _PooledStorage(NamedTuple):
    storage: torch.UntypedStorage
    address: int
    size_bytes: int

    def get_reference_counts(self) -> tuple[int, int, int]:
        """Return the storage's C++ use count, Python reference count and weak reference count."""
        tensor_count = torch._C._storage_Use_Count(self.storage._cdata)
        return tensor_count, sys.getrefcount(self.storage), weakref.getweakrefcount(self.storage)

    def is_idle(self) -> bool:
        return self.get_reference_counts() == _IDLE_REFERENCE_COUNTS

    def is_unchanged(self) -> bool:
        """Return whether the storage has its original memory, and is still resizable and not shared."""
        storage = self.storage
        return (storage.data_ptr(), storage.nbytes()) == self[1:] and storage.resizable() and not storage.is_shared()


def _measure_idle_reference_counts() -> tuple[int, int, int] | None:
    """Return the reference counts of an idle storage, or None, which disables reuse, if they miss a reference."""
    tensor = torch.empty(1, device="cpu")
    entry = _PooledStorage(tensor.untyped_storage(), 0, 0)
    counts_with_tensor = entry.get_reference_counts()
    del tensor
    idle_counts, _storage = entry.get_reference_counts(), entry.storage
    return idle_counts if idle_counts not in (counts_with_tensor, entry.get_reference_counts()) else None


_IDLE_REFERENCE_COUNTS = _measure_idle_reference_counts()
_probe_counter = itertools.count()
_pool: list[_PooledStorage] = []  # least recently used first
_synchronized = Mutex()


@_synchronized
def allocate_pooled_tensor(
    size_bytes: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Return an uninitialized dense tensor of `size_bytes`, in an idle storage of that size if the pool has one."""
    # Probe one entry per call. Otherwise a resized or shared storage might never be released.
    if _pool and not _pool[probe_index := next(_probe_counter) % len(_pool)].is_unchanged():
        del _pool[probe_index]
    for index in reversed(range(len(_pool))):
        if (
            _pool[index].size_bytes == size_bytes
            and _pool[index].is_idle()
            and (entry := _pool.pop(index)).is_unchanged()
        ):
            _pool.append(entry)
            return torch.empty(0, dtype=dtype, device="cpu").set_(entry.storage, 0, shape, strides)
    _evict_storages(size_bytes)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if size_bytes <= get_memory_bytes() // 16:
        _pool.append(_PooledStorage(tensor.untyped_storage(), tensor.data_ptr(), size_bytes))
    return tensor


def _evict_storages(size_bytes: int) -> None:
    """Drop changed storages, then the least recently used, until adding `size_bytes` respects the pool's limits."""
    _pool[:] = filter(_PooledStorage.is_unchanged, _pool)
    idle_flags = [entry.is_idle() for entry in _pool]
    idle_bytes, total_bytes = (
        sum(entry.size_bytes for entry in entries) for entries in (itertools.compress(_pool, idle_flags), _pool)
    )
    while _pool and (
        idle_bytes > MAX_IDLE_BYTES_AFTER_MISS
        or total_bytes + size_bytes > get_memory_bytes() // 16
        or len(_pool) >= MAX_STORAGE_COUNT
    ):
        evicted_bytes = _pool.pop(0).size_bytes
        idle_bytes, total_bytes = idle_bytes - evicted_bytes * idle_flags.pop(0), total_bytes - evicted_bytes


@_synchronized
def clear_storage_pool() -> None:
    """Drop the pool's references to all storages."""
    _pool.clear()


register_clear_callback(clear_storage_pool)
