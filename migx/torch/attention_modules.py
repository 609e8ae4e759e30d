"""Routes the deformable attention of `transformers` modules to migx, one instance at a time.

The modules are recognized by the names in their code, so that `transformers` is never imported. Each `_adapt_*`
function takes the original implementation, then the arguments that the models pass to it.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from migx.errors import Error
from migx.torch.functional import deformable_attention

CORE_CLASS_NAME = "MultiScaleDeformableAttention"  # a submodule: Deformable DETR, Grounding DINO, RT-DETR
FUNCTION_NAME = "multi_scale_deformable_attention"  # a global of `forward`: Mask2Former
V2_FUNCTION_NAME = "multi_scale_deformable_attention_v2"  # a global of `forward`: RT-DETRv2
V2_ATTRIBUTE_NAME = "ms_deformable_attn_core"  # that function as an attribute: D-FINE


def _try_attention(
    value: Tensor, level_sizes: Any, locations: Tensor, weights: Tensor, point_counts: Sequence[int] | None = None
) -> Tensor | None:
    """Return migx's result in the dtype of the original's, or None if the original must run."""
    tensors = value, locations, weights
    if any(tensor.device.type != "cpu" for tensor in tensors) or forward_ad._current_level >= 0:
        return None
    dtypes = [tensor.dtype for tensor in tensors]
    is_autocast = torch.is_autocast_enabled("cpu") and torch.float64 not in dtypes  # it samples in float32
    if not is_autocast and not dtypes[0] == dtypes[1] == dtypes[2]:
        return None
    try:
        result = deformable_attention(value, level_sizes, locations, weights, point_counts=point_counts)
    except Error:
        return None
    return result.float() if is_autocast else result


def _adapt_function(
    original: Callable[..., Tensor], value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:  # fmt: skip
    args = value, value_spatial_shapes, sampling_locations, attention_weights
    result = _try_attention(*args)
    return original(*args) if result is None else result


def _adapt_v2_function(
    original: Callable[..., Tensor], value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor,
    attention_weights: Tensor, num_points_list: Sequence[int], method: str = "default",
) -> Tensor:  # fmt: skip
    args = value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list
    result = _try_attention(*args) if method == "default" else None
    return original(*args, method) if result is None else result


_ADAPTERS: dict[str, Callable[..., Tensor]] = {FUNCTION_NAME: _adapt_function, V2_FUNCTION_NAME: _adapt_v2_function}


def _override_core_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(
        self: nn.Module, value: Tensor, value_spatial_shapes: Any, value_spatial_shapes_list: Any,
        level_start_index: Any, sampling_locations: Tensor, attention_weights: Tensor, im2col_step: int,
    ) -> Tensor:  # fmt: skip
        result = _try_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)
        if result is not None:
            return result
        level_args = value_spatial_shapes, value_spatial_shapes_list, level_start_index
        return original(self, value, *level_args, sampling_locations, attention_weights, im2col_step)

    return forward


def _find_global_function(forward: Any) -> str | None:
    """Return the name of the attention function that `forward` calls, if any."""
    names = forward.__code__.co_names if isinstance(forward, types.FunctionType) else ()
    return next((name for name in _ADAPTERS if name in names and name in forward.__globals__), None)


def _rebind_global_function(forward: Any, name: str) -> Callable[..., Any]:
    """Return a copy of `forward` with its own globals, in which the function `name` is adapted."""
    namespace = forward.__globals__ | {name: functools.partial(_ADAPTERS[name], forward.__globals__[name])}
    # `torch.compile` would look globals up in the module of this name, and it caches graphs by code object.
    del namespace["__name__"]
    code = forward.__code__.replace()
    return types.FunctionType(code, namespace, None, forward.__defaults__, forward.__closure__, forward.__kwdefaults__)


@functools.cache
def _derive_class(base: Any) -> type[nn.Module]:
    """Return a subclass of `base` that runs migx. It has the same name, by which `transformers` selects modules."""
    name = _find_global_function(base.forward)
    forward = _rebind_global_function(base.forward, name) if name else _override_core_forward(base.forward)

    def reduce_instance(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _create_instance, (base,), self.__getstate__()  # type: ignore[no-untyped-call]

    members = {"forward": forward, "__reduce_ex__": reduce_instance, "__module__": __name__, "_runs_migx": True}
    return type(base.__name__, (base,), members)


def _create_instance(base: Any) -> nn.Module:
    """Unpickle an instance of a derived class, which cannot be imported by name. Saved models refer to this name."""
    return object.__new__(_derive_class(base))


def _has_core_function(module: nn.Module) -> bool:
    return getattr(vars(module).get(V2_ATTRIBUTE_NAME), "__name__", None) == V2_FUNCTION_NAME


def is_original_attention(module: nn.Module) -> bool:
    """Return whether `module` itself computes deformable attention, and does not run migx yet."""
    module_class = type(module)
    return not hasattr(module_class, "_runs_migx") and (
        module_class.__name__ == CORE_CLASS_NAME
        or _has_core_function(module)
        or _find_global_function(module_class.forward) is not None
    )


def run_attention_probe(module: Any) -> tuple[Tensor, Tensor]:
    """Return migx's result and that of the original attention of `module`, for a small input."""
    generator, level_sizes = torch.Generator().manual_seed(0), [(5, 7), (3, 2)]
    value, locations, weights = (
        torch.rand(shape, generator=generator, dtype=torch.float32)
        for shape in [(2, 41, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)]
    )
    locations = 1.4 * locations - 0.2  # some are outside the levels
    actual, forward = deformable_attention(value, level_sizes, locations, weights), type(module).forward
    v2_args = value, level_sizes, locations.flatten(3, 4), weights.flatten(3), [3, 3]
    if _has_core_function(module):
        return actual, getattr(module, V2_ATTRIBUTE_NAME)(*v2_args, module.decoder_method)
    if (name := _find_global_function(forward)) == V2_FUNCTION_NAME:
        return actual, forward.__globals__[name](*v2_args, module.method)
    if name:
        return actual, forward.__globals__[name](value, level_sizes, locations, weights)
    level_args = torch.tensor(level_sizes), level_sizes, torch.tensor([0, 35])
    return actual, forward(module, value, *level_args, locations, weights, 64)


def replace_attention(module: Any) -> None:
    """Make `module` run migx. It keeps its identity, parameters and hooks."""
    if _has_core_function(module):
        vars(module)[V2_ATTRIBUTE_NAME] = functools.partial(_adapt_v2_function, vars(module)[V2_ATTRIBUTE_NAME])
    else:
        module.__class__ = _derive_class(module.__class__)
