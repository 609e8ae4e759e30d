"""Devices, and the selection of the current one."""

from __future__ import annotations

import functools
import operator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from migx import machine
from migx.device.thread_count import expire_affinity, get_default_thread_count
from migx.errors import ArgumentError, format_value
from migx.kernels.runtime import isa
from migx.kernels.runtime.executor import has_openmp

MAX_THREADS = 1024

_device_stack: ContextVar[tuple[Device, ...]] = ContextVar("migx_devices", default=())


def _validate_count(name: str, value: Any, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= maximum:
        raise ArgumentError(f"Device: {name}: expected an integer in [1, {maximum}], got {format_value(value)}")
    return operator.index(value)


@dataclass(frozen=True, init=False)
class Device:
    """A set of workers, called tiles, over which operators partition their output.

    `tiles` is the number of tiles (default: one per thread). `tile_bytes` is the private memory of each tile (default:
    the L2 cache size). `threads` is the number of threads that run the tiles (default: one per usable core, up to
    `tiles`). Unless `threads` is specified, a call uses fewer threads while the cores are oversubscribed.

    `with device:` makes the device current for this thread or task. Results are bit-identical on every device.
    """

    tiles: int
    tile_bytes: int
    threads: int

    def __init__(self, tiles: int | None = None, tile_bytes: int | None = None, threads: int | None = None) -> None:
        if tiles is not None:
            tiles = _validate_count("tiles", tiles, 1 << 20)
        tile_bytes = _validate_count(
            "tile_bytes", machine.get_cache_bytes(2) if tile_bytes is None else tile_bytes, 1 << 40
        )
        if throttles_threads := threads is None:
            expire_affinity()
            threads = min(get_default_thread_count(), tiles or MAX_THREADS, MAX_THREADS)
        threads = _validate_count("threads", threads, MAX_THREADS)
        vars(self).update(
            tiles=tiles or threads, tile_bytes=tile_bytes, threads=threads, _throttles_threads=throttles_threads
        )

    @functools.cached_property
    def throttles_threads(self) -> bool:
        """Whether `threads` is only a maximum."""
        return vars(self)["_throttles_threads"]

    @functools.cached_property
    def key(self) -> bytes:
        """The device's identity in cache keys. Unlike a dataclass, `bytes` caches its hash."""
        return f"{self} {self.throttles_threads}".encode()

    def __enter__(self) -> Device:
        _device_stack.set((*_device_stack.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _device_stack.set(_device_stack.get()[:-1])


@functools.cache
def _create_default_device(thread_count: int) -> Device:
    device = Device(threads=min(thread_count, MAX_THREADS))
    vars(device)["_throttles_threads"] = True
    return device


def get_entered_device() -> Device | None:
    """Return the device of the innermost `with device:` block, or None outside of one."""
    stack = _device_stack.get()
    return stack[-1] if stack else None


def get_active_device() -> Device:
    """Return the current device. Unlike `current_device`, use the cached CPU affinity, to keep operator calls fast."""
    stack = _device_stack.get()
    return stack[-1] if stack else _create_default_device(get_default_thread_count())


def current_device() -> Device:
    """Return the device of the innermost `with device:` block, or else the default device for the usable cores."""
    expire_affinity()
    return get_active_device()


def describe_runtime() -> str:
    """Return two lines that describe the instruction set and the current device."""
    return (
        f"instruction set: {isa.current} (available: {', '.join(isa.AVAILABLE)})\n"
        f"device: {current_device()}{'' if has_openmp else '; built without OpenMP, so it uses one thread'}"
    )
