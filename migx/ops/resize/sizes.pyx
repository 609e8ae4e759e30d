"""The output sizes and scales of a resize. A scale is an exact fraction: a pair of numerator and denominator."""

cimport cython

from migx.shape cimport Shape, create_shape

import functools
import math

from migx.dtypes import INT32_MAX
from migx.errors import LimitError, ShapeError

cdef double MAX_SCALE = 2.0 ** 62  # above it every output length exceeds the limits; below its inverse every one is 0
cdef object MAX_SIZE = INT32_MAX
cdef tuple FULL_ROI = (0.0, 1.0)


@cython.final
@cython.no_gc
cdef class AxisResize:
    """The resize of one axis."""

    cdef readonly object axis, output_size
    cdef readonly tuple scale, roi

    def __init__(self, axis, output_size, scale):
        self.axis, self.output_size, self.scale, self.roi = axis, output_size, scale, FULL_ROI


cdef bint is_rounded_to(numerator, denominator, double scale) except -1:
    """Return whether a fraction rounds to `scale`: in float32 if that represents `scale`, else within 2 ulps."""
    cdef double quotient = numerator / denominator
    if <double><float>scale == scale:
        return <float>quotient == <float>scale
    return abs(quotient - scale) <= 2 * math.ulp(scale)


def _recover_fraction(scale):
    """Return the first continued-fraction convergent that rounds to `scale`, such as 1/5 for float32(0.2)."""
    scale = min(max(scale, 1 / MAX_SCALE), MAX_SCALE)
    dividend, divisor = scale.as_integer_ratio()
    previous, current = (0, 1), (1, 0)
    while True:
        term, remainder = divmod(dividend, divisor)
        previous, current = current, (term * current[0] + previous[0], term * current[1] + previous[1])
        if is_rounded_to(current[0], current[1], scale):
            return current
        dividend, divisor = divisor, remainder


cdef object recover_fraction = functools.lru_cache(maxsize=256)(_recover_fraction)


cdef int apply_scale(AxisResize resize, size, scale) except -1:
    """Set the output size and the exact scale of `resize`, for an axis of `size` elements."""
    resize.scale = recover_fraction(scale)
    numerator, denominator = resize.scale
    length, remainder = size * numerator // denominator, size * numerator % denominator
    # The scale may have been computed as (length + 1) / size. If both fractions round to it, choose the one that
    # is less likely to match by chance: about size * ulp for that one, denominator**2 * ulp for the convergent.
    if 2 * remainder > denominator and size < denominator * denominator and is_rounded_to(length + 1, size, scale):
        length += 1
    resize.output_size = length
    return 0


cdef tuple select_common_scale(tuple current, output_size, input_size, bint selects_smaller):
    """Return the smaller or the larger of `output_size / input_size` and `current`, which may be None."""
    if current is not None and (current[0] * input_size < output_size * current[1]) == selects_smaller:
        return current
    divisor = math.gcd(output_size, input_size)
    return output_size // divisor, input_size // divisor


@cython.boundscheck(True)
cdef list resize_axes(op, tuple input_shape):
    cdef list axes = op.get_resized_axes(len(input_shape)), axis_resizes = []
    cdef tuple sizes = op.sizes, scales = op.scales, roi = op.roi, common_scale = None
    cdef AxisResize resize
    cdef Py_ssize_t index
    if sizes and (policy := op.keep_aspect_ratio_policy) != "stretch":
        for index, axis in enumerate(axes):
            if not isinstance(input_size := input_shape[axis], int):
                return []
            if input_size:
                common_scale = select_common_scale(common_scale, sizes[index], input_size, policy == "not_larger")
    for index, axis in enumerate(axes):
        if not isinstance(input_size := input_shape[axis], int):
            continue
        resize = AxisResize.__new__(AxisResize)
        resize.axis, resize.roi = axis, (roi[index], roi[index + len(axes)]) if roi else FULL_ROI
        if scales:
            apply_scale(resize, input_size, scales[index])
            if op.mode == "adaptive_average" and resize.output_size:  # its windows always cover the whole axis
                resize.scale = resize.output_size, input_size
        elif common_scale is not None:
            resize.scale = common_scale
            resize.output_size = (2 * common_scale[0] * input_size + common_scale[1]) // (2 * common_scale[1])
        else:
            resize.output_size = sizes[index] if sizes else input_size
            resize.scale = resize.output_size, input_size
        if not input_size and resize.output_size:
            raise ShapeError(f"{op.name}: axis {axis} is empty, so it cannot be resized to {resize.output_size}")
        if (resize.output_size > MAX_SIZE or input_size > MAX_SIZE) and resize.scale[0] != resize.scale[1]:
            raise LimitError(
                f"{op.name}: axis {axis}: expected at most {MAX_SIZE} elements, "
                f"got input size {input_size} and output size {resize.output_size}")
        axis_resizes.append(resize)
    return axis_resizes


@cython.binding(True)
def compute_axis_resizes(op, input_shape):
    """Return the resize of each axis in `op.axes` that the static dimensions of `input_shape` determine."""
    return resize_axes(op, tuple(input_shape))


@cython.binding(True)
def compute_resized_shape(op, Shape x not None):
    """Return the shape of the resized `x`, with None for each dimension that is unknown until run time."""
    cdef list dims = list(x.lens)
    cdef AxisResize resize
    if not dims:
        raise ShapeError(f"{op.name}: expected an input with at least one axis, got {x}")
    if x.dynamic:
        for index, axis in enumerate(op.get_resized_axes(len(dims))):
            if op.sizes:
                dims[axis] = op.sizes[index] if op.keep_aspect_ratio_policy == "stretch" else None
            elif op.scales and op.scales[index] != 1:
                dims[axis] = None
    for resize in resize_axes(op, x.lens):
        dims[resize.axis] = resize.output_size
    return create_shape(x.dtype, dims)


@cython.binding(True)
def build_axis_tables(op, shape):
    """Build a tap table for each axis of an input of `shape`, with None for unchanged axes."""
    cdef list tables = [None] * len(shape)
    cdef AxisResize resize
    if all(shape):
        for resize in resize_axes(op, tuple(shape)):
            if resize.scale[0] != resize.scale[1] or resize.roi != FULL_ROI:
                tables[resize.axis] = op.build_axis_table(shape[resize.axis], resize)
    return tables


@cython.boundscheck(True)
def compute_steps(op, shape):
    """Return the input distance between adjacent outputs along each spatial axis, for a `SteppedResize`."""
    cdef tuple sizes = op.sizes, scales = op.step_scales
    cdef bint align_corners = op.align_corners, is_float32 = op.is_float32
    cdef Py_ssize_t axis
    return [
        compute_step(shape[axis + 2], sizes[axis], scales[axis] or 0, align_corners, is_float32)
        for axis in range(len(sizes))]


cdef double compute_step(
    Py_ssize_t input_size, Py_ssize_t output_size, double scale, bint align_corners, bint is_float32,
) noexcept:
    """Round as PyTorch does. A `scale` of 0 means none."""
    if align_corners and output_size <= 1:
        return 0
    if scale and not align_corners:
        return <float>(1 / scale) if is_float32 else 1 / scale
    cdef Py_ssize_t numerator = input_size - align_corners, denominator = output_size - align_corners
    return <float>numerator / <float>denominator if is_float32 else <double>numerator / <double>denominator
