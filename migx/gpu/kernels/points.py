"""Sampling at points, and its gradients: `grid_sample` and deformable attention.

Each item (a query) and group (a head) sums `point_count` samples, each times its scale. All tensors are dense:

- `inputs`: (images, pixels, groups, channels), or (images, channels, pixels) if IS_PLANAR; `samples` has items instead
- `coordinates`: (images, items, groups, points, RANK), and `scales` lacks the last axis
- `levels`: the first pixel, width and height of each point's level

A grid has one group and one point, and its `scales` and `levels` are None.
"""

import triton
import triton.language as tl

from migx.gpu.kernels.fixed_point import add_terms, load_exponent, make_power_of_two
from migx.gpu.kernels.floats import load_float, store_float
from migx.gpu.kernels.point_taps import compute_corner

_SIZES = ["item_count", "group_count", "point_count", "pixel_count", "width", "height", "depth"]


@triton.jit
def locate_items(
    channel_block_count, item_count, group_count, IS_PLANAR: tl.constexpr, BLOCK_ITEMS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Return this program's image, group, items and channels. A block's last axis is the contiguous one in memory."""
    index, item_block_count = tl.program_id(0) // channel_block_count, tl.cdiv(item_count.to(tl.int64), BLOCK_ITEMS)
    group, index = index % group_count, index // group_count
    items = index % item_block_count * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)
    channels = tl.program_id(0) % channel_block_count * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    if IS_PLANAR:
        items, channels = items[None, :], channels[:, None]
    else:
        items, channels = items[:, None], channels[None, :]
    return index // item_block_count, group, items, channels


@triton.jit
def index_elements(image, indices, count, group, group_count, channels, channel_count, IS_PLANAR: tl.constexpr):
    """Return the offsets of `indices` among `count` pixels or items. `image` is int64, and so are they."""
    if IS_PLANAR:
        offsets = (image * channel_count + channels) * count + indices
    else:
        first = (image * count * group_count + group) * channel_count + channels
        offsets = first + indices.to(tl.int64) * (group_count.to(tl.int64) * channel_count)
    return offsets


@triton.jit
def load_level(levels, point, width, height):
    first_pixel = 0
    if levels is not None:
        levels += 3 * point
        first_pixel, width, height = tl.load(levels), tl.load(levels + 1), tl.load(levels + 2)
    return first_pixel, width, height


@triton.jit
def load_points(coordinates, scales, points, mask, RANK: tl.constexpr, DTYPE: tl.constexpr):
    """Return x, y, z and the scale of `points`."""
    x = load_float(coordinates + points * RANK, mask, DTYPE)
    y, z, scale = x, x, tl.full(x.shape, 1, DTYPE)
    if RANK > 1:
        y = load_float(coordinates + points * RANK + 1, mask, DTYPE)
    if RANK > 2:
        z = load_float(coordinates + points * RANK + 2, mask, DTYPE)
    if scales is not None:
        scale = load_float(scales + points, mask, DTYPE)
    return x, y, z, scale


@triton.jit(do_not_specialize=_SIZES)
def sample_points(
    samples, inputs, coordinates, scales, levels,
    item_count, group_count, point_count, channel_count, pixel_count, width, height, depth,
    RANK: tl.constexpr, TAP_COUNT: tl.constexpr, PADDING: tl.constexpr, ALIGN_CORNERS: tl.constexpr,
    DTYPE: tl.constexpr, IS_PLANAR: tl.constexpr, BLOCK_ITEMS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """A tap of weight 0 is not read, so that a NaN reaches only its support."""
    image, group, items, channels = locate_items(
        tl.cdiv(channel_count, BLOCK_CHANNELS), item_count, group_count, IS_PLANAR, BLOCK_ITEMS, BLOCK_CHANNELS
    )
    first_points = ((image * item_count + items) * group_count + group) * point_count
    mask = (items < item_count) & (channels < channel_count)
    total = tl.zeros(mask.shape, DTYPE)
    for point in range(point_count):
        first_pixel, level_width, level_height = load_level(levels, point, width, height)
        x, y, z, scale = load_points(coordinates, scales, first_points + point, items < item_count, RANK, DTYPE)
        for z_tap in range(TAP_COUNT if RANK > 2 else 1):
            for corner in tl.static_range(TAP_COUNT * (TAP_COUNT if RANK > 1 else 1)):
                pixels, weight, _dx, _dy, _dz = compute_corner(
                    x, y, z, level_width, level_height, depth, corner, z_tap,
                    RANK, TAP_COUNT, PADDING, ALIGN_CORNERS, levels is None,
                )  # fmt: skip
                offsets = index_elements(
                    image, first_pixel + pixels, pixel_count, group, group_count, channels, channel_count, IS_PLANAR
                )
                weight *= scale
                total += weight * load_float(inputs + offsets, mask & (weight != 0), DTYPE)
    samples += index_elements(image, items, item_count, group, group_count, channels, channel_count, IS_PLANAR)
    store_float(samples, total, mask)


@triton.jit(do_not_specialize=_SIZES)
def differentiate_points(
    coordinate_gradient, scale_gradient, sample_gradient, inputs, coordinates, scales, levels,
    item_count, group_count, point_count, channel_count, pixel_count, width, height, depth,
    RANK: tl.constexpr, TAP_COUNT: tl.constexpr, PADDING: tl.constexpr, ALIGN_CORNERS: tl.constexpr,
    DTYPE: tl.constexpr, IS_PLANAR: tl.constexpr, BLOCK_ITEMS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Store the gradients of `coordinates` and `scales`. A program owns its points, and sums all their channels."""
    image, group, items, first_channels = locate_items(
        1, item_count, group_count, IS_PLANAR, BLOCK_ITEMS, BLOCK_CHANNELS
    )
    first_points, is_item = ((image * item_count + items) * group_count + group) * point_count, items < item_count
    channel_axis: tl.constexpr = 0 if IS_PLANAR else 1
    for point in range(point_count):
        points = first_points + point
        first_pixel, level_width, level_height = load_level(levels, point, width, height)
        x, y, z, scale = load_points(coordinates, scales, points, is_item, RANK, DTYPE)
        x_total = tl.zeros((items + first_channels).shape, DTYPE)
        y_total, z_total, scale_total = x_total, x_total, x_total
        for start in range(0, channel_count, BLOCK_CHANNELS):
            channels = start + first_channels
            mask = is_item & (channels < channel_count)
            offsets = index_elements(image, items, item_count, group, group_count, channels, channel_count, IS_PLANAR)
            gradient = load_float(sample_gradient + offsets, mask, DTYPE)
            for z_tap in range(TAP_COUNT if RANK > 2 else 1):
                for corner in tl.static_range(TAP_COUNT * (TAP_COUNT if RANK > 1 else 1)):
                    pixels, weight, dx, dy, dz = compute_corner(
                        x, y, z, level_width, level_height, depth, corner, z_tap,
                        RANK, TAP_COUNT, PADDING, ALIGN_CORNERS, levels is None,
                    )  # fmt: skip
                    taps = inputs + index_elements(
                        image, first_pixel + pixels, pixel_count, group, group_count, channels, channel_count, IS_PLANAR
                    )
                    product = gradient * load_float(taps, mask, DTYPE)
                    x_total = tl.where(dx != 0, x_total + dx * product, x_total)
                    y_total = tl.where(dy != 0, y_total + dy * product, y_total)
                    z_total = tl.where(dz != 0, z_total + dz * product, z_total)
                    scale_total = tl.where(weight != 0, scale_total + weight * product, scale_total)
        outputs = coordinate_gradient + points * RANK
        store_float(outputs, scale * tl.sum(x_total, channel_axis, keep_dims=True), is_item)
        if RANK > 1:
            store_float(outputs + 1, scale * tl.sum(y_total, channel_axis, keep_dims=True), is_item)
        if RANK > 2:
            store_float(outputs + 2, scale * tl.sum(z_total, channel_axis, keep_dims=True), is_item)
        if scales is not None:
            store_float(scale_gradient + points, tl.sum(scale_total, channel_axis, keep_dims=True), is_item)


# With no known alignment of `channel_count`, adjacent threads get adjacent words: 64-bit atomics have no vector form.
@triton.jit(do_not_specialize=[*_SIZES, "channel_count", "exponents", "scale_exponents", "low_offset", "fraction_bits"])
def scatter_points(
    sums, exponents, scale_exponents, low_offset, fraction_bits, sample_gradient, coordinates, scales, levels,
    item_count, group_count, point_count, channel_count, pixel_count, width, height, depth,
    RANK: tl.constexpr, TAP_COUNT: tl.constexpr, PADDING: tl.constexpr, ALIGN_CORNERS: tl.constexpr,
    DTYPE: tl.constexpr, IS_PLANAR: tl.constexpr, BLOCK_ITEMS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Add the gradient of `inputs` to the fixed-point `sums`. Programs share words, through integer atomics only."""
    image, group, items, channels = locate_items(
        tl.cdiv(channel_count, BLOCK_CHANNELS), item_count, group_count, IS_PLANAR, BLOCK_ITEMS, BLOCK_CHANNELS
    )
    first_points = ((image * item_count + items) * group_count + group) * point_count
    mask = (items < item_count) & (channels < channel_count)
    sample_gradient += index_elements(image, items, item_count, group, group_count, channels, channel_count, IS_PLANAR)
    gradient = load_float(sample_gradient, mask, DTYPE)
    gradient *= make_power_of_two(-load_exponent(exponents + image, DTYPE), DTYPE)
    for point in range(point_count):
        first_pixel, level_width, level_height = load_level(levels, point, width, height)
        x, y, z, scale = load_points(coordinates, scales, first_points + point, items < item_count, RANK, DTYPE)
        if scales is not None:
            scale *= make_power_of_two(-load_exponent(scale_exponents + image, DTYPE), DTYPE)
        for z_tap in range(TAP_COUNT if RANK > 2 else 1):
            for corner in tl.static_range(TAP_COUNT * (TAP_COUNT if RANK > 1 else 1)):
                pixels, weight, _dx, _dy, _dz = compute_corner(
                    x, y, z, level_width, level_height, depth, corner, z_tap,
                    RANK, TAP_COUNT, PADDING, ALIGN_CORNERS, levels is None,
                )  # fmt: skip
                offsets = index_elements(
                    image, first_pixel + pixels, pixel_count, group, group_count, channels, channel_count, IS_PLANAR
                )
                add_terms(sums + offsets, low_offset, weight * scale * gradient, fraction_bits, mask & (weight != 0))
