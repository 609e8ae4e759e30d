"""Partitions a warp into boxes of its output, and selects its loop."""

from libc.math cimport floor, isfinite
from libc.string cimport memset

from migx.arithmetic cimport ceil_div
from migx.arrays cimport Layout, find_dtype_code
from migx.constants cimport MAX_RANK, DTypeCode
from migx.geometry.borders cimport Border
from migx.kernels.runtime.executor cimport KernelPlan, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport Partitioner, compute_task_cycles, create_partitioner, select_tile
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor
from migx.kernels.warp.params cimport (
    BLOCK_CAPACITY, EDGE_BATCH_POINTS, MAX_BILINEAR_SIDE, MAX_BLOCK_POINTS, MAX_BLOCK_SAMPLES, MAX_CHANNEL_RUN,
    MAX_LANES, MAX_WINDOW_SIZE, PLANE_GROUP_SIZE, BilinearBuffers, Block, LocatePoints, PositionSource, Warp,
    WarpKernel, count_overread_pixels,
)

from migx.dtypes import FLOAT32, FLOAT64
from migx.errors import ArgumentError
from migx.kernels.runtime.isa import load_function

# In the order of PositionSource and WarpKernel.
SOURCES = ("affine", "projective", "coordinates", "identity")
KERNEL_NAMES = ("warp_nearest", "warp_points", "warp_channels", "warp_bilinear")


cdef class WarpPlan(KernelPlan):
    cdef Warp warp
    cdef str name
    cdef tuple border_values
    cdef Py_ssize_t itemsize, matrix_entry_count
    cdef Partitioner partitioner

    def __init__(
        self, str name, str source, inputs, Layout output, axes, input_order, output_order,
        const double[:, ::1] polynomials, Border border, tuple border_values, device, Py_ssize_t padding,
        double subpixel_count, bint rounds_like_scipy,
    ):
        """`inputs` are the image, then its matrix or its coordinates. `axes` are spatial, in the order of those.

        `border_values` are encoded for the input and for the output: one, or one for each index of the last other axis.
        """
        cdef Warp* warp = &self.warp
        cdef Layout x = inputs[0], last_input = inputs[len(inputs) - 1]
        cdef Py_ssize_t k, term
        self.name, self.border_values, self.itemsize = name, border_values, x.axes.itemsize
        warp.source, warp.border, warp.output_tensor = SOURCES.index(source), border, len(inputs)
        warp.padding, warp.subpixel_count, warp.rounds_like_scipy = padding, subpixel_count, rounds_like_scipy
        warp.input_border, warp.output_border = <bytes>border_values[0], <bytes>border_values[1]
        warp.window_size, warp.term_count = polynomials.shape[0], polynomials.shape[1]
        for k in range(warp.window_size):
            for term in range(warp.term_count):
                warp.polynomials[k][term] = polynomials[k, term]
        if warp.source <= PositionSource.PROJECTIVE:
            warp.is_batched, self.matrix_entry_count = last_input.axes.rank == 3, last_input.count_bytes() // 8
        warp.is_stacked = last_input.axes.rank > len(axes)
        warp.has_float32_coordinates = warp.source != PositionSource.COORDINATES or last_input.axes.itemsize == 4
        warp.has_float32_fractions = x.axes.itemsize < 8 or warp.window_size == 1
        self.set_axes(x, list(axes), input_order, output_order, len(border_values[0]) > self.itemsize)
        warp.output_padding = (output.axes.shape[warp.input_axes[0]] - warp.sizes[0]) // 2
        cdef Py_ssize_t channel_count = x.axes.shape[warp.channel_axis] if warp.channel_axis >= 0 else 1
        warp.kernel = select_kernel(warp, x, output, channel_count)
        warp.block_points = min(
            <Py_ssize_t>MAX_BLOCK_POINTS, MAX_BLOCK_SAMPLES // max(1, min(channel_count, <Py_ssize_t>MAX_CHANNEL_RUN)))
        warp.locate_points = <LocatePoints><size_t>load_function("warp.float64", "locate_points", FLOAT64)
        module_name = "warp.float32" if warp.kernel == WarpKernel.BILINEAR else "warp.sample"
        self.params, self.vertex_function = warp, <VertexKernel><size_t>load_function(
            module_name, "sample", FLOAT32 if warp.has_float32_fractions else FLOAT64)
        if output.count_bytes():
            self.add_vertices(x, output, channel_count, device.tiles)

    def describe_kernel(self):
        return KERNEL_NAMES[<int>self.warp.kernel]

    def get_input_range(self, int axis, double low, double high, Py_ssize_t channel_count):
        """Return the indices along the spatial `axis` that a box of `channel_count` channels may read.

        The box's positions, other than NaN, lie in [`low`, `high`].
        """
        cdef const Warp* warp = &self.warp
        cdef int i = list(self.warp.input_axes).index(axis)
        cdef Py_ssize_t size = warp.sizes[i], window_size = warp.window_size, padding = warp.padding
        cdef double last = size - 2 * padding - 1, reach = padding + window_size / 2.0
        if warp.kernel == WarpKernel.BILINEAR:  # which rounds positions
            high += 1e-6
        cdef bint is_constant = warp.border in (Border.CONSTANT, Border.SCIPY_CONSTANT)
        if not low <= high or is_constant and (high < -reach or low > last + reach):
            return 0, 0
        if warp.border in (Border.REFLECT, Border.MIRROR) and -last <= low <= high <= 2 * last:
            low, high = max(min(low, 2 * last - high), -high - 1), min(max(high, -low), 2 * last - low + 1)
            low, high = low - 1, high + 1  # a tie may be rounded before it is reflected
        elif not is_constant and warp.border != Border.REPLICATE:
            if not max(window_size - padding, 0) <= low <= high <= last - max(window_size - padding, 0):
                return 0, size
        cdef double shift = padding + 0.5 * (window_size % 2) - (window_size - 1) // 2
        cdef Py_ssize_t begin = <Py_ssize_t>max(min(floor(low + shift), size - window_size), 0)
        cdef Py_ssize_t end = <Py_ssize_t>max(min(floor(high + shift), size), 0) + window_size
        cdef Py_ssize_t overread_count = count_overread_pixels(
            warp, channel_count, self.itemsize, channel_count * self.itemsize)
        if i >= warp.rank - 2:  # a load may run into the following pixels, or into the next row
            end += overread_count if i == warp.rank - 1 else overread_count > 0
        return begin, min(end, size)

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int thread_count):
        cdef Py_ssize_t i
        for i in range(self.matrix_entry_count):
            if not isfinite(entry := (<const double*>tensors[1].data)[i]):
                raise ArgumentError(f"{self.name}: matrix: expected finite values, got {entry}")
        return self

    cdef int set_axes(self, Layout x, list axes, input_order, output_order, bint has_channel_values) except -1:
        cdef Warp* warp = &self.warp
        cdef int i = 0, axis, innermost = input_order[x.axes.rank - 1]
        cdef bint has_channels = innermost not in axes and x.axes.strides[innermost] == x.axes.itemsize
        warp.rank, warp.value_axis = len(axes), -1
        warp.channel_axis = innermost if has_channels and not (warp.is_batched and innermost == 0) else -1
        for axis in input_order:
            if axis in axes:
                warp.input_axes[i], warp.input_components[i], warp.sizes[i] = axis, axes.index(axis), x.axes.shape[axis]
                i += 1
                continue
            warp.value_axis = max(warp.value_axis, axis) if has_channel_values else -1
            if axis != warp.channel_axis:
                warp.plane_axes[warp.plane_axis_count] = axis
                warp.plane_axis_count += 1
        for i, axis in enumerate([axis for axis in output_order if axis in axes]):
            warp.output_axes[i], warp.output_components[i] = axis, axes.index(axis)
        return 0

    cdef int add_vertices(self, Layout x, Layout output, Py_ssize_t channel_count, Py_ssize_t tile_count) except -1:
        """Split the planes, then the rows, then each row, as far as is needed for enough tasks."""
        cdef const Warp* warp = &self.warp
        cdef const Py_ssize_t* shape = output.axes.shape
        cdef Py_ssize_t pixel_count = warp.window_size ** warp.rank, i, task, index, unit_count, task_count = 1
        cdef double vector_count = ceil_div(channel_count, 8) if warp.kernel == WarpKernel.CHANNELS else 0.4
        cdef double point_count = output.count_bytes() // output.axes.itemsize // channel_count
        cdef double cycles = point_count * (2 + vector_count * pixel_count)
        cdef int axis_count = warp.plane_axis_count + warp.rank
        cdef Py_ssize_t[MAX_RANK] axes, grains, part_counts
        cdef Vertex vertex
        self.partitioner = create_partitioner(cycles, tile_count)
        cdef Py_ssize_t min_task_count = <Py_ssize_t>(cycles / compute_task_cycles(cycles, self.partitioner.tile_count))
        min_task_count = max(min_task_count // self.partitioner.tile_count, 1) * self.partitioner.tile_count
        for i in range(axis_count):
            axes[i] = warp.plane_axes[i] if i < warp.plane_axis_count else warp.output_axes[i - warp.plane_axis_count]
            grains[i] = PLANE_GROUP_SIZE if i == warp.plane_axis_count - 1 else 1
            grains[i] = warp.block_points if i == axis_count - 1 else grains[i]
            part_counts[i] = min(ceil_div(min_task_count, task_count), ceil_div(shape[axes[i]], grains[i]))
            task_count *= part_counts[i]
        memset(&vertex, 0, sizeof(Vertex))
        vertex.input.end, vertex.output.end = x.axes.shape, output.axes.shape
        vertex.cost = <Py_ssize_t>(cycles / task_count)
        vertex.scratch = sizeof(Block) + 6 * CACHE_LINE + sizeof(double) * (
            2 * warp.rank * MAX_WINDOW_SIZE * BLOCK_CAPACITY + MAX_BLOCK_SAMPLES + 5 * MAX_LANES)
        vertex.scratch += EDGE_BATCH_POINTS * pixel_count * self.itemsize * min(
            channel_count, <Py_ssize_t>MAX_CHANNEL_RUN)
        if warp.kernel == WarpKernel.BILINEAR:
            vertex.scratch = sizeof(BilinearBuffers)
        for task in range(task_count):
            index = task
            for i in reversed(range(axis_count)):
                axis, unit_count, part = axes[i], ceil_div(shape[axes[i]], grains[i]), index % part_counts[i]
                vertex.output.begin[axis] = unit_count * part // part_counts[i] * grains[i]
                vertex.output.end[axis] = min(unit_count * (part + 1) // part_counts[i] * grains[i], shape[axis])
                if i < warp.plane_axis_count:
                    vertex.input.begin[axis] = vertex.output.begin[axis]
                    vertex.input.end[axis] = vertex.output.end[axis]
                index //= part_counts[i]
            vertex.tile = select_tile(&self.partitioner, cycles / task_count)
            self.partitioner.assigned_cycles += cycles / task_count
            self.add_vertex(&vertex)
        return 0


cdef WarpKernel select_kernel(const Warp* warp, Layout x, Layout output, Py_ssize_t channel_count) except *:
    cdef DTypeCode dtype = <DTypeCode>find_dtype_code(x.dtype)
    if warp.window_size == 1:
        return WarpKernel.COPY
    if x.axes.strides[warp.input_axes[warp.rank - 1]] != channel_count * x.axes.itemsize:
        return WarpKernel.CHANNELS
    if dtype in (DTypeCode.UINT8, DTypeCode.FLOAT32) and x.dtype == output.dtype:
        is_image = warp.rank == 2 and channel_count <= 4 and max(warp.sizes[0], warp.sizes[1]) < MAX_BILINEAR_SIDE
        has_default_rounding = not (warp.rounds_like_scipy or warp.subpixel_count or warp.border > Border.WRAP)
        if warp.window_size == 2 and is_image and has_default_rounding and not warp.padding:
            return WarpKernel.BILINEAR
    is_half = dtype in (DTypeCode.FLOAT16, DTypeCode.BFLOAT16)
    return WarpKernel.POINTS if channel_count == 1 and not is_half else WarpKernel.CHANNELS
