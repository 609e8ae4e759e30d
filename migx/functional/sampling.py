"""Point sampling: grids and deformable attention, and their gradients."""

from collections.abc import Sequence
from typing import Any

from migx.device.cache_key import get_or_create_operator
from migx.functional.dispatch import Operand, OperatorCall, add_to_module, as_operand, dispatch_call
from migx.functional.spellings import check_mode
from migx.ir import Instruction
from migx.ops import AffineGrid, DeformableAttention, DeformableAttentionGrad, GridSample, GridSampleGrad


def grid_sample(
    t: Any, grid: Any, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False,
    *, out: Any = None,
) -> Any:  # fmt: skip
    """Sample `t` at the points of `grid`, as ONNX's GridSample and PyTorch's `grid_sample` do.

    Args:
        t: `(N, C, H, W)` or `(N, C, D, H, W)`: floats, or integers of 8 or 16 bits.
        grid: `(N, h, w, 2)` or `(N, d, h, w, 3)` floats, as x, y and z. -1 and 1 are the ends of each axis.
        mode: The filter: "nearest" (ties to even), "linear" or "cubic".
        padding_mode: What lies outside `t`: "zeros", "border" or "reflection".
        align_corners: -1 and 1 are the centers of the first and the last pixel, instead of their outer edges.
        out: The array to write to.
    """
    return dispatch_call(_build_grid_sample, (t, grid), (mode, padding_mode, align_corners), out)


def grid_sample_grad(
    dy: Any, t: Any, grid: Any, mode: str = "linear", padding_mode: str = "zeros", align_corners: bool = False,
    *, wrt: str = "both", out: Any = None,
) -> Any:  # fmt: skip
    """Compute `(dt, dgrid)`, the gradients of `grid_sample`, from `dy`, the gradient of its result.

    With `wrt="t"` or `wrt="grid"`, compute and return only that gradient. The other parameters are those of the forward
    call.
    """
    return dispatch_call(_build_grid_sample_grad, (dy, t, grid), (mode, padding_mode, align_corners, wrt), out)


def affine_grid(theta: Any, size: Any, align_corners: bool = False) -> Any:
    """Return the `grid_sample` grid that applies each matrix of `theta`, as ONNX's AffineGrid does.

    Args:
        theta: `(N, 2, 3)` or `(N, 3, 4)` matrices that map positions in the result to positions in the input.
        size: The shape of the result of `grid_sample`: `(N, C, H, W)` or `(N, C, D, H, W)`.
        align_corners: As in `grid_sample`.
    """
    operands, has_size_input = [as_operand(theta, "affine_grid: theta")], isinstance(size, Instruction)
    op = AffineGrid(size=() if has_size_input else size, align_corners=align_corners)
    if has_size_input or isinstance(operands[0], Instruction):
        return add_to_module(op, operands + [size] * has_size_input)
    return op.run(operands)  # type: ignore[arg-type]


def deformable_attention(
    value: Any, level_sizes: Any, locations: Any, weights: Any,
    *, point_counts: Sequence[int] | None = None, out: Any = None,
) -> Any:  # fmt: skip
    """Compute multi-scale deformable attention: for each query and head, a weighted sum of samples of `value`.

    The result is `(N, queries, heads * channels)`, in the dtype of `value`. The samples are never stored.

    Args:
        value: `(N, sum of H * W, heads, channels)`: the pixels of each level in turn.
        level_sizes: `(H, W)` for each level.
        locations: `(N, queries, heads, levels, points, 2)`, as x and y. 0 and 1 are the outer edges of a level, and
            outside it there are zeros.
        weights: `(N, queries, heads, levels, points)`.
        point_counts: The number of points of each level. Levels and points then share one axis.
        out: The array to write to.
    """
    return dispatch_call(_build_attention, (value, locations, weights), (_as_list(level_sizes), point_counts), out)


def deformable_attention_grad(
    dy: Any, value: Any, level_sizes: Any, locations: Any, weights: Any,
    *, point_counts: Sequence[int] | None = None, out: Any = None,
) -> Any:  # fmt: skip
    """Compute `(dvalue, dlocations, dweights)` from `dy`, the gradient of the result of `deformable_attention`.

    The other parameters are those of the forward call.
    """
    options = _as_list(level_sizes), point_counts
    return dispatch_call(_build_attention_grad, (dy, value, locations, weights), options, out)


def _as_list(level_sizes: Any) -> Any:
    """Convert an array or a tensor, so that the call can be cached."""
    return level_sizes.tolist() if hasattr(level_sizes, "tolist") else level_sizes


def _as_operands(function_name: str, **tensors: Any) -> list[Operand]:
    return [as_operand(tensor, f"{function_name}: {name}") for name, tensor in tensors.items()]


def _build_grid_sample(t: Any, grid: Any, *options: Any) -> OperatorCall:
    return get_or_create_operator(_create_grid_operator, False, *options), _as_operands("grid_sample", t=t, grid=grid)


def _build_grid_sample_grad(dy: Any, t: Any, grid: Any, *options: Any) -> OperatorCall:
    operands = _as_operands("grid_sample_grad", dy=dy, t=t, grid=grid)
    return get_or_create_operator(_create_grid_operator, True, *options), operands


def _create_grid_operator(
    is_gradient: bool, mode: Any, padding_mode: Any, align_corners: Any, wrt: Any = "both"
) -> GridSample | GridSampleGrad:
    check_mode("grid_sample", mode, has_presets=False)
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    return GridSampleGrad(wrt=wrt, **attributes) if is_gradient else GridSample(**attributes)


def _build_attention(value: Any, locations: Any, weights: Any, *options: Any) -> OperatorCall:
    operands = _as_operands("deformable_attention", value=value, locations=locations, weights=weights)
    return _create_attention_call(DeformableAttention, operands, *options)


def _build_attention_grad(dy: Any, value: Any, locations: Any, weights: Any, *options: Any) -> OperatorCall:
    operands = _as_operands("deformable_attention_grad", dy=dy, value=value, locations=locations, weights=weights)
    return _create_attention_call(DeformableAttentionGrad, operands, *options)


def _create_attention_call(operator_class: Any, operands: list[Operand], level_sizes: Any, counts: Any) -> OperatorCall:
    point_counts = () if counts is None else counts
    if isinstance(level_sizes, Instruction):  # they arrive at run time
        return operator_class(point_counts=point_counts), [*operands, level_sizes]
    return operator_class(level_sizes=level_sizes, point_counts=point_counts), operands
