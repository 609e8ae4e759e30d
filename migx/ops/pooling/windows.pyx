"""The windows of the pooling operators for an input shape: its validation, the pooled shape and the tap tables."""

cimport cython

from migx.arrays cimport multiply_saturating
from migx.shape cimport Shape, ShapeChecks, create_shape

from migx.dtypes import INT32_MAX
from migx.errors import LimitError
from migx.geometry.axis_table import build_adaptive_table, build_sliding_table

cdef Py_ssize_t MAX_TAP_COUNT = INT32_MAX

cdef struct Window:
    Py_ssize_t count, kernel_size, stride, dilation, in_dilation
    Py_ssize_t pad_begin, pad_end, out_pad_begin, out_pad_end


cdef class PoolWindows:
    """The base class. An `axis` is the index of a spatial axis, and `size` its number of input elements."""

    cdef str name, divisor

    cdef int check_spatial_axes(self, ShapeChecks check, Shape x) except -1:
        raise NotImplementedError

    cdef compute_output_size(self, ShapeChecks check, Py_ssize_t axis, size):
        """Validate `size`, which may be dynamic, and return the size of the pooled axis."""
        raise NotImplementedError

    cdef build_axis_table(self, Py_ssize_t axis, Py_ssize_t size):
        """Return the tap table, or None for an identity."""
        raise NotImplementedError

    cdef bint has_single_window(self, Py_ssize_t axis, Py_ssize_t size) except -1:
        raise NotImplementedError

    def compute_pooled_shape(self, ShapeChecks check not None):
        """Validate the input "x" of `check`, and return the shape of the pooled tensor."""
        cdef Shape x = check.get_input("x")
        cdef list dims = list(x.lens)
        cdef Py_ssize_t axis
        if len(dims) < 3:
            check.fail("x", "shape (N, C, ...) with at least one spatial axis", x)
        self.check_spatial_axes(check, x)
        for axis in range(len(dims) - 2):
            dims[axis + 2] = self.compute_output_size(check, axis, dims[axis + 2])
        return create_shape(x.dtype, dims)

    def build_axis_tables(self, tuple shape not None):
        """Build a tap table for each axis of a validated input of `shape`, with None for unchanged axes."""
        cdef list tables = [None] * len(shape)
        cdef Py_ssize_t axis, size
        for axis in range(len(shape) - 2):
            size = shape[axis + 2]
            tables[axis + 2] = table = self.build_axis_table(axis, size)
            if size > MAX_TAP_COUNT and table is not None and table.max_tap_count > MAX_TAP_COUNT:
                raise LimitError(f"{self.name}: expected windows of at most {MAX_TAP_COUNT} elements per axis")
        return tables

    def count_global_pixels(self, tuple shape not None):
        """Return the pixel count of a plane of `shape` if one window covers exactly that plane, and otherwise 0."""
        cdef Py_ssize_t axis, pixel_count = 1
        for axis in range(len(shape) - 2):
            if not self.has_single_window(axis, shape[axis + 2]):
                return 0
            pixel_count = multiply_saturating(pixel_count, shape[axis + 2])
        return pixel_count


@cython.final
cdef class AdaptiveWindows(PoolWindows):
    cdef tuple output_size

    def __init__(self, op):
        self.name, self.output_size = op.name, op.output_size
        self.divisor = "input_count" if op.mode == "average" else None

    cdef int check_spatial_axes(self, ShapeChecks check, Shape x) except -1:
        if len(x.lens) != len(self.output_size) + 2 or 0 in x.lens[2:]:
            check.fail("x", f"N, C and {len(self.output_size)} non-empty spatial axes", x)
        return 0

    @cython.boundscheck(True)
    cdef compute_output_size(self, ShapeChecks check, Py_ssize_t axis, size):
        window_count = self.output_size[axis]
        if window_count is None:
            return size
        if type(size) is int and multiply_saturating(window_count, size) >> 62:
            expected = f"spatial sizes whose products with {self.output_size} are below 2**62"
            check.fail("x", expected, check["x"], LimitError)
        return window_count

    @cython.boundscheck(True)
    cdef build_axis_table(self, Py_ssize_t axis, Py_ssize_t size):
        window_count = self.output_size[axis]
        if window_count is None or <Py_ssize_t>window_count == size:
            return None
        return build_adaptive_table(size, window_count, self.divisor)

    @cython.boundscheck(True)
    cdef bint has_single_window(self, Py_ssize_t axis, Py_ssize_t size) except -1:
        return self.output_size[axis] == 1


@cython.final
cdef class SlidingWindows(PoolWindows):
    cdef tuple lengths, stride, dilations, in_dilations, padding, out_pads
    cdef bint is_global, is_ceil_mode, pads_to_same_size, pads_begin_more

    def __init__(self, op):
        self.name, self.lengths, self.stride, self.dilations = op.name, op.lengths, op.stride, op.dilations
        self.in_dilations, self.padding, self.out_pads = op.in_dilations, op.padding, op.out_pads
        self.divisor = "padded_count" if op.count_include_pad else "input_count" if op.mode == "average" else None
        self.is_global, self.is_ceil_mode = op.dyn_global, op.ceil_mode
        self.pads_to_same_size = op.padding_mode in ("same_upper", "same_lower")
        self.pads_begin_more = op.padding_mode == "same_lower"

    @cython.boundscheck(True)
    @cython.cdivision(False)
    cdef int fill_window(self, Py_ssize_t axis, Py_ssize_t size, Window* window) except -1:
        """Set `window` to the windows along `axis`, with the padding mode resolved."""
        window[0] = Window(size > 0, size, 1, 1, 1, 0, 0, 0, 0)
        if self.is_global:
            return 0
        window.kernel_size = self.lengths[axis]
        if self.stride:
            window.stride = self.stride[axis]
        if self.dilations:
            window.dilation = self.dilations[axis]
        if self.in_dilations:
            window.in_dilation = self.in_dilations[axis]
        if self.padding:
            window.pad_begin, window.pad_end = get_pads(self.padding, axis, len(self.lengths))
        if self.out_pads:
            window.out_pad_begin, window.out_pad_end = get_pads(self.out_pads, axis, len(self.lengths))
        cdef Py_ssize_t stride = window.stride, kernel_span = (window.kernel_size - 1) * window.dilation + 1
        if max(multiply_saturating(max(size - 1, 0), window.in_dilation), kernel_span - 1) >= (<Py_ssize_t>1 << 60) - 1:
            spans = f"{max(0, <object>(size - 1) * <object>window.in_dilation + 1)} and {kernel_span}"
            raise LimitError(f"{self.name}: expected dilated input and kernel sizes below 2**60, got {spans}")
        cdef Py_ssize_t pad_total, input_span = max(0, (size - 1) * window.in_dilation + 1)
        if self.pads_to_same_size:
            pad_total = max(0, (input_span - 1) // stride * stride + kernel_span - input_span) if input_span else 0
            window.pad_begin = (pad_total + self.pads_begin_more) // 2
            window.pad_end = pad_total - window.pad_begin
        cdef Py_ssize_t padded_span = window.pad_begin + input_span + window.pad_end
        window.count = (padded_span - kernel_span + (stride - 1) * self.is_ceil_mode) // stride + 1
        if self.is_ceil_mode and (window.count - 1) * stride >= window.pad_begin + input_span:
            window.count -= 1  # the last window would start in the end padding
        return 0

    def compute_window(self, Py_ssize_t axis, Py_ssize_t size):
        """Return the fields of the `sliding.Window` along `axis`."""
        cdef Window window
        self.fill_window(axis, size, &window)
        return (
            window.count, window.kernel_size, window.stride, window.dilation, window.in_dilation,
            (window.pad_begin, window.pad_end), (window.out_pad_begin, window.out_pad_end))

    cdef int check_spatial_axes(self, ShapeChecks check, Shape x) except -1:
        if not self.is_global and len(x.lens) != len(self.lengths) + 2:
            check.fail("x", f"N, C and {len(self.lengths)} spatial axes, to match the kernel", x)
        return 0

    cdef compute_output_size(self, ShapeChecks check, Py_ssize_t axis, size):
        cdef Window window
        if type(size) is not int:
            return 1 if self.is_global else None
        self.fill_window(axis, size, &window)
        if window.count < 1:
            expected = (
                f"axis {axis + 2} to fit a kernel of {max(window.kernel_size, 1)} with dilation {window.dilation} "
                f"and padding ({window.pad_begin}, {window.pad_end}), as the result would be empty")
            check.fail("x", expected, check["x"])
        return window.out_pad_begin + window.count + window.out_pad_end

    cdef build_axis_table(self, Py_ssize_t axis, Py_ssize_t size):
        cdef Window window
        self.fill_window(axis, size, &window)
        if window.count == size and window.kernel_size == window.stride == 1 and is_unpadded(&window):
            return None
        if self.is_global:
            return build_adaptive_table(size, 1, self.divisor)
        return build_sliding_table(
            size, window.count, window.kernel_size, window.stride, window.dilation, window.in_dilation,
            (window.pad_begin, window.pad_end), (window.out_pad_begin, window.out_pad_end), self.divisor)

    cdef bint has_single_window(self, Py_ssize_t axis, Py_ssize_t size) except -1:
        cdef Window window
        self.fill_window(axis, size, &window)
        return window.count == window.dilation == 1 and window.kernel_size == size and is_unpadded(&window)


cdef inline bint is_unpadded(const Window* window) noexcept:
    """Return whether there is no padding of the input or the output, and no hole between inputs."""
    return window.in_dilation == 1 and not (
        window.pad_begin or window.pad_end or window.out_pad_begin or window.out_pad_end)


@cython.boundscheck(True)
@cython.wraparound(True)
cpdef tuple get_pads(tuple pads, Py_ssize_t axis, Py_ssize_t rank):
    """Return (begin, end) for `axis`. `pads` is empty, has one value per axis, or is [begins..., ends...]."""
    return (pads[axis], pads[axis - rank]) if pads else (0, 0)
