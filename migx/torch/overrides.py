"""The kernels that migx registers with PyTorch's dispatcher, and their call counts."""

import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from migx.device.cache_key import make_layout_key
from migx.device.device import get_active_device
from migx.device.launch_cache import get_cache_entry, put_cache_entry
from migx.errors import Error
from migx.torch.decisions import DispatchDecision, DispatchRule
from migx.torch.fallback import UnsupportedCall, get_fallback_reason

Kernel = Callable[..., Any]  # takes the dispatch keys, then the operator's arguments

TAKEN = "taken"
MAX_REPORT_ROWS = 1000  # a reason may hold sizes or strides, of which there is no limit
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_BACKEND_SELECT = torch.DispatchKey.BackendSelect
# The dispatch keys of an eager CPU tensor, with no transform, mode or subclass below autograd.
_EAGER_KEYS = _CPU_KEYS.add(_BACKEND_SELECT).add(torch.DispatchKey.AutogradCPU).raw_repr()
_INFERENCE_KEYS = _CPU_KEYS.add(_BACKEND_SELECT).raw_repr()


class _ThreadState(threading.local):
    is_decomposing = False  # inside the fallback of a composite operator, whose call is already counted


# `enable` itself, and one token per open `enabled` block. migx is enabled while the set is not empty.
enable_tokens: set[object] = set()
_thread_state = _ThreadState()
_call_counts: dict[tuple[str, str], int] = defaultdict(int)


def _decide_dispatch(rule: DispatchRule, args: tuple[Any, ...]) -> DispatchDecision:
    try:
        return rule(*args)
    except (UnsupportedCall, Error) as error:
        return DispatchDecision(get_fallback_reason(error))


def create_override(name: str, rule: DispatchRule, original_kernel: Kernel) -> Kernel:
    """Return a kernel for operator `name` that runs the calls that `rule` supports in migx.

    It falls back to `original_kernel` for other calls, and for all calls while `enable_tokens` is empty.
    """
    taken_key = name, TAKEN

    def dispatch_call(keyset: Any, *args: Any) -> Any:
        if not enable_tokens:
            return original_kernel(keyset, *args)
        key = name, get_active_device().key, make_layout_key(args, torch.Tensor)
        if (decision := get_cache_entry(key)) is None:
            decision = _decide_dispatch(rule, args)
            if decision.is_cacheable:
                put_cache_entry(key, decision)
        if isinstance(call := decision.call, str):
            reason = call
        else:
            try:
                result = call(*args)
                _call_counts[taken_key] += 1
                return result
            except (UnsupportedCall, Error) as error:
                reason = get_fallback_reason(error)
        if not _thread_state.is_decomposing:
            is_listed = (name, reason) in _call_counts or len(_call_counts) < MAX_REPORT_ROWS
            _call_counts[name, reason if is_listed else "further reasons"] += 1
        return original_kernel(keyset, *args)

    return dispatch_call


def create_composite_overrides(name: str, rule: DispatchRule) -> dict[str, Kernel]:
    """Return the kernels of the composite operator `name`, by dispatch key.

    Autograd differentiates a composite operator through its decomposition, so calls that may be differentiated or
    traced are decomposed. With a kernel under the CPU key itself, `torch.export` would no longer decompose it.
    """
    op = getattr(torch.ops.aten, name).default

    def decompose_call(*args: Any) -> Any:
        """Run the C++ decomposition. `op.decompose` prefers the Python one, whose errors and strides differ."""
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args)

    def decompose_unsupported_call(_: Any, *args: Any) -> Any:
        try:
            _thread_state.is_decomposing = True
            return decompose_call(*args)
        finally:
            _thread_state.is_decomposing = False

    override = create_override(name, rule, decompose_unsupported_call)

    def dispatch_autograd(keyset: Any, x: torch.Tensor, *options: Any) -> Any:
        is_eager = keyset.raw_repr() == _EAGER_KEYS and not x.requires_grad
        if not is_eager or forward_ad._current_level >= 0:
            return decompose_call(x, *options)
        return override(keyset, x, *options)

    def dispatch_inference(keyset: Any, *args: Any) -> Any:
        if keyset.raw_repr() == _INFERENCE_KEYS:
            return override(keyset, *args)
        return op.redispatch(keyset.remove(_BACKEND_SELECT), *args)

    return {"AutogradCPU": dispatch_autograd, "BackendSelect": dispatch_inference}


class Report(dict[tuple[str, str], int]):
    """Call counts by (PyTorch operator, outcome). The outcome is "taken" or the reason for the fallback."""

    def __str__(self) -> str:
        return "\n".join(f"{count:8}  {name}: {outcome}" for (name, outcome), count in sorted(self.items()))


def report(*, reset: bool = False) -> Report:
    """Return the counts of the calls that migx handled and of those that fell back to PyTorch.

    The result is a dict that prints as a table. Its keys are (operator name, outcome), where the outcome is "taken" or
    the reason for the fallback, with its remedy if it has one. `reset=True` also clears the counts.
    """
    counts = Report(_call_counts)
    if reset:
        _call_counts.clear()
    return counts
