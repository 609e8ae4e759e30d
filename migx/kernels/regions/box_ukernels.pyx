"""The region ukernels. Lanes hold channels, so one box's geometry serves several vectors of them."""

from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, ceil, fabs, floor
from libc.string cimport memcpy, memset

from migx.geometry.axis_table cimport Span
from migx.kernels.regions.params cimport (
    BIN_BATCH, MAX_VECTORS, STAGED_BINS, PasteParams, RegionBox, RegionKind, RegionParams, count_staged_bytes,
)
from migx.kernels.runtime.executor cimport Region, Vertex
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/packing.pxi"
include "ukernels/maxima.pxi"
include "ukernels/averages.pxi"
include "ukernels/paste.pxi"

cdef enum:
    MAX_PREFETCHED_LINES = 128

ctypedef vec BinBuffer[(BIN_BATCH + LANES) * MAX_VECTORS]


cdef inline Packed create_packed(const RegionParams* params, char* scratch, Span rows, Span columns) noexcept nogil:
    cdef Packed packed
    memset(&packed, 0, sizeof(Packed))
    packed.pixels, packed.rows, packed.columns = <vec*>scratch, rows, columns
    packed.vector_count, packed.width = params.vector_count, columns.end - columns.begin
    return packed


cdef inline void prefetch_next_box(const Tensor* tensor, const RegionBox* box, Span channels, Span bins) noexcept nogil:
    """Sorted boxes lie in no order that the hardware could predict."""
    cdef Channels view = select_channels(tensor, box[1].index, channels, 1, 0)
    cdef Py_ssize_t i, step = max(view.channel_stride if bins.end - bins.begin <= STAGED_BINS else 0, CACHE_LINE)
    for i from 0 <= i < min(view.count * view.channel_stride, MAX_PREFETCHED_LINES * step) by step:
        v.prefetch(view.data + bins.begin * view.pixel_stride + i)


cdef inline PrefetchTargets locate_next_box(
    const Tensor* values, const Tensor* indices, const RegionBox* box, Span channels, Span bins,
) noexcept nogil:
    cdef PrefetchTargets targets
    cdef int j
    for j in range(2):
        view = select_channels(indices if j else values, box[1].index, channels, 1, 0)
        targets.steps[j] = max(view.pixel_stride, view.count * view.itemsize)
        targets.data[j] = view.data + bins.begin * targets.steps[j]
    return targets


cdef inline void transfer_bins(
    bint stores, const RegionParams* params, const Tensor* tensor, const RegionBox* box, Span channels, Span bins,
    vec* values,
) noexcept nogil:
    cdef Channels view = select_channels(tensor, box.index, channels, 1, 0)
    transfer_pixels(stores, view, bins.begin * view.pixel_stride, bins.end - bins.begin, values, params.vector_count)


cdef inline BinRun create_box_run(
    const RegionParams* params, const RegionBox* box, Span bins, vec* values,
) noexcept nogil:
    cdef Py_ssize_t row = bins.begin // params.bin_counts[1], column = bins.begin % params.bin_counts[1]
    cdef BinRun run
    run.boxes, run.row, run.column, run.count = box, row, column, bins.end - bins.begin
    run.stride, run.values = params.vector_count, values
    return run


include "ukernels/position_sensitive.pxi"


cdef inline Packed get_shared_map(const RegionParams* params, Py_ssize_t image, Py_ssize_t channel) noexcept nogil:
    cdef Packed packed = create_packed(params, params.shared_map, Span(0, params.height), Span(0, params.width))
    cdef Py_ssize_t index = image * params.group_count + channel // (params.vector_count * LANES)
    packed.pixels += index * params.height * params.width * params.vector_count
    return packed


cdef void run_packing(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    """Pack some rows of one group of channels into the shared map."""
    cdef const Region* region = &vertex.input
    cdef Packed packed = get_shared_map(<const RegionParams*>context, region.begin[0], region.begin[1])
    packed.pixels = get_pixel(&packed, region.begin[2], 0, packed.vector_count)
    packed.rows, channels = Span(region.begin[2], region.end[2]), Span(region.begin[1], region.end[1])
    transfer_rectangle(False, select_channels(tensors, region.begin[0], channels, 1, 0), &packed)


cdef void run_forward(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef const RegionParams* params = <const RegionParams*>context
    cdef const Region* region = &vertex.input
    cdef const Tensor* output = &tensors[params.output_tensor]
    cdef Span boxes = Span(vertex.output.begin[0], vertex.output.end[0])
    cdef Py_ssize_t staged_bytes = count_staged_bytes(params, boxes.end - boxes.begin, VECTOR_BYTES)
    cdef Packed input = create_packed(
        params, scratch + staged_bytes if vertex.scratch > staged_bytes else NULL,
        Span(region.begin[2], region.end[2]), Span(region.begin[3], region.end[3]))
    cdef Py_ssize_t i, first, channel, step = params.vector_count * LANES
    cdef Py_ssize_t bin_count = params.bin_counts[0] * params.bin_counts[1]
    cdef BinBuffer values, indices
    for channel from vertex.output.begin[1] <= channel < vertex.output.end[1] by step:
        channels = Span(channel, min(channel + step, vertex.output.end[1]))
        if params.kind == RegionKind.POSITION_SENSITIVE:
            pool_by_bin(params, tensors, vertex, channels, &input, <vec*>scratch)
            continue
        input.source = select_channels(tensors, region.begin[0], channels, 1, 0)
        if params.shared_map:
            input = get_shared_map(params, region.begin[0], channel)
        elif input.pixels:
            transfer_rectangle(False, input.source, &input)
        for i in range(boxes.begin, boxes.end):
            for first from 0 <= first < bin_count by BIN_BATCH:
                box, bins = &params.boxes[i], Span(first, min(first + BIN_BATCH, bin_count))
                if params.kind == RegionKind.MAXIMUM:
                    targets = locate_next_box(output, output + params.with_indices, box, channels, bins)
                    find_maxima(params, box, &input, bins, values, indices if params.with_indices else NULL, &targets)
                else:
                    run = create_box_run(params, box, bins, values)
                    prefetch_next_box(output, box, channels, bins)
                    compute_averages(params, &input, &run)
                transfer_bins(True, params, output, box, channels, bins, values)
                if params.with_indices:
                    transfer_bins(True, params, output + 1, box, channels, bins, indices)


cdef void scatter_box(
    const RegionParams* params, const Tensor* tensors, const RegionBox* box, Span channels, const Packed* input,
    const Packed* gradient,
) noexcept nogil:
    cdef Py_ssize_t first, bin_count = params.bin_counts[0] * params.bin_counts[1]
    cdef BinBuffer values, indices
    for first from 0 <= first < bin_count by BIN_BATCH:
        bins = Span(first, min(first + BIN_BATCH, bin_count))
        if params.with_indices:
            prefetch_next_box(&tensors[4], box, channels, bins)
            transfer_bins(False, params, &tensors[4], box, channels, bins, indices)
        if params.kind == RegionKind.MAXIMUM and not params.with_indices:
            targets = locate_next_box(tensors, tensors, box, channels, bins)
            find_maxima(params, box, input, bins, values, indices, &targets)
        else:
            prefetch_next_box(tensors, box, channels, bins)
        transfer_bins(False, params, tensors, box, channels, bins, values)
        if params.kind == RegionKind.MAXIMUM:
            scatter_maxima(gradient[0], bins.end - bins.begin, channels.end - channels.begin, values, indices)
        else:
            run = create_box_run(params, box, bins, values)
            scatter_averages(params, gradient, &run)


cdef void run_backward(const void* context, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    """Sum a band of rows, box by box. Without indices, the maxima are found again, and the band is the whole map."""
    cdef const RegionParams* params = <const RegionParams*>context
    cdef const Region* band = &vertex.output
    cdef Span boxes = Span(vertex.input.begin[0], vertex.input.end[0])
    cdef char* sums = scratch + count_staged_bytes(params, boxes.end - boxes.begin, VECTOR_BYTES)
    cdef Packed gradient = create_packed(params, sums, Span(band.begin[2], band.end[2]), Span(0, params.width))
    cdef Py_ssize_t i, channel, step = params.vector_count * LANES
    cdef Packed input = create_packed(params, sums + count_packed_bytes(&gradient), gradient.rows, gradient.columns)
    cdef bint is_planar = params.with_indices and tensors.dtype == get_compute_dtype() and (
        tensors.strides[3] == tensors[params.output_tensor].strides[3] == tensors.itemsize
    ) and tensors[4].strides[3] == 4
    step = LANES if is_planar else step
    for channel from vertex.input.begin[1] <= channel < vertex.input.end[1] by step:
        channels = Span(channel, min(channel + step, vertex.input.end[1]))
        if is_planar:
            scatter_planes(params, tensors, vertex, channels)
            continue
        if params.kind == RegionKind.POSITION_SENSITIVE:
            scatter_by_bin(params, tensors, vertex, channels, &gradient, <vec*>scratch)
            continue
        if params.kind == RegionKind.MAXIMUM and not params.with_indices:
            transfer_rectangle(False, select_channels(&tensors[3], band.begin[0], channels, 1, 0), &input)
        memset(sums, 0, count_packed_bytes(&gradient))
        for i in range(boxes.begin, boxes.end):
            if params.boxes[i].rows.begin < band.end[2] and band.begin[2] < params.boxes[i].rows.end:
                scatter_box(params, tensors, &params.boxes[i], channels, &input, &gradient)
        output = select_channels(&tensors[params.output_tensor], band.begin[0], channels, 1, 0)
        transfer_rectangle(True, output, &gradient)


functions = {
    "forward": <size_t>run_forward, "backward": <size_t>run_backward, "packing": <size_t>run_packing,
    "paste": <size_t>run_paste,
}
vector_bytes = VECTOR_BYTES
