"""Dispatch rules for PyTorch's `grid_sample`. PyTorch's results are contiguous, whatever the inputs' layouts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from migx import ops
from migx.arrays import is_innermost_axis
from migx.torch.decisions import DispatchDecision, DispatchRule
from migx.torch.fallback import (
    EMPTY,
    FULL_PRECISION_DTYPES,
    INVALID,
    UnsupportedCall,
    require_batch,
    require_dtype,
    require_faster,
    require_supported,
    run_finite,
)
from migx.torch.tensor_launch import CPU, MIN_VECTOR_CHANNELS, BatchInput, TensorLaunch, TensorLayout, copy_to_format

# By PyTorch's enumerators. A mode has its number of taps per axis.
_MODES = {0: ("linear", 2), 1: ("nearest", 1), 2: ("cubic", 4)}
_PADDING_MODES = {0: "zeros", 1: "border", 2: "reflection"}
_GRADIENT_NAMES = {(True, True): "both", (True, False): "t", (False, True): "grid"}  # by `output_mask`
MIN_TRANSPOSED_CHANNELS = 32
# Only PyTorch's vectorized kernels, the 2-D ones, compute positions with a fused multiply-add.
_FUSED_RANKS = () if torch.backends.cpu.get_cpu_capability() == "DEFAULT" else (2,)


class _UnfusedGridSample(ops.GridSample):
    fuses_offset: ClassVar[bool] = False


class _UnfusedGridSampleGrad(ops.GridSampleGrad):
    fuses_offset: ClassVar[bool] = False


@functools.cache
def _create_operator(rank: int, mode: int, padding_mode: int, align_corners: bool, wrt: str | None) -> Any:
    """Return the gradient operator with respect to `wrt`, or the forward operator if it is None."""
    options: Any = {"mode": _MODES[mode][0], "padding_mode": _PADDING_MODES[padding_mode]}
    options["align_corners"] = align_corners
    if wrt is None:
        return (ops.GridSample if rank in _FUSED_RANKS else _UnfusedGridSample)(**options)
    return (ops.GridSampleGrad if rank in _FUSED_RANKS else _UnfusedGridSampleGrad)(**options, wrt=wrt)


def _describe_inputs(rank: int, x: Tensor, grid: Tensor, mode: int, padding_mode: int) -> tuple[BatchInput, BatchInput]:
    """Return how the kernel reads `x` and `grid`, or raise `UnsupportedCall`."""
    require_supported(mode in _MODES and padding_mode in _PADDING_MODES and grid.ndim == rank + 2, INVALID)
    layout = TensorLayout(x)
    sample_count = math.prod(layout.shape[:2]) * math.prod(grid.shape[1:-1])
    read_count = sample_count * _MODES[mode][1] ** rank
    # PyTorch computes the positions of a 16-bit grid in 16 bits.
    require_batch(layout, rank, FULL_PRECISION_DTYPES)
    require_dtype(grid.dtype, [layout.dtype])
    require_supported(sample_count, EMPTY)
    # Either `x` or the samples must be transposed if `x` is channels-last.
    is_channels_last = layout.strides[1] == 1 and layout.shape[1] > 1
    is_channels_last &= layout.shape[1] >= MIN_VECTOR_CHANNELS or layout.element_count > sample_count
    x_input = BatchInput(x, is_channels_last)
    if rank == 2:  # PyTorch's kernel is vectorized, and transposes nothing
        require_faster(_MODES[mode][0] != "nearest", "nearest sampling of images")
        is_interleaved = layout.strides[1] == 1 < layout.shape[1] < MIN_TRANSPOSED_CHANNELS
        require_faster(not is_interleaved, f"few channels with strides {layout.strides}; keep the input contiguous")
    is_worth_copying = not x_input.needs_copy or layout.element_count <= read_count
    require_faster(is_worth_copying, f"few samples of an input with strides {layout.strides}; keep it contiguous")
    grid_input = BatchInput(grid)
    if grid_input.needs_copy and grid[0].movedim(-1, 0).is_contiguous():  # a permuted flow field is read in place
        grid_input.layout, grid_input.needs_copy = TensorLayout(grid).convert(), False
    return x_input, grid_input


def _require_exact_reflection(x: Tensor, grid: Tensor) -> None:
    """Where positions are too large for the dtype to hold each pixel's index, reflections depend on the formula."""
    low, high = torch.aminmax(grid)
    is_inexact = max(-low.item(), high.item()) * max(x.shape[2:]) * torch.finfo(grid.dtype).eps > 0.5
    require_supported(not is_inexact, "reflection of huge coordinates")


def decide_forward(
    rank: int, x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool
) -> DispatchDecision:
    x_input, grid_input = _describe_inputs(rank, x, grid, mode, padding_mode)
    op = _create_operator(rank, mode, padding_mode, align_corners, None)
    launch = TensorLaunch(op, [x_input.layout, grid_input.layout], torch.contiguous_format)
    is_reflected = op.padding_mode == "reflection"

    def run_forward(x: Tensor, grid: Tensor, *_: Any) -> Tensor:
        if is_reflected:
            _require_exact_reflection(x, grid)
        y = launch.allocators[0]()
        run_finite(launch.kernel_launch, x_input.convert(x), grid_input.convert(grid), y)
        return y if launch.has_result_format else copy_to_format(y, torch.contiguous_format)

    return DispatchDecision(run_forward, launch)


def decide_backward(
    rank: int, dy: Tensor, x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool,
    output_mask: Sequence[bool],
) -> DispatchDecision:  # fmt: skip
    x_input, grid_input = _describe_inputs(rank, x, grid, mode, padding_mode)
    needs_dx, needs_dgrid = output_mask
    require_supported(needs_dx or needs_dgrid, EMPTY)
    require_supported(dy.ndim == rank + 2, INVALID)
    is_channels_last = is_innermost_axis(x_input.layout, 1)
    # With few samples, transposing the gradient of `x` takes longer than PyTorch's whole call.
    require_faster(
        not (is_channels_last and needs_dx and x.numel() > 16 * dy.numel()),
        "few samples of a channels-last input; keep it contiguous",
    )
    dy_input = BatchInput(dy, is_channels_last)
    op = _create_operator(rank, mode, padding_mode, align_corners, _GRADIENT_NAMES[needs_dx, needs_dgrid])
    launch = TensorLaunch(op, [dy_input.layout, x_input.layout, grid_input.layout], torch.contiguous_format)
    is_reflected = op.padding_mode == "reflection"

    def run_backward(dy: Tensor, x: Tensor, grid: Tensor, *_: Any) -> tuple[Tensor | None, Tensor]:
        results = launch.allocate_results()
        try:
            run_finite(
                launch.kernel_launch, dy_input.convert(dy), x_input.convert(x), grid_input.convert(grid), *results
            )
            if is_reflected:
                _require_exact_reflection(x, grid)
        except UnsupportedCall:
            # PyTorch's 2-D kernel writes out of bounds where padding gives a NaN position.
            positions = grid - grid if is_reflected else grid
            if rank != 2 or op.padding_mode == "zeros" or not positions.isnan().any():
                raise
        dx = results[0] if launch.has_result_format else copy_to_format(results[0], torch.contiguous_format)
        # PyTorch returns a tensor for the grid whatever `output_mask` says.
        dgrid = results[-1] if needs_dgrid else torch.zeros(grid.shape, dtype=grid.dtype, device=CPU)
        return dx if needs_dx else None, dgrid

    return DispatchDecision(run_backward, launch)


_DIRECTIONS: dict[str, DispatchRule] = {"": decide_forward, "_backward": decide_backward}
DISPATCH_RULES: dict[str, DispatchRule] = {
    f"grid_sampler_{rank}d{suffix}": functools.partial(rule, rank)
    for rank in (2, 3)
    for suffix, rule in _DIRECTIONS.items()
}
