"""Shared by RoiAlign and its gradient: reads, validates and sorts boxes, builds their tables, partitions scratch."""

cimport cython
from libc.math cimport log2, log2f, rint, sqrt, sqrtf
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from migx.arrays cimport Layout, find_dtype_code
from migx.constants cimport DTypeCode, RoiMode
from migx.geometry.roi_table cimport (
    Box, RoiAxis, RoiSampling, build_box_tables, compute_roi_axes, compute_roi_bounds, count_valid_bins,
)
from migx.kernels.runtime.buffer_pool cimport Buffer, acquire_buffer
from migx.kernels.runtime.executor cimport KernelPlan, Region, Vertex
from migx.kernels.runtime.sort cimport SortEntry, stable_sort
from migx.kernels.runtime.tensor cimport Tensor, allocate_from_arena
from migx.kernels.separable.kernel_api cimport compute_transpose_bytes, get_kernel_table

from migx.arrays import is_innermost_axis
from migx.errors import ArgumentError
from migx.machine import check_memory

cdef enum:
    MIN_SAMPLES_PER_THREAD = 50000  # with fewer, moving the tables between cores costs more than building them
    MAX_BUFFER_BYTES = 40 << 10  # about the L1 cache


cdef class RoiPlanFactory(KernelPlan):
    """Holds the parameters that do not depend on the boxes, and creates a RoiPlan for each call."""

    def __init__(self, str name, tuple attributes, maps, Layout rois not None, compute_dtype, device):
        """`attributes` is `RoiAlignBase.plan_attributes`. The layouts `maps` have one batch size and channel count."""
        cdef tuple bin_counts, scales
        cdef int mode, sampling_ratio, level, dim
        cdef bint aligned
        cdef Layout layout = maps[0]
        cdef RoiParams* params = &self.template
        self.name, self.tile_count, self.tile_bytes = name, device.tiles, device.tile_bytes
        params.kernels = get_kernel_table(compute_dtype)
        params.vector_bytes = params.kernels.lane_count * params.kernels.itemsize
        bin_counts, scales, params.canonical_scale, params.canonical_level, mode, aligned, sampling_ratio = attributes
        params.mode, params.rank, params.channels_last = <RoiMode>mode, len(bin_counts), is_innermost_axis(layout, 1)
        cdef DTypeCode roi_dtype = <DTypeCode>find_dtype_code(rois.dtype)
        if roi_dtype not in (DTypeCode.FLOAT32, DTypeCode.FLOAT64, DTypeCode.FLOAT16):
            roi_dtype = <DTypeCode>find_dtype_code(layout.dtype)
        cdef bint is_float32 = roi_dtype != DTypeCode.FLOAT64
        params.sampling = RoiSampling(params.mode, params.rank, is_float32, aligned, sampling_ratio, NULL, NULL)
        params.sort_band_height = 16 if params.channels_last else 4
        params.level_count, params.box_count = len(scales), rois.axes.shape[0]
        params.batch_size, params.channel_count = layout.axes.shape[0], layout.axes.shape[1]
        params.bin_counts[0] = 1  # the depth, for an image
        for dim in range(params.rank):
            params.bin_counts[3 - params.rank + dim] = bin_counts[dim]
        for level in range(params.level_count):
            layout = maps[level]
            params.maps[level].shape[0] = 1
            for dim in range(params.rank):
                params.maps[level].shape[3 - params.rank + dim] = layout.axes.shape[2 + dim]
            params.maps[level].scale = scales[level]
            params.maps[level].pyramid_level = <int>rint(-log2(<double>scales[level]))

    cdef int add_vertices(self, RoiPlan plan) except -1:
        raise NotImplementedError

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int threads):
        cdef RoiPlan plan = RoiPlan.__new__(RoiPlan)
        cdef RoiParams* params = &plan.roi_params
        cdef Py_ssize_t i
        params[0] = self.template
        params.sampling.bin_counts, params.sampling.maps = params.bin_counts, params.maps
        plan.params, plan.vertex_function, plan.kernel_name = params, self.vertex_function, self.kernel_name
        read_boxes(plan, self.name, &tensors[params.roi_tensor], &tensors[params.roi_tensor + 1], threads)
        if not params.channel_count:
            return plan
        params.max_column_count, params.max_width = params.bin_counts[2], 1
        for i in range(params.box_count):
            params.max_column_count = max(params.max_column_count, params.boxes[i].column_count)
            params.max_width = max(params.max_width, params.boxes[i].end[2] - params.boxes[i].begin[2])
        params.accumulator_bytes = params.channel_count * sizeof(double) if params.is_planar else params.vector_bytes
        params.buffer_bytes = max(
            min(MAX_BUFFER_BYTES, self.tile_bytes // 12), params.max_column_count * params.vector_bytes)
        self.add_vertices(plan)
        return plan


@cython.final
cdef class RoiPlan(KernelPlan):
    """The plan for one list of boxes."""

    def describe_kernel(self):
        return self.kernel_name

    def get_row_order(self):
        """Return the row in `rois` of each box, in the order in which the vertices index the boxes."""
        cdef const RoiParams* params = &self.roi_params
        return [params.sorted_boxes[i].index for i in range(params.box_count)] if self.vertex_count else []

    def get_input_regions(self):
        """Return the range that each box reads along each axis of its map. They are empty for a box outside the map."""
        cdef const RoiParams* params = &self.roi_params
        cdef const Box* box
        regions = []
        for i in range(params.box_count):
            box = &params.boxes[i]
            spans = [(box.begin[dim], box.end[dim]) for dim in range(3 - params.rank, 3)]
            spans = [(box.image, box.image + 1), (0, params.channel_count), *spans]
            regions.append(spans if box.column_count else [(0, 0)] * len(spans))
        return regions


cdef int read_boxes(RoiPlan plan, str name, const Tensor* rois, const Tensor* batch_indices, int threads) except -1:
    """Validate the boxes and compute their extents. Build their tables too, unless the vertices do."""
    cdef RoiParams* params = &plan.roi_params
    cdef Py_ssize_t i, k, table_bytes, total_bytes = 0, box_bytes = params.box_count * (sizeof(Box) + sizeof(Box*))
    cdef double corners[6]
    cdef double image, sample_count = 0
    cdef const RoiAxis* axis
    cdef Box* box
    plan.boxes = acquire_buffer(box_bytes, name)
    prefetch_for_write(plan.boxes.data, box_bytes)
    params.boxes = <Box*>plan.boxes.data
    params.sorted_boxes = <Box**>(params.boxes + params.box_count)
    for i in range(params.box_count):
        image = read_as_double(batch_indices, i * batch_indices.strides[0])
        if not 0 <= image < params.batch_size:
            raise ArgumentError(
                f"{name}: batch_indices, row {i}: expected an index in [0, {params.batch_size}), got {image:.15g}")
        for k in range(2 * params.rank):
            corners[k] = read_as_double(rois, i * rois.strides[0] + k * rois.strides[1])
        box = &params.boxes[i]
        box.index, box.image = i, <Py_ssize_t>image
        box.level = select_level(params, corners) if params.level_count > 1 else 0
        table_bytes = compute_roi_axes(&params.sampling, box, corners)
        if table_bytes < 0:
            values = [corners[k] for k in range(2 * params.rank)]
            raise ArgumentError(f"{name}: rois, row {i}: expected a box that is finite, once scaled too, got {values}")
        if params.builds_tables_lazily:
            compute_roi_bounds(&params.sampling, box)
            params.lazy_table_bytes = max(params.lazy_table_bytes, table_bytes)
            continue
        box.table_memory = <char*>total_bytes  # an offset, until the tables are allocated
        total_bytes += table_bytes
        if total_bytes >> 40:
            check_memory(f"{name}: the tables of the boxes", total_bytes)
        for k in range(3 - params.rank, 3):
            axis = &box.axes[k]
            sample_count += count_valid_bins(axis) * min(axis.sample_count, axis.max_tap_count + 1.0)
    if params.builds_tables_lazily or not params.channel_count:
        return 0
    plan.tables = acquire_buffer(total_bytes, name)
    if not 0 < params.sampling.sampling_ratio <= 2:  # `build_taps_fast` does not apply
        sample_count *= 8
    cdef int tile_count = min(threads, params.box_count, 1 + <Py_ssize_t>(sample_count / MIN_SAMPLES_PER_THREAD))
    if tile_count == 1:
        prefetch_for_write(plan.tables.data, total_bytes)
    for i in range(params.box_count):
        params.boxes[i].table_memory = plan.tables.data + <Py_ssize_t>params.boxes[i].table_memory
    return build_all_box_tables(params, tile_count, threads)


cdef double read_as_double(const Tensor* tensor, Py_ssize_t offset) noexcept nogil:
    """Read the element at byte `offset`. The dtype must not be a 16-bit float."""
    cdef const char* data = tensor.data + offset
    cdef DTypeCode dtype = tensor.dtype
    if dtype in (DTypeCode.FLOAT32, DTypeCode.FLOAT64):
        return (<float*>data)[0] if dtype == DTypeCode.FLOAT32 else (<double*>data)[0]
    if tensor.itemsize == 8:
        return <double>(<int64_t*>data)[0] if dtype == DTypeCode.INT64 else <double>(<uint64_t*>data)[0]
    if tensor.itemsize == 4:
        return <double>(<int32_t*>data)[0] if dtype == DTypeCode.INT32 else <double>(<uint32_t*>data)[0]
    if tensor.itemsize == 2:
        return <double>(<int16_t*>data)[0] if dtype == DTypeCode.INT16 else <double>(<uint16_t*>data)[0]
    return <double>(<int8_t*>data)[0] if dtype == DTypeCode.INT8 else <double>(<uint8_t*>data)[0]


cdef int select_level(const RoiParams* params, const double* corners) noexcept nogil:
    """Apply equation 1 of the FPN paper, in torchvision's arithmetic. Of levels with equal scales, select the first."""
    cdef float area = (<float>corners[2] - <float>corners[0]) * (<float>corners[3] - <float>corners[1])
    cdef float float32_level = <float>params.canonical_level + log2f(sqrtf(area) / <float>params.canonical_scale)
    cdef double box_size, box_level = float32_level + <float>1e-6
    cdef int level, selected = 0
    if not params.sampling.is_float32:
        box_size = sqrt((corners[2] - corners[0]) * (corners[3] - corners[1]))
        box_level = params.canonical_level + log2(box_size / params.canonical_scale) + 1e-6
    for level in range(1, params.level_count):
        if params.maps[selected].pyramid_level < params.maps[level].pyramid_level <= box_level:
            selected = level
    return selected


cdef inline void prefetch_for_write(char* memory, Py_ssize_t byte_count) noexcept:
    """Other cores still cache `memory` from the last call; one memset takes ownership faster than scattered stores."""
    memset(memory, 0, min(byte_count, 4 << 20))


cdef void run_table_vertex(const void* context, const Tensor* tensors, const Vertex* vertex, char* _) noexcept nogil:
    cdef const RoiParams* params = <const RoiParams*>context
    cdef Py_ssize_t i
    for i in range(vertex.output.begin[0], vertex.output.end[0]):
        build_box_tables(&params.sampling, &params.boxes[i])


cdef int build_all_box_tables(const RoiParams* params, int tile_count, int threads) except -1:
    cdef KernelPlan plan = KernelPlan.__new__(KernelPlan)
    cdef Vertex vertex
    cdef int tile
    memset(&vertex, 0, sizeof(Vertex))
    plan.vertex_function, plan.params = run_table_vertex, params
    for tile in range(tile_count):
        vertex.tile = tile
        vertex.output.begin[0] = vertex.output.end[0]
        vertex.output.end[0] = params.box_count * (tile + 1) // tile_count
        plan.add_vertex(&vertex)
    with nogil:
        plan.execute(NULL, NULL, threads)
    return 0


cdef const Box* load_box(const RoiParams* params, Py_ssize_t i, Py_ssize_t end, RoiScratch* scratch) noexcept nogil:
    """Return sorted box `i` with its tables, built in `scratch` if they are lazy. Prefetch the next, before `end`."""
    prefetch_tables(params, i, end)
    if not params.builds_tables_lazily:
        return params.sorted_boxes[i]
    scratch.box = params.sorted_boxes[i][0]
    scratch.box.table_memory = scratch.tables
    build_box_tables(&params.sampling, &scratch.box)
    return &scratch.box


cdef int sort_boxes(RoiParams* params, Py_ssize_t strip_width, Py_ssize_t max_height) except -1:
    """Set each box's `group`, and fill `sorted_boxes` by level, image, group and top row.

    A group is a strip of `strip_width` columns, or the whole map if that is 0. With strips, boxes of more than
    `max_height` rows and boxes outside the map form groups of their own.
    """
    cdef Py_ssize_t i, position, count = params.box_count
    cdef Buffer memory = acquire_buffer(2 * count * sizeof(SortEntry), "roialign: the order of the boxes")
    cdef SortEntry* entries = <SortEntry*>memory.data
    cdef Box* box
    for i in range(count):
        box = &params.boxes[i]
        box.group, position = 0, get_top_row(params, box)
        if strip_width and box.column_count:
            box.group = 1 + 2 * (box.begin[2] // strip_width) + (get_bottom_row(params, box) - position > max_height)
            # Left to right within a band of rows, so that much of a box's input is still cached.
            position = position // params.sort_band_height << 8 | box.begin[2] % strip_width * 256 // strip_width
        entries[i] = SortEntry(<uint64_t>box.group << 40 | <uint64_t>position, i)
    stable_sort(entries, entries + count, count)
    for i in range(count):
        box = &params.boxes[entries[i].index]
        entries[i].key = box.level * params.batch_size + box.image
    stable_sort(entries, entries + count, count)
    for i in range(count):
        params.sorted_boxes[i] = &params.boxes[entries[i].index]
    return 0


cdef RoiScratch partition_roi_scratch(const RoiParams* params, const Vertex* vertex, char* memory) noexcept nogil:
    """Return the buffers of `vertex` within `memory`. `vertex.cached_row_count` is the row cache's capacity."""
    cdef const Region* region = &vertex.output if params.is_backward else &vertex.input
    cdef const Py_ssize_t* shape = &params.maps[vertex.level].shape[0]
    cdef Py_ssize_t row_count = max(0, get_end_row(params, region, shape[1]) - get_first_row(params, region, shape[1]))
    cdef Py_ssize_t pixel_bytes = params.accumulator_bytes, lane_count = params.kernels.lane_count
    cdef Py_ssize_t row_bytes = get_column_count(params, region) * pixel_bytes, slot_count = vertex.cached_row_count
    cdef Py_ssize_t padding_bytes = lane_count * params.vector_bytes, buffer_bytes = params.buffer_bytes + padding_bytes
    cdef char* arena = memory
    cdef RoiScratch scratch
    scratch.column_sums = allocate_from_arena(&arena, max(buffer_bytes, params.max_column_count * pixel_bytes))
    scratch.tables = allocate_from_arena(&arena, params.lazy_table_bytes)
    if params.is_planar and params.is_backward:
        scratch.sums = allocate_from_arena(&arena, row_count * row_bytes)
    elif params.is_planar:
        scratch.row_cache = allocate_from_arena(&arena, compute_transpose_bytes(
            lane_count, params.kernels.itemsize, params.max_width, params.bin_counts[2],
            params.channel_count if params.channels_last else 1))
    else:
        scratch.bin_buffer = allocate_from_arena(&arena, buffer_bytes)
        scratch.aux_buffer = allocate_from_arena(&arena, buffer_bytes)
        if params.is_backward:
            scratch.sums = allocate_from_arena(&arena, row_count * row_bytes + padding_bytes)
            scratch.flushed_sums = allocate_from_arena(&arena, row_count * row_bytes)
            scratch.dirty_ranges = allocate_from_arena(&arena, row_count * sizeof(DirtyRange))
            row_count = shape[0] * shape[1]  # the max modes may read any row of the map
        elif params.streams_output:
            scratch.stream_buffer = allocate_from_arena(&arena, buffer_bytes)
        scratch.row_cache = allocate_from_arena(&arena, slot_count * row_bytes)
        scratch.cached_rows = <char**>allocate_from_arena(&arena, row_count * sizeof(char*) if slot_count else 0)
        scratch.slot_rows = <int*>allocate_from_arena(&arena, slot_count * sizeof(int))
    scratch.total_bytes = arena - memory
    return scratch
