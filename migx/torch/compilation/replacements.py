"""Functions with the signatures of `torch.nn.functional`'s that call the opaque operators.

Dynamo has validated the arguments by running the original on fake tensors. Parameters have PyTorch's names.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from migx.torch.compilation.opaque_ops import OPAQUE_OPS


def interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Tensor:  # fmt: skip
    """The original call gives the output's size, and is then dead code."""
    original = F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    rank = input.ndim - 2
    scales = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * rank
    if "area" in mode or any(isinstance(scale, Tensor | torch.SymFloat | torch.SymInt) for scale in scales):
        return original
    options = [None] * rank if recompute_scale_factor else list(scales)
    if mode.startswith("nearest"):
        name = f"upsample_nearest{rank}d" if mode == "nearest" else f"_upsample_nearest_exact{rank}d"
    else:
        name = f"_upsample_{mode}2d_aa" if antialias else f"upsample_{mode}{rank}d"
        options.insert(0, bool(align_corners))
    return OPAQUE_OPS[name](input, original.shape[2:], *options)


def max_pool(
    rank: int, input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    args = input, kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    if not (return_indices or (input.requires_grad and torch.is_grad_enabled())):
        return OPAQUE_OPS[f"max_pool{rank}d"](*args)
    results = OPAQUE_OPS[f"max_pool{rank}d_with_indices"](*args)
    return results if return_indices else results[0]


def average_pool(rank: int, input: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **options: Any) -> Any:
    return OPAQUE_OPS[f"avg_pool{rank}d"](input, kernel_size, stride or kernel_size, *args, **options)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Any:
    """Inductor does not decompose the sampling of volumes."""
    modes = ("bilinear", "nearest", "bicubic").index(mode), ("zeros", "border", "reflection").index(padding_mode)
    function = OPAQUE_OPS["grid_sampler_2d"] if input.ndim == 4 else torch.grid_sampler
    return function(input, grid, *modes, bool(align_corners))


def _bind_rank(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """FX needs a name for each target."""
    return functools.wraps(function)(lambda *args, **options: function(rank, *args, **options))


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.interpolate: interpolate,
    F.grid_sample: grid_sample,
    **{getattr(F, f"avg_pool{rank}d"): _bind_rank(average_pool, rank) for rank in (2, 3)},
    **{getattr(module, f"max_pool{rank}d"): _bind_rank(max_pool, rank) for module in (F, torch) for rank in (2, 3)},
}
