"""Scatters at the indices of max pooling: its gradient adds values, and unpooling stores them in a tensor of zeros.

A vertex writes whole planes.
"""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from migx.arithmetic cimport ceil_div
from migx.kernels.pooling.scatter_params cimport IndexedScatterFunction, IndexedScatterParams
from migx.kernels.runtime.executor cimport KernelPlan, Vertex
from migx.kernels.runtime.partition cimport create_partitioner
from migx.kernels.runtime.tensor cimport Tensor
from migx.kernels.separable.kernel_api cimport KernelTable, get_kernel_table

import math

from migx.errors import ArgumentError
from migx.kernels.runtime.isa import load_function

cdef enum:
    CHANNEL_GROUP_SIZE = 16  # channels-last planes that are never split: one cache line per pixel
    MAX_SCRATCH_SUMS = 2 << 20  # unless a single group has more

# The gradient's tensors are dy, x, the indices and dx. All except x are dense, with the same layout.
cdef struct IndexedGradientParams:
    KernelTable kernels
    IndexedScatterFunction scatter
    Py_ssize_t channel_count, value_count, plane_size  # value_count, plane_size: elements per plane of dy, of dx
    Py_ssize_t index_stride  # between the first indices of consecutive planes
    Py_ssize_t planes_per_call  # of `scatter`
    bint channels_last, sums_in_scratch  # sums_in_scratch: dx is narrower than the compute dtype
    int64_t invalid_index  # an index that a run found outside its plane, or -1

ctypedef fused element_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

# Unpooling's tensors are the values, their indices and the output y: all dense, with the same layout.
cdef struct UnpoolParams:
    Py_ssize_t channel_count, value_count, plane_size  # value_count, plane_size: elements per input, output plane
    Py_ssize_t index_stride  # between the first indices of consecutive planes
    bint channels_last, has_cross_plane_indices


cdef int add_plane_vertices(
    KernelPlan plan, input_shape, shape, Py_ssize_t group_size, Py_ssize_t tile_count, Py_ssize_t scratch_bytes,
) except -1:
    """Give each tile an equal range of the planes of an output of `shape`, in groups of `group_size` channels."""
    if 0 in shape:
        return 0
    cdef Py_ssize_t group_count = ceil_div(shape[1], group_size), total_count = shape[0] * group_count
    cdef Py_ssize_t tile, first, end, image, group, image_count, count
    cdef Vertex vertex
    memset(&vertex, 0, sizeof(Vertex))
    vertex.scratch = scratch_bytes
    for axis in range(2, len(shape)):
        vertex.output.end[axis], vertex.input.end[axis] = shape[axis], input_shape[axis]
    cycles = math.prod(shape) / 8 + 2 * math.prod(input_shape)
    tile_count = min(total_count, create_partitioner(cycles, tile_count).tile_count)
    for tile in range(tile_count):
        first, end = total_count * tile // tile_count, total_count * (tile + 1) // tile_count
        while first < end:  # a vertex is part of one image, or whole images
            image, group = first // group_count, first % group_count
            image_count = 0 if group else (end - first) // group_count
            count = image_count * group_count if image_count else min(end - first, group_count - group)
            vertex.input.begin[0] = vertex.output.begin[0] = image
            vertex.input.end[0] = vertex.output.end[0] = image + max(image_count, 1)
            vertex.input.begin[1] = vertex.output.begin[1] = group * group_size
            vertex.input.end[1] = vertex.output.end[1] = min(shape[1], (group + count) * group_size)
            vertex.tile, vertex.cost = tile, count
            plan.add_vertex(&vertex)
            first += count
    return 0


cdef void scatter_planes(
    IndexedGradientParams* params, const Tensor* tensors, Py_ssize_t image, Py_ssize_t channel, Py_ssize_t count,
    char* scratch,
) noexcept nogil:
    cdef const Tensor* dx = &tensors[3]
    cdef Py_ssize_t plane = image * params.channel_count + channel, pixel
    cdef Py_ssize_t stride = params.channel_count if params.channels_last else 1
    cdef Py_ssize_t offset = plane * params.value_count - params.channels_last * channel * (params.value_count - 1)
    cdef char* output = dx.data + image * dx.strides[0] + channel * dx.strides[1]
    cdef IndexedScatterParams scatter = IndexedScatterParams(
        <const int64_t*>tensors[2].data + offset, tensors[0].data + offset * dx.itemsize, dx.dtype, dx.itemsize,
        params.value_count, stride, output, params.plane_size, stride, count, plane * params.index_stride,
        params.index_stride, &params.invalid_index)
    if not params.sums_in_scratch:
        params.scatter(&scatter)
        return
    scatter.sums, scatter.sum_stride = scratch, count
    params.scatter(&scatter)
    cdef Py_ssize_t run_length = params.plane_size if count == stride else 1  # pixels that are contiguous in dx
    for pixel from 0 <= pixel < params.plane_size by run_length:
        params.kernels.store_row(scratch + pixel * count * params.kernels.itemsize,
                                 output + pixel * stride * dx.itemsize, dx.dtype, dx.itemsize, run_length * count)


cdef void run_grad(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef IndexedGradientParams* params = <IndexedGradientParams*>context
    cdef Py_ssize_t image, channel, end = vertex.output.end[1]
    for image in range(vertex.output.begin[0], vertex.output.end[0]):
        for channel from vertex.output.begin[1] <= channel < end by params.planes_per_call:
            scatter_planes(params, tensors, image, channel, min(params.planes_per_call, end - channel), scratch)


cdef void check_indices(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    """Set `invalid_index` as `run_grad` would, without writing dx."""
    cdef IndexedGradientParams* params = <IndexedGradientParams*>context
    cdef Py_ssize_t image, row, i, channel, first_channel = vertex.output.begin[1]
    cdef Py_ssize_t channel_count = vertex.output.end[1] - first_channel
    cdef Py_ssize_t row_count = params.value_count if params.channels_last else channel_count
    cdef Py_ssize_t row_length = channel_count if params.channels_last else params.value_count
    cdef size_t first_index, plane_size = params.plane_size, stride = params.index_stride if params.channels_last else 0
    cdef const int64_t* indices
    for image in range(vertex.output.begin[0], vertex.output.end[0]):
        for row in range(row_count):
            channel = first_channel if params.channels_last else first_channel + row
            indices = <const int64_t*>tensors[2].data + image * params.channel_count * params.value_count
            indices += row * params.channel_count + channel if params.channels_last else channel * params.value_count
            first_index = (image * params.channel_count + channel) * params.index_stride
            for i in range(row_length):
                if <size_t>indices[i] - first_index >= plane_size and indices[i] != -1:
                    params.invalid_index = indices[i]
                first_index += stride


cdef class IndexedGradientPlan(KernelPlan):
    cdef IndexedGradientParams gradient
    cdef str name

    def __init__(
        self, str name, dy_shape, dx_shape, dtype, compute_dtype, bint channels_last, bint within_planes, tile_count,
    ):
        cdef Py_ssize_t plane_size = math.prod(dx_shape[2:]), plane_count = dx_shape[1] if channels_last else 1
        cdef Py_ssize_t group_size = CHANNEL_GROUP_SIZE if channels_last else 1, scratch_bytes = 0
        cdef size_t scatter = load_function("pooling.scatter", "scatter_add_indexed", compute_dtype)
        if dtype != compute_dtype and plane_size:
            plane_count = min(plane_count, max(1, MAX_SCRATCH_SUMS // (group_size * plane_size)) * group_size)
            scratch_bytes = plane_count * plane_size * compute_dtype.itemsize
        self.name, self.params, self.vertex_function = name, &self.gradient, run_grad
        self.gradient = IndexedGradientParams(
            get_kernel_table(compute_dtype), <IndexedScatterFunction>scatter, dx_shape[1], math.prod(dy_shape[2:]),
            plane_size, 0 if within_planes else plane_size, plane_count, channels_last, dtype != compute_dtype, -1)
        add_plane_vertices(self, dy_shape, dx_shape, group_size, tile_count, scratch_bytes)

    def describe_kernel(self):
        return "max_grad_indexed"

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int threads):
        """Return a copy, so that each run has its own `invalid_index`."""
        cdef IndexedGradientPlan plan = IndexedGradientPlan.__new__(IndexedGradientPlan)
        cdef Py_ssize_t i
        plan.name, plan.gradient, plan.params, plan.vertex_function = self.name, self.gradient, &plan.gradient, run_grad
        for i in range(self.vertex_count):
            plan.add_vertex(&self.vertices[i])
        return plan

    cdef int validate_values(self, const Tensor* tensors, int threads) except -1:
        self.vertex_function = check_indices
        with nogil:
            self.execute(tensors, NULL, threads)
        self.vertex_function = run_grad
        return self.raise_deferred_errors()

    cdef int raise_deferred_errors(self) except -1:
        if self.gradient.invalid_index != -1:
            raise ArgumentError(
                f"{self.name}: indices: expected those of max pooling, each -1 or within the plane of its dy, "
                f"got {self.gradient.invalid_index}")
        return 0


cdef void unpool(const UnpoolParams* params, const Tensor* tensors, const Vertex* vertex, element_t* y) noexcept nogil:
    cdef const element_t* values = <const element_t*>tensors[0].data
    cdef const int64_t* indices = <const int64_t*>tensors[1].data
    cdef Py_ssize_t channel_count = params.channel_count, value_count = params.value_count, size = params.plane_size
    cdef Py_ssize_t image, channel, plane, i, offset, index, index_offset, index_stride = params.index_stride
    if params.has_cross_plane_indices:
        memset(y, 0, vertex.output.end[0] * channel_count * size * sizeof(element_t))
        for plane in range(vertex.input.end[0] * channel_count):
            image, channel = plane // channel_count, plane % channel_count
            for i in range(value_count):
                offset = plane * value_count + i
                if params.channels_last:
                    offset = (image * value_count + i) * channel_count + channel
                index = indices[offset]
                if index < 0:  # an empty window
                    continue
                if params.channels_last:
                    index = ((index // (size * channel_count) * size + index % size) * channel_count
                             + index // size % channel_count)
                y[index] = values[offset]
        return
    for image in range(vertex.output.begin[0], vertex.output.end[0]):
        if params.channels_last:
            memset(y + image * size * channel_count, 0, size * channel_count * sizeof(element_t))
            for i in range(image * value_count, (image + 1) * value_count):
                index_offset = image * (size - channel_count * index_stride)  # from an index to a pixel index
                for channel in range(channel_count):
                    offset = i * channel_count + channel
                    y[(index_offset + indices[offset]) * channel_count + channel] = values[offset]
                    index_offset -= index_stride
            continue
        plane = image * channel_count
        for i in range(plane + vertex.output.begin[1], plane + vertex.output.end[1]):
            memset(y + i * size, 0, size * sizeof(element_t))
            for offset in range(i * value_count, (i + 1) * value_count):
                y[indices[offset] + i * (size - index_stride)] = values[offset]


cdef void run_unpool(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef const UnpoolParams* params = <const UnpoolParams*>context
    if tensors[2].itemsize == 1:
        unpool(params, tensors, vertex, <uint8_t*>tensors[2].data)
    elif tensors[2].itemsize == 2:
        unpool(params, tensors, vertex, <uint16_t*>tensors[2].data)
    elif tensors[2].itemsize == 4:
        unpool(params, tensors, vertex, <uint32_t*>tensors[2].data)
    else:
        unpool(params, tensors, vertex, <uint64_t*>tensors[2].data)


cdef bint has_in_plane_indices(const UnpoolParams* params, const int64_t* indices, Py_ssize_t count) noexcept nogil:
    """Check `count` images without a branch, by the signs of `index - first` and `index - first - size`."""
    cdef Py_ssize_t row_count = params.value_count if params.channels_last else params.channel_count, image, row, i
    cdef Py_ssize_t row_length = params.channel_count if params.channels_last else params.value_count
    cdef uint64_t signs = <uint64_t>-1, first, size = params.plane_size
    cdef uint64_t stride = params.index_stride if params.channels_last else 0
    for image in range(count):
        for row in range(row_count):
            first = (image * params.channel_count + (0 if params.channels_last else row)) * params.index_stride
            for i in range(row_length):
                signs &= ~(<uint64_t>indices[i] - first) & (<uint64_t>indices[i] - first - size)
                first += stride
            indices += row_length
    return signs >> 63


cdef class UnpoolPlan(KernelPlan):
    cdef UnpoolParams unpool_params
    cdef str name
    cdef tuple input_shape, shape

    def __init__(
        self, str name, input_shape, shape, bint channels_last, Py_ssize_t tile_count, bint within_planes=False,
    ):
        """Of values with equal indices, the last is stored. A `tile_count` of 0 allows indices into any plane."""
        self.name, self.input_shape, self.shape = name, tuple(input_shape), tuple(shape)
        value_count, plane_size = math.prod(input_shape[2:]), math.prod(shape[2:])
        self.unpool_params = UnpoolParams(
            shape[1], value_count, plane_size, 0 if within_planes else plane_size, channels_last, not tile_count)
        self.params, self.vertex_function = &self.unpool_params, run_unpool
        add_plane_vertices(self, input_shape, shape, shape[1] if channels_last else 1, max(tile_count, 1), 0)

    def describe_kernel(self):
        return "unpool_across_planes" if self.unpool_params.has_cross_plane_indices else "unpool"

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int threads):
        cdef const int64_t* indices = <const int64_t*>tensors[1].data
        cdef Py_ssize_t i, batch_size = self.shape[0]
        cdef bint is_in_plane
        with nogil:
            is_in_plane = has_in_plane_indices(&self.unpool_params, indices, batch_size)
        if is_in_plane:
            return self
        if self.unpool_params.index_stride != self.unpool_params.plane_size:
            raise ArgumentError(f"{self.name}: indices: expected values in [0, {self.unpool_params.plane_size})")
        cdef Py_ssize_t output_size = math.prod(self.shape)
        for i in range(<Py_ssize_t>math.prod(self.input_shape)):
            if not -1 <= indices[i] < output_size:
                raise ArgumentError(f"{self.name}: indices: expected values in [0, {output_size}), got {indices[i]}")
        return UnpoolPlan(self.name, self.input_shape, self.shape, self.unpool_params.channels_last, 0)
