"""Pooling, its gradients and its inverse."""

from collections.abc import Callable, Sequence
from typing import Any

from migx.device.cache_key import get_or_create_operator
from migx.errors import ArgumentError, ShapeError, format_value
from migx.functional.dispatch import (
    Operand,
    OperatorCall,
    as_operand,
    dispatch_call,
    expand_per_axis,
    get_rank,
    get_shape,
)
from migx.ops import AdaptivePooling, MaxUnpool, Pooling, PoolingGrad, TiledOperation
from migx.ops.attributes import integer, is_sequence
from migx.ops.pooling.adaptive import check_output_size
from migx.ops.pooling.sliding import check_pad, check_padding_mode, check_positive

Ints = int | Sequence[int]  # one value for all spatial axes, or one per axis


def average_pool(
    t: Any, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None, out_pads: Ints | None = None,
    dilation: Ints | None = None, in_dilations: Ints | None = None, auto_pad: str = "not_set", ceil_mode: bool = False,
    *, count_include_pad: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Compute the mean of each window of `t`, `(N, C, ...)`.

    The divisor is the number of input elements in the window. `count_include_pad` also counts the padding, but not
    the overhang that `ceil_mode` adds. See `max_pool` for the other parameters.
    """
    window = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    return dispatch_call(_build_average_pool, (t,), (count_include_pad, *window), out)


def max_pool(
    t: Any, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None, out_pads: Ints | None = None,
    dilation: Ints | None = None, in_dilations: Ints | None = None, auto_pad: str = "not_set", ceil_mode: bool = False,
    storage_order: str = "row", *, return_indices: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Compute the maximum of each window of `t`, `(N, C, ...)`. NaN propagates.

    Each window parameter takes one value per spatial axis, or a single value for all of them.

    Args:
        t: The input, with at least one spatial axis.
        kernel_size: The number of taps in a window.
        stride: The distance between windows. It defaults to 1, as in ONNX, not to `kernel_size` as in PyTorch.
        padding: Padding around the input: one value per axis, or [begins..., ends...].
        out_pads: Zero padding around the result, in the format of `padding`.
        dilation: The distance between the taps of a window.
        in_dilations: A value d inserts d - 1 holes between input elements. A hole counts as padding.
        auto_pad: "not_set" (use `padding`), "valid" (no padding), "same_upper" or "same_lower", as in ONNX.
        ceil_mode: Keep a last window that overhangs the input, unless it would start in the end padding.
        storage_order: The order of the spatial axes in the indices: "row" or "column" major.
        return_indices: Also return the index of each window's first maximum in the flattened `t`.
        out: The array to write to, or a pair of arrays with `return_indices`.
    """
    window = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    return dispatch_call(_build_max_pool, (t,), (storage_order, return_indices, *window), out)


def lp_pool(
    t: Any, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None, out_pads: Ints | None = None,
    dilation: Ints | None = None, in_dilations: Ints | None = None, auto_pad: str = "not_set", ceil_mode: bool = False,
    *, p: int = 2, out: Any = None,
) -> Any:  # fmt: skip
    """Compute the Lp norm, `sum(abs(x) ** p) ** (1 / p)`, of each window of `t`, `(N, C, ...)`.

    `p` is an integer of at least 1. See `max_pool` for the other parameters.
    """
    window = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    return dispatch_call(_build_lp_pool, (t,), (p, *window), out)


def average_pool_grad(
    dy: Any, t: Any, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None,
    out_pads: Ints | None = None, dilation: Ints | None = None, in_dilations: Ints | None = None,
    auto_pad: str = "not_set", ceil_mode: bool = False, *, count_include_pad: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Compute the gradient of `average_pool` with respect to `t` from `dy`, the gradient of its result.

    The other parameters are those of the forward call.
    """
    window = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    return dispatch_call(_build_average_pool_grad, (dy, t), (count_include_pad, *window), out)


def max_pool_grad(
    dy: Any, t: Any, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None,
    out_pads: Ints | None = None, dilation: Ints | None = None, in_dilations: Ints | None = None,
    auto_pad: str = "not_set", ceil_mode: bool = False, *, indices: Any = None, out: Any = None,
) -> Any:  # fmt: skip
    """Compute the gradient of `max_pool` with respect to `t` from `dy`, the gradient of its result.

    Each element of `dy` is added at the first maximum of its window. Passing the row-major `indices` from `max_pool`
    avoids recomputing the maxima, and is about twice as fast. The other parameters are those of the forward call.
    """
    window = kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode
    if indices is not None:
        return dispatch_call(_build_indexed_max_pool_grad, (dy, t, indices), window, out)
    return dispatch_call(_build_recomputed_max_pool_grad, (dy, t), window, out)


def adaptive_average_pool(t: Any, output_size: int | Sequence[int | None], *, out: Any = None) -> Any:
    """Average-pool `t`, `(N, C, ...)`, to the spatial shape `output_size`.

    Along an axis, output i of n averages the elements [floor(i * size / n), ceil((i + 1) * size / n)).
    `output_size=1` is global pooling, and an entry of None leaves its axis unchanged. `out` receives the result.
    """
    return dispatch_call(_build_adaptive_pool, (t,), ("average", output_size, "row", False), out)


def adaptive_max_pool(
    t: Any, output_size: int | Sequence[int | None], storage_order: str = "row",
    *, return_indices: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """Max-pool `t`, `(N, C, ...)`, to the spatial shape `output_size`.

    The windows are those of `adaptive_average_pool`. See `max_pool` for the other parameters.
    """
    return dispatch_call(_build_adaptive_pool, (t,), ("max", output_size, storage_order, return_indices), out)


def max_unpool(
    t: Any, indices: Any, kernel_size: Ints, stride: Ints | None = None, padding: Ints | None = None,
    *, output_size: Ints | None = None, out: Any = None,
) -> Any:  # fmt: skip
    """Scatter `t` into a tensor of zeros at `indices`, the row-major indices from `max_pool`. Index -1 is skipped.

    `kernel_size`, `stride` and `padding` are those of the pooling, and determine the result's spatial shape. Several
    input shapes pool to the same shape, so pass `output_size` if the windows did not cover the end of the input.
    """
    return dispatch_call(_build_max_unpool, (t, indices), (kernel_size, stride, padding, output_size), out)


def _build_pool(name: str, create: Callable[..., TiledOperation], t: Any, options: Sequence[Any]) -> OperatorCall:
    """Return the operator `create(name, spatial_rank, *options)` and its input."""
    t = as_operand(t, name + ": t")
    return get_or_create_operator(create, name, _get_spatial_rank(name, t), *options), [t]


def _build_average_pool(t: Any, *options: Any) -> OperatorCall:
    return _build_pool("average_pool", _create_average_pool, t, options)


def _create_average_pool(name: str, rank: int, count_include_pad: Any, *window: Any) -> Pooling:
    return Pooling(count_include_pad=count_include_pad, **_parse_window(name, rank, *window))


def _build_max_pool(t: Any, *options: Any) -> OperatorCall:
    return _build_pool("max_pool", _create_max_pool, t, options)


def _create_max_pool(name: str, rank: int, storage_order: Any, with_indices: Any, *window: Any) -> Pooling:
    attributes = _parse_window(name, rank, *window)
    return Pooling(mode="max", storage_order=storage_order, with_indices=with_indices, **attributes)


def _build_lp_pool(t: Any, *options: Any) -> OperatorCall:
    return _build_pool("lp_pool", _create_lp_pool, t, options)


def _create_lp_pool(name: str, rank: int, p: Any, *window: Any) -> Pooling:
    p = int(p) if isinstance(p, float) and p.is_integer() else p
    return Pooling(mode="lpnorm", lp_order=p, **_parse_window(name, rank, *window))


def _build_pool_grad(
    mode: str, tensors: Sequence[Any], window: Sequence[Any], count_include_pad: Any = False
) -> OperatorCall:
    """`tensors` are dy, t and optionally the indices."""
    name = f"{mode}_pool_grad"
    operands = [as_operand(tensors[0], f"{name}: dy"), as_operand(tensors[1], f"{name}: t")]
    if with_indices := len(tensors) == 3:
        operands.append(as_operand(tensors[2], f"{name}: indices"))
    rank = _get_spatial_rank(name, operands[1])
    op = get_or_create_operator(_create_pool_grad, name, rank, mode, with_indices, count_include_pad, *window)
    return op, operands


def _create_pool_grad(
    name: str, rank: int, mode: str, with_indices: bool, count_include_pad: Any, *window: Any
) -> PoolingGrad:
    attributes = _parse_window(name, rank, *window)
    return PoolingGrad(mode=mode, with_indices=with_indices, count_include_pad=count_include_pad, **attributes)


def _build_average_pool_grad(dy: Any, t: Any, count_include_pad: Any, *window: Any) -> OperatorCall:
    return _build_pool_grad("average", (dy, t), window, count_include_pad)


def _build_recomputed_max_pool_grad(dy: Any, t: Any, *window: Any) -> OperatorCall:
    return _build_pool_grad("max", (dy, t), window)


def _build_indexed_max_pool_grad(dy: Any, t: Any, indices: Any, *window: Any) -> OperatorCall:
    return _build_pool_grad("max", (dy, t, indices), window)


def _build_adaptive_pool(t: Any, *options: Any) -> OperatorCall:
    return _build_pool(f"adaptive_{options[0]}_pool", _create_adaptive_pool, t, options)


def _create_adaptive_pool(
    name: str, rank: int, mode: str, output_size: Any, storage_order: Any, with_indices: Any
) -> AdaptivePooling:
    size = expand_per_axis(f"{name}: output_size", output_size, rank, check_output_size)
    return AdaptivePooling(mode=mode, output_size=size, storage_order=storage_order, with_indices=with_indices)


def _build_max_unpool(t: Any, indices: Any, *options: Any) -> OperatorCall:
    t, indices = as_operand(t, "max_unpool: t"), as_operand(indices, "max_unpool: indices")
    return get_or_create_operator(_create_max_unpool, _get_spatial_rank("max_unpool", t), *options), [t, indices]


def _create_max_unpool(rank: int, kernel_size: Any, stride: Any, padding: Any, output_size: Any) -> MaxUnpool:
    return MaxUnpool(
        lengths=expand_per_axis("max_unpool: kernel_size", kernel_size, rank, check_positive),
        stride=_parse_steps("max_unpool: stride", stride, rank),
        padding=_parse_pads("max_unpool: padding", padding, rank),
        output_size=()
        if output_size is None
        else expand_per_axis("max_unpool: output_size", output_size, rank, integer(0)),
    )


def _parse_window(name: str, rank: int, *window: Any) -> dict[str, Any]:
    """Convert the window parameters of the function `name` to attributes of `Pooling`, for `rank` spatial axes."""
    kernel_size, stride, padding, out_pads, dilation, in_dilations, auto_pad, ceil_mode = window
    return {
        "lengths": expand_per_axis(f"{name}: kernel_size", kernel_size, rank, check_positive),
        "stride": _parse_steps(f"{name}: stride", stride, rank),
        "padding": _parse_pads(f"{name}: padding", padding, rank),
        "out_pads": _parse_pads(f"{name}: out_pads", out_pads, rank),
        "dilations": _parse_steps(f"{name}: dilation", dilation, rank),
        "in_dilations": _parse_steps(f"{name}: in_dilations", in_dilations, rank),
        "padding_mode": check_padding_mode(f"{name}: auto_pad", auto_pad),
        "ceil_mode": ceil_mode,
    }


def _get_spatial_rank(name: str, t: Operand) -> int:
    rank = get_rank(t)
    if rank < 3:
        raise ShapeError(f"{name}: t: expected shape (N, C, ...) with at least one spatial axis, got {get_shape(t)}")
    return rank - 2


def _parse_steps(label: str, value: Any, rank: int) -> tuple[int, ...]:
    return () if value is None else expand_per_axis(label, value, rank, check_positive)


def _parse_pads(label: str, value: Any, rank: int) -> tuple[int, ...]:
    if value is None:
        return ()
    pads = tuple(check_pad(label, item) for item in (value if is_sequence(value) else [value] * rank))
    if len(pads) not in (rank, 2 * rank):
        raise ArgumentError(
            f"{label}: expected {rank} or {2 * rank} values for {rank} spatial axes, got {format_value(value)}"
        )
    return pads
