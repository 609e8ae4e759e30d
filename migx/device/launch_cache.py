"""The cache of launches, keyed by arguments and layouts. No entry depends on an array's values."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from migx.device.cache_key import clear_operators
from migx.device.locking import Mutex
from migx.geometry.resize_table import clear_resize_tables
from migx.kernels.runtime import buffer_pool
from migx.machine import get_memory_bytes

MAX_ENTRY_COUNT = 1024
MAX_TABLE_BYTES = 256 << 20  # in total; one oversized entry, such as a long 1-D resize, is not counted


class CacheEntry(Protocol):
    """A launch, or an adapter's wrapper around one."""

    @property
    def table_bytes(self) -> int: ...


_entries: OrderedDict[Hashable, Any] = OrderedDict()  # a dict takes linear time to find its oldest entry
_table_bytes = 0  # an upper bound, as it includes the growth of launches that are not cached
_synchronized = Mutex()
_clear_callbacks: list[Callable[[], None]] = [clear_operators, buffer_pool.release_free_buffers]

get_cache_entry = _entries.get
register_clear_callback = _clear_callbacks.append


@_synchronized
def put_cache_entry(key: Hashable, entry: CacheEntry) -> None:
    """Cache `entry` under `key`, evicting the oldest entries: FIFO adds no cost to a hit, and a miss is cheap.

    A signal handler can raise in any call, so no call separates an update of `_entries` from that of `_table_bytes`.
    """
    global _table_bytes
    if key is None or key in _entries:
        return
    size_bytes = entry.table_bytes
    _entries[key] = entry
    _table_bytes += size_bytes
    if _table_bytes > MAX_TABLE_BYTES:
        _enforce_byte_limits()
    while len(_entries) > MAX_ENTRY_COUNT:
        _evict_oldest_entry()


@_synchronized
def add_table_bytes(launch: Any, added_bytes: int) -> None:
    """Add `added_bytes` to `launch.table_bytes`, and so to the entry that holds `launch`, if there is one."""
    global _table_bytes
    launch.table_bytes += added_bytes
    _table_bytes += added_bytes
    if max(_table_bytes, launch.table_bytes) > MAX_TABLE_BYTES:
        _enforce_byte_limits()


def _evict_oldest_entry() -> None:
    global _table_bytes
    key = next(iter(_entries))
    size_bytes = _entries[key].table_bytes
    del _entries[key]
    _table_bytes -= size_bytes if size_bytes <= MAX_TABLE_BYTES else 0


def _enforce_byte_limits() -> None:
    """Keep only the newest oversized entry that memory allows, recount the other entries, and evict the oldest."""
    global _table_bytes
    sizes = {key: entry.table_bytes for key, entry in _entries.items()}
    oversized_keys = [key for key, size_bytes in sizes.items() if size_bytes > MAX_TABLE_BYTES]
    retained_keys = [key for key in oversized_keys if sizes[key] <= get_memory_bytes() // 16][-1:]
    for key in oversized_keys:
        if key not in retained_keys:
            del _entries[key]
    _table_bytes = sum(size_bytes for size_bytes in sizes.values() if size_bytes <= MAX_TABLE_BYTES)
    if _table_bytes > MAX_TABLE_BYTES:
        while _entries and _table_bytes > MAX_TABLE_BYTES * 7 // 8:  # the slack makes recounting rare
            _evict_oldest_entry()


@_synchronized
def clear_launches() -> None:
    """Drop the launches and the axis tables, so that every shape is new again."""
    global _table_bytes
    clear_resize_tables()
    _table_bytes = 0
    _entries.clear()


def empty_cache() -> None:
    """Free migx's cached launches, tables and buffers. Results that are still referenced remain valid."""
    clear_launches()
    for callback in _clear_callbacks:
        callback()
