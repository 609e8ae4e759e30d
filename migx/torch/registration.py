"""Registration of migx's kernels with PyTorch's dispatcher.

The dispatcher takes no lock to call a kernel, so unregistering one can crash any other thread. Kernels are therefore
unregistered only while the process has a single thread. Otherwise they stay registered and forward each call.
"""

import contextlib
import functools
import multiprocessing
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from migx.device.locking import Mutex
from migx.torch import deform_conv, detection, grid_sampling, pooling, regions, upsampling
from migx.torch.compilation.graph_pass import install_pass
from migx.torch.mask_pasting import set_pasting
from migx.torch.overrides import Kernel, create_composite_overrides, create_override, enable_tokens
from migx.torch.storages import clear_storage_pool

_synchronized = Mutex()
_libraries: dict[str, Any] = {}  # by namespace
_is_registered = False  # true once all kernels are registered; an interrupt may leave `_libraries` incomplete


def _silence_override_warning() -> None:
    """Trigger and suppress, at import, the warning that PyTorch emits for the first override in a process.

    `enable` cannot filter it safely: `catch_warnings` changes every thread's filters, and an interrupt can leave its
    lock held.
    """
    library: Any = torch.library.Library("migx", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define("_unused() -> ()")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            library.impl("_unused", lambda: None, "CPU", allow_override=True)
    library._destroy()


class _InheritedState:
    """Enables migx in a process that is spawned, or forked from a server, while migx is enabled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_state, (bool(enable_tokens),)


def _restore_state(is_enabled: bool) -> _InheritedState:
    if is_enabled:
        enable()
    return _InheritedState()


_silence_override_warning()
install_pass()  # already now, so that code which is compiled before `enable` is not reused after it


@functools.cache
def _create_kernels() -> list[tuple[str, Kernel, str]]:
    """Return (qualified name, kernel, dispatch key) for each override. Call it only while none is registered."""
    kernels = []
    for namespace, rules in (
        ("aten", pooling.DISPATCH_RULES | upsampling.DISPATCH_RULES | grid_sampling.DISPATCH_RULES),
        ("torchvision", detection.DISPATCH_RULES | regions.DISPATCH_RULES | deform_conv.DISPATCH_RULES),
    ):
        for name, rule in rules.items():
            original_kernel = torch.library.get_kernel(f"{namespace}::{name}", "CPU").call_boxed
            if name == "roi_align":
                original_kernel = functools.partial(detection.call_torchvision, original_kernel)
            kernels.append((f"{namespace}::{name}", create_override(name, rule, original_kernel), "CPU"))
    for name, rule in pooling.COMPOSITE_RULES.items():
        overrides = create_composite_overrides(name, rule)
        kernels += [(f"aten::{name}", kernel, dispatch_key) for dispatch_key, kernel in overrides.items()]
    for name in regions.INDEXED_OPERATORS:
        original_kernel = torch.library.get_kernel(f"torchvision::{name}", "AutogradCPU").call_boxed
        kernels.append((f"torchvision::{name}", regions.create_autograd_override(original_kernel), "AutogradCPU"))
    return kernels


@_synchronized
def _acquire_token(token: object) -> None:
    global _is_registered
    enable_tokens.add(token)
    set_pasting(True)
    # Each new `Process` copies this dict, and is pickled for its child.
    multiprocessing.current_process()._config["migx"] = _InheritedState()  # type: ignore[attr-defined]
    if _is_registered:
        return
    for namespace in {"aten", "torchvision"}.difference(_libraries):
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
    for name, kernel, dispatch_key in _create_kernels():
        _libraries[name.partition("::")[0]].impl(name, kernel, dispatch_key, with_keyset=True, allow_override=True)
    _is_registered = True


@_synchronized
def _release_token(token: object | None) -> None:
    """Release `token`, or all tokens if it is None, and unregister the kernels if that is safe."""
    global _is_registered
    enable_tokens.difference_update(enable_tokens.copy() if token is None else [token])
    if enable_tokens:
        return
    multiprocessing.current_process()._config.pop("migx", None)  # type: ignore[attr-defined]
    set_pasting(False)
    clear_storage_pool()
    if len(sys._current_frames()) == 1:
        _is_registered = False
        while _libraries:
            _libraries.popitem()[1]._destroy()
        _create_kernels.cache_clear()


def enable() -> None:
    """Run CPU pooling, upsampling, `grid_sample`, and torchvision's detection operators on migx's kernels.

    This applies to the whole process and the workers that it starts, until `disable()`, and is thread-safe. Calls that
    migx does not support or would not speed up fall back to PyTorch; `report()` lists the reasons.
    """
    install_pass()
    _acquire_token(enable)


def disable() -> None:
    """Restore PyTorch's own kernels, even inside open `enabled()` blocks, and release the pooled result storages."""
    _release_token(None)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Enable migx, as `enable()` does, for the duration of a `with` block.

    It stays enabled for the whole process while any thread is inside such a block, or if `enable()` was called.
    """
    token = object()
    try:
        _acquire_token(token)
        yield
    finally:
        _release_token(token)
