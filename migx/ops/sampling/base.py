"""What the point-sampling operators share: limits, and the description of operands to the kernel."""

from collections.abc import Sequence

from migx.arrays import Layout, ensure_dense_axes, make_axis_order
from migx.dtypes import INT32_MAX, Array
from migx.errors import LimitError
from migx.shape import Size

MAX_SIDE = 1 << 24  # float32 represents every index up to it

# The tensor's index; its axes of groups, items, points and channels, or -1; and the indices from one group to the next.
Operand = tuple[int, int, int, int, int, int]


def describe_operand(
    tensor: int, *, item_axis: int, channel_axis: int = -1, group_axis: int = -1, point_axis: int = -1, step: int = 1
) -> Operand:
    """Where items span several dense axes, `item_axis` is the last."""
    return tensor, group_axis, item_axis, point_axis, channel_axis, step


def check_image_size(name: str, sizes: Sequence[Size]) -> None:
    pixel_count = 1
    for size in sizes:
        pixel_count *= size if isinstance(size, int) else 1
        if isinstance(size, int) and (size > MAX_SIDE or pixel_count > INT32_MAX):
            raise LimitError(
                f"{name}: expected sides of at most {MAX_SIDE} and at most {INT32_MAX} pixels, got {tuple(sizes)}"
            )


def ensure_dense_image(array: Array, is_channels_last: bool) -> Array:
    """Return an (N, C, ...) array, copied unless each plane is contiguous or, if channels-last, each image."""
    order = make_axis_order(array.ndim, 1 if is_channels_last else None)
    return ensure_dense_suffix(array, order, array.ndim - 2 + is_channels_last)


def ensure_dense_suffix(array: Array, order: Sequence[int], axis_count: int) -> Array:
    """Return `array`, copied into `order` unless the last `axis_count` axes of that order are contiguous."""
    long_axis_count = sum(array.shape[axis] > 1 for axis in order[len(order) - axis_count :])
    return ensure_dense_axes(array, order, long_axis_count)


def normalize_strides(layout: Layout, order: Sequence[int], axis_count: int) -> Layout:
    """Return `layout` with dense strides along the last `axis_count` axes of `order`, even those of size 1."""
    strides, dense_strides = list(layout.strides), Layout.create_dense(layout.dtype, layout.shape, order).strides
    for axis in order[len(order) - axis_count :]:
        strides[axis] = dense_strides[axis]
    return Layout(layout.dtype, layout.shape, strides)
