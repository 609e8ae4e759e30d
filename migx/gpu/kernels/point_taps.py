"""Turns coordinates into taps, for every point-sampling kernel."""

import triton
import triton.language as tl

CUBIC_COEFFICIENT = tl.constexpr(-0.75)


@triton.jit
def apply_padding(x, size, PADDING: tl.constexpr, ALIGN_CORNERS: tl.constexpr):
    """Return `x` reflected or clamped into its axis, and the derivative of that function. A NaN stays."""
    slope, last = tl.full(x.shape, 1, x.dtype), size - 1
    if PADDING == "reflection":
        margin = 0.0 if ALIGN_CORNERS else 0.5
        period, distance = tl.maximum(2 * (last + 2 * margin), 1.0), tl.abs(x + margin)
        phase = distance - tl.floor(distance / period) * period
        slope = tl.where((x < -margin) == (2 * phase > period), slope, -slope)
        x = tl.where(2 * phase > period, period - phase, phase) - margin
    if PADDING != "zeros":
        slope = tl.where((x > 0) & (x < last), slope, 0.0)
        x = tl.where(x < 0, 0.0, tl.where(x > last, last, x))
    return x, slope


@triton.jit
def compute_axis_tap(
    coordinate, size, tap, TAP_COUNT: tl.constexpr, PADDING: tl.constexpr, ALIGN_CORNERS: tl.constexpr,
    IS_GRID: tl.constexpr,
):  # fmt: skip
    """Return the index of `tap`, its weight, and that weight's derivative by `coordinate`.

    The axis spans [-1, 1] if IS_GRID, and otherwise [0, 1]. A tap outside it has index 0 and weight 0. A position that
    is not finite has a NaN weight.
    """
    size = size.to(coordinate.dtype)
    scale = size - 1 if ALIGN_CORNERS else size
    if IS_GRID:
        coordinate, scale = coordinate + 1, scale * 0.5
    x = coordinate * scale - (0.0 if ALIGN_CORNERS else 0.5)
    if TAP_COUNT == 4:  # padding applies to each tap
        below, a = tl.floor(x), CUBIC_COEFFICIENT
        index, _ = apply_padding(below + (tap - 1), size, PADDING, ALIGN_CORNERS)
        offset = x - below - (tap - 1)
        d = tl.abs(offset)
        weight = tl.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) * (d - 2))
        slope = tl.where(d <= 1, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * (d - 2) * (3 * d - 4))
        slope = tl.where(offset < 0, -slope, slope)
    else:
        x, slope = apply_padding(x, size, PADDING, ALIGN_CORNERS)
        below = tl.floor(x)
        fraction = x - below
        if TAP_COUNT == 2:
            index, weight, slope = below + tap, (1 - tap) + (2 * tap - 1) * fraction, (2 * tap - 1) * slope
        else:
            rounds_up = (fraction > 0.5) | ((fraction == 0.5) & (tl.floor(below * 0.5) * 2 != below))
            index, weight, slope = tl.where(rounds_up, below + 1, below), 1.0, 0 * slope
    is_inside = (index >= 0) & (index < size)
    weight = tl.where(is_inside, weight, 0.0) + 0 * x
    return tl.where(is_inside, index, 0.0).to(tl.int32), weight, tl.where(is_inside, slope * scale, 0.0)


@triton.jit
def compute_corner(
    x, y, z, width, height, depth, corner, z_tap, RANK: tl.constexpr, TAP_COUNT: tl.constexpr, PADDING: tl.constexpr,
    ALIGN_CORNERS: tl.constexpr, IS_GRID: tl.constexpr,
):  # fmt: skip
    """Return a pixel of the window of point (x, y, z), its weight, and that weight's derivatives by x, y and z.

    `corner` counts the taps of x and y. The pixel is always inside the image. Unrolled calls share their common terms.
    """
    pixel, weight, dx = compute_axis_tap(x, width, corner % TAP_COUNT, TAP_COUNT, PADDING, ALIGN_CORNERS, IS_GRID)
    dy, dz = dx, dx  # unused beyond RANK
    if RANK > 1:
        row, factor, slope = compute_axis_tap(
            y, height, corner // TAP_COUNT, TAP_COUNT, PADDING, ALIGN_CORNERS, IS_GRID
        )
        pixel, weight, dx, dy = pixel + row * width, weight * factor, dx * factor, weight * slope
    if RANK > 2:
        plane, factor, slope = compute_axis_tap(z, depth, z_tap, TAP_COUNT, PADDING, ALIGN_CORNERS, IS_GRID)
        pixel += plane * height * width
        weight, dx, dy, dz = weight * factor, dx * factor, dy * factor, weight * slope
    return pixel, weight, dx, dy, dz
