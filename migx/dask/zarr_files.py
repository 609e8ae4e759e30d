"""Zarr reads through the buffer cache. In a worker, page faults on new memory would dominate a task's time."""

import asyncio
import os
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, LocalStore, StorePath

from migx.arrays import Layout
from migx.device.buffer_view import allocate_array
from migx.dtypes import Array


class _BufferCacheStore(LocalStore):
    """A local store that reads whole files into buffers from the buffer cache."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if prototype is None or byte_range is not None:
            return await super().get(key, prototype, byte_range)
        try:
            return prototype.buffer.from_array_like(await asyncio.to_thread(_read_file, self.root / key))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):  # a chunk that was never written
            return None


def _read_file(path: Path) -> Array:
    with path.open("rb") as file:
        data = allocate_array(Layout.create_dense(np.dtype("u1"), [os.fstat(file.fileno()).st_size]))
        return data[: file.readinto(data.data)]


def read_region(region: Array, array: Any, box: tuple[slice, ...]) -> None:
    """Read `box` of the Zarr `array` into `region`."""
    if region.size:
        buffer = default_buffer_prototype().nd_buffer.from_numpy_array(region)
        reopen_with_buffer_pool(array).get_basic_selection(box, out=buffer)


def reopen_with_buffer_pool(array: Any) -> Any:
    """Return `array`, reopened on a `_BufferCacheStore` if it is in local files. Zarr still does the decoding."""
    if type(array.store) is LocalStore:
        root = array.store.root
    elif type(array.store) is FsspecStore and type(getattr(array.store.fs, "sync_fs", None)) is LocalFileSystem:
        root = Path(array.store.path)  # `from_zarr` opens a local path this way
    else:
        return array
    store_path = StorePath(_BufferCacheStore(root, read_only=True), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, store_path, array.config))
