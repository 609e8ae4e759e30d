"""Formulas in terms of other operators, for the derivatives and the ONNX operators that have no kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_PYTORCH_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def pair_sides(level_sizes: Sequence[int]) -> list[Sequence[int]]:
    """Return `(H, W)` for each level, from the flat list that the operators take."""
    return [level_sizes[index : index + 2] for index in range(0, len(level_sizes), 2)]


def _promote_tensors(*tensors: Tensor) -> list[Tensor]:
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def decompose_grid_sample(t: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    if t.ndim == 3:  # PyTorch has no 1-D sampler
        grid = torch.cat([grid, torch.zeros_like(grid)], -1)
        return decompose_grid_sample(t[:, :, None], grid[:, None], mode, padding_mode, align_corners)[:, :, 0]
    x, grid = _promote_tensors(t, grid)
    y = torch.nn.functional.grid_sample(x, grid, _PYTORCH_MODES[mode], padding_mode, align_corners)
    return (y if t.is_floating_point() else y.round().clamp(torch.iinfo(t.dtype).min, torch.iinfo(t.dtype).max)).to(t)


def decompose_attention(
    value: Tensor, locations: Tensor, weights: Tensor, level_sizes: Sequence[int], point_counts: Sequence[int] | None
) -> Tensor:
    """Sample each level with one image per head, and accumulate the weighted sums."""
    result_dtype, (batch_size, _, head_count, _) = value.dtype, value.shape
    value, locations, weights = _promote_tensors(value, locations, weights)
    if not point_counts:
        point_counts = [weights.shape[4]] * weights.shape[3]
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    images = value.permute(0, 2, 3, 1).flatten(0, 1)
    grid, weights = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (2 * locations - 1, weights))
    result: Any = 0
    first_pixel = first_point = 0
    for (height, width), point_count in zip(pair_sides(level_sizes), point_counts, strict=True):
        level = images.narrow(2, first_pixel, height * width).reshape(*images.shape[:2], height, width)
        samples = decompose_grid_sample(level, grid.narrow(2, first_point, point_count), "linear", "zeros", False)
        result = result + (samples * weights.narrow(2, first_point, point_count)[:, None]).sum(3)
        first_pixel, first_point = first_pixel + height * width, first_point + point_count
    return result.unflatten(0, (batch_size, head_count)).permute(0, 3, 1, 2).flatten(2).to(result_dtype)


def compute_lp_pool_gradient(dy: Tensor, t: Tensor, p: float, **window: Any) -> Tensor:
    """Return `sign(t) * abs(t) ** (p - 1)` times the sum of `dy / y ** (p - 1)` over the windows of each element."""
    x = t.double() if p > 2 else _promote_tensors(t)[0]  # higher powers overflow float32
    y = torch.ops.migx.lp_pool(x, **window, p=p)
    element_counts = torch.ops.migx.lp_pool(torch.ones_like(x[:1, :1]), **window, p=1.0)
    scaled_dy = dy.to(x) * element_counts * (y != 0) / y.masked_fill(y == 0, 1) ** (p - 1)
    window_sums = torch.ops.migx.average_pool_backward(scaled_dy, x.detach(), **window, count_include_pad=False)
    return (window_sums * (x.sign() if p == 1 else x * x.abs() ** (p - 2))).to(t)
