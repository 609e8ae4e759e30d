"""Plans RoiAlign and its gradient. A vertex processes a range of the channels of one map."""

from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.constants cimport DTypeCode, RoiMode
from migx.geometry.roi_table cimport MAX_LIVE_ROWS, Box, RoiMap, get_end_tap
from migx.geometry.taps cimport Taps, slice_taps
from migx.kernels.roi.boxes cimport (
    MAX_PLANAR_CHANNELS, RoiParams, RoiPlan, RoiPlanFactory, RoiScratch, estimate_box_cycles, get_bottom_row,
    get_column_count, get_end_row, get_first_row, get_tensor_axis, get_top_row, load_box, partition_roi_scratch,
    sort_boxes,
)
from migx.kernels.runtime.buffer_pool cimport Buffer, acquire_buffer
from migx.kernels.runtime.executor cimport Region, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport Partitioner, create_partitioner, select_tile
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor, prefetch
from migx.kernels.separable.kernel_api cimport (
    AxisReduction, AxisView, KernelTable, LoadFormat, PermuteTable, compute_transpose_bytes,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

from migx.kernels.runtime.isa import load_function

include "ukernels/forward_planar.pxi"

cdef enum:
    TYPICAL_BOX_HEIGHT = 32  # on a pyramid level; this many rows of a strip fit in a tile
    TRANSPOSE_CYCLES = 5  # per pixel
    PIXEL_CYCLES = 6  # to clear, transpose and store one gradient pixel


cdef str select_kernel(const RoiParams* params):
    cdef bint is_average = params.mode == RoiMode.AVERAGE, is_float32 = params.kernels.itemsize == 4
    if params.is_backward and is_average and is_float32 and params.channel_count <= MAX_PLANAR_CHANNELS:  # 1.7x
        return "backward_planar"
    if params.is_backward:
        return "backward"
    if is_average and params.rank == 2 and params.channel_count <= max(3, params.kernels.lane_count // 3):  # 2.3x
        return "planar"
    return "channels_last" if params.channels_last else "row_cache"


cdef class RoiForwardPlanFactory(RoiPlanFactory):
    """Its tensors are the maps, rois, batch_indices and the output. A vertex computes a range of the boxes."""

    def __init__(self, name, attributes, maps, rois, compute_dtype, device, bint streams_output):
        RoiPlanFactory.__init__(self, name, attributes, maps, rois, compute_dtype, device)
        cdef RoiParams* params = &self.template
        params.map_tensor, params.roi_tensor, params.pooled_tensor = 0, params.level_count, params.level_count + 2
        params.streams_output = streams_output
        params.builds_tables_lazily = params.channels_last or params.channel_count <= params.kernels.lane_count
        self.kernel_name = select_kernel(params)
        params.is_planar = self.kernel_name == "planar"
        if params.is_planar:
            self.vertex_function = run_planar
        else:
            self.vertex_function = <VertexKernel><size_t>load_function("roi.align", "forward", compute_dtype)

    cdef int add_vertices(self, RoiPlan plan) except -1:
        cdef ForwardPlanner planner = ForwardPlanner.__new__(ForwardPlanner)
        planner.plan, planner.params, planner.tile_bytes = plan, &plan.roi_params, self.tile_bytes
        return planner.partition_boxes(self.tile_count)


cdef class ForwardPlanner:
    cdef RoiPlan plan
    cdef RoiParams* params
    cdef Py_ssize_t tile_bytes
    cdef bint uses_row_cache
    cdef Partitioner partitioner
    cdef double* cycle_sums  # exclusive prefix sums over the sorted boxes, for one vector of channels
    cdef bint* shares_cache  # at a group's first box: whether its boxes share the transposed rows
    cdef Vertex vertex
    cdef Py_ssize_t max_height  # of the boxes of `vertex`

    cdef int partition_boxes(self, Py_ssize_t tile_count) except -1:
        cdef RoiParams* params = self.params
        cdef Py_ssize_t lane_count = params.kernels.lane_count, channel_count = params.channel_count
        cdef Py_ssize_t box_count = params.box_count, first = 0, end, i, channel, map_width = 1
        cdef Buffer memory = acquire_buffer((box_count + 1) * (sizeof(double) + sizeof(bint)), "roialign: the plan")
        self.cycle_sums = <double*>memory.data
        self.shares_cache = <bint*>(self.cycle_sums + box_count + 1)
        self.uses_row_cache = not (params.channels_last or params.is_planar)
        if params.is_planar:
            params.buffer_bytes = compute_planar_buffer_bytes(params)
        for i in range(params.level_count):
            map_width = max(map_width, params.maps[i].shape[2])
        cdef Py_ssize_t cache_bytes = self.tile_bytes - 4 * (params.buffer_bytes + lane_count * params.vector_bytes)
        cdef Py_ssize_t pixel_count = max(0, cache_bytes) // params.vector_bytes, strip_width = map_width
        if not params.is_planar:
            strip_width = max(pixel_count // TYPICAL_BOX_HEIGHT, 8 * TYPICAL_BOX_HEIGHT)
        sort_boxes(params, strip_width, max(TYPICAL_BOX_HEIGHT, pixel_count // min(strip_width, map_width)))
        self.cycle_sums[0] = 0
        while first < box_count:
            end = find_group_end(params, first)
            self.estimate_group_cycles(first, end)
            first = end
        cdef double total_cycles = self.cycle_sums[box_count] * ceil_div(channel_count, lane_count)
        self.partitioner, first = create_partitioner(total_cycles, tile_count), 0
        while first < box_count:
            end = find_group_end(params, first)
            if not self.uses_row_cache:
                self.assign_boxes(first, end, 0, channel_count)
            elif self.shares_cache[first]:
                for channel from 0 <= channel < channel_count by lane_count:
                    self.assign_boxes(first, end, channel, min(channel_count, channel + lane_count))
            else:
                for i in range(first, end):
                    self.assign_boxes(i, i + 1, 0, channel_count)
            first = end
        return 0

    cdef void estimate_group_cycles(self, Py_ssize_t first, Py_ssize_t end) noexcept:
        """Set `cycle_sums` and `shares_cache`. Transposing the bounding region is faster where the boxes overlap."""
        cdef const RoiParams* params = self.params
        cdef double box_pixel_count = 0, region_pixel_count = 0, cycles
        cdef Py_ssize_t i, axis
        if self.uses_row_cache:
            self.init_vertex(first, end)
            region_pixel_count = 1
            for axis in range(2, params.rank + 2):
                region_pixel_count *= self.vertex.input.end[axis] - self.vertex.input.begin[axis]
            for i in range(first, end):
                box_pixel_count += count_transposed_pixels(params, params.sorted_boxes[i])
        self.shares_cache[first] = region_pixel_count <= 1.5 * box_pixel_count
        for i in range(first, end):
            cycles = estimate_box_cycles(params.sorted_boxes[i])
            if params.is_planar:
                cycles = 300 + cycles * params.channel_count / params.kernels.lane_count
            elif self.shares_cache[first]:
                cycles += TRANSPOSE_CYCLES * (region_pixel_count / (end - first))
            else:
                cycles += TRANSPOSE_CYCLES * count_transposed_pixels(params, params.sorted_boxes[i])
            self.cycle_sums[i + 1] = self.cycle_sums[i] + cycles

    cdef void init_vertex(self, Py_ssize_t first, Py_ssize_t end) noexcept:
        """Initialize `vertex` for the boxes from `first` to `end`, with their bounding region as its input."""
        cdef const RoiParams* params = self.params
        cdef const Box* box = params.sorted_boxes[first]
        cdef Vertex* vertex = &self.vertex
        cdef Py_ssize_t i, axis
        cdef bint is_empty = True
        cdef int dim
        if vertex.output.begin[0] == first and vertex.output.end[0] == end:
            return
        memset(vertex, 0, sizeof(Vertex))
        vertex.output.begin[0], vertex.output.end[0], vertex.level = first, end, box.level
        vertex.input.begin[0], vertex.input.end[0] = box.image, box.image + 1
        self.max_height = 0
        for i in range(first, end):
            box = params.sorted_boxes[i]
            if not box.column_count:
                continue
            for dim in range(3 - params.rank, 3):
                axis = get_tensor_axis(params, dim)
                vertex.input.begin[axis] = box.begin[dim] if is_empty else min(vertex.input.begin[axis], box.begin[dim])
                vertex.input.end[axis] = max(vertex.input.end[axis], box.end[dim])
            self.max_height = max(self.max_height, get_bottom_row(params, box) - get_top_row(params, box))
            is_empty = False

    cdef int assign_boxes(self, Py_ssize_t first, Py_ssize_t end, Py_ssize_t channel, Py_ssize_t end_channel) except -1:
        """Add vertices for the boxes from `first` to `end`, starting a new one whenever a tile's budget is used up."""
        cdef const Partitioner* partitioner = &self.partitioner
        cdef const double* sums = self.cycle_sums
        cdef Py_ssize_t lane_count = self.params.kernels.lane_count, i, stop, part_count, low, high
        cdef Py_ssize_t vector_count = ceil_div(end_channel - channel, lane_count)
        cdef Py_ssize_t bin_count = self.params.bin_counts[3 - self.params.rank]
        cdef double cycles, budget
        while first < end:
            cycles = (sums[first + 1] - sums[first]) * vector_count
            budget = (select_tile(partitioner, cycles) + 1) * partitioner.cycles_per_tile - partitioner.assigned_cycles
            stop = end if (sums[end] - sums[first]) * vector_count <= budget + 1 else first + 1
            while stop < end and ((sums[stop] + sums[stop + 1]) / 2 - sums[first]) * vector_count <= budget:
                stop += 1
            part_count = 1
            if partitioner.tile_count > 1 and cycles > partitioner.cycles_per_tile / 4:  # split an expensive box
                stop, part_count = first + 1, 2 + <Py_ssize_t>(4 * cycles / partitioner.cycles_per_tile) // 2 * 2
            self.init_vertex(first, stop)
            cycles = (sums[stop] - sums[first]) * vector_count
            if vector_count >= part_count and not self.params.is_planar:  # by channels
                for i in range(part_count):
                    low = channel + vector_count * i // part_count * lane_count
                    high = min(end_channel, channel + vector_count * (i + 1) // part_count * lane_count)
                    self.emit_vertex(low, high, 0, bin_count, cycles / part_count)
            else:  # by bins
                part_count = min(part_count, bin_count)
                for i in range(part_count):
                    low, high = bin_count * i // part_count, bin_count * (i + 1) // part_count
                    self.emit_vertex(channel, end_channel, low, high, cycles / part_count)
            first = stop
        return 0

    cdef int emit_vertex(
        self, Py_ssize_t channel, Py_ssize_t end_channel, Py_ssize_t first_bin, Py_ssize_t end_bin, double cycles,
    ) except -1:
        """Add `vertex` to the plan. `first_bin` and `end_bin` are along the first spatial axis."""
        cdef Vertex* vertex = &self.vertex
        cdef int dim
        vertex.output.begin[1] = vertex.input.begin[1] = channel
        vertex.output.end[1] = vertex.input.end[1] = end_channel
        for dim in range(3 - self.params.rank, 3):
            vertex.output.end[get_tensor_axis(self.params, dim)] = self.params.bin_counts[dim]
        vertex.output.begin[2], vertex.output.end[2] = first_bin, end_bin
        vertex.cached_row_count = self.compute_cache_capacity() if self.uses_row_cache and self.max_height else 0
        vertex.scratch = partition_roi_scratch(self.params, vertex, NULL).total_bytes
        vertex.tile, vertex.cost = select_tile(&self.partitioner, cycles), <Py_ssize_t>cycles
        self.partitioner.assigned_cycles += cycles
        return self.plan.add_vertex(vertex)

    cdef Py_ssize_t compute_cache_capacity(self) noexcept:
        cdef const RoiParams* params = self.params
        cdef const Region* region = &self.vertex.input
        cdef Py_ssize_t height = params.maps[self.vertex.level].shape[1]
        cdef Py_ssize_t row_count = get_end_row(params, region, height) - get_first_row(params, region, height)
        cdef Py_ssize_t capacity = self.tile_bytes // (2 * get_column_count(params, region) * params.vector_bytes)
        if self.vertex.output.end[0] - self.vertex.output.begin[0] > 1:
            capacity = max(capacity, self.max_height + params.sort_band_height)
        elif params.rank == 2:  # a single 2-D box reuses only its last few rows
            capacity = 0
        return min(max(capacity, MAX_LIVE_ROWS + 2), row_count)


cdef Py_ssize_t find_group_end(const RoiParams* params, Py_ssize_t first) noexcept:
    cdef Box** boxes = params.sorted_boxes
    cdef Py_ssize_t end = first + 1
    while (
        end < params.box_count and boxes[end].group == boxes[first].group
        and boxes[end].image == boxes[first].image and boxes[end].level == boxes[first].level
    ):
        end += 1
    return end


cdef double count_transposed_pixels(const RoiParams* params, const Box* box) noexcept:
    """Count the pixels that `box` transposes if it does not share the row cache."""
    cdef Py_ssize_t row_count = min(box.row_tap_count, (box.end[0] - box.begin[0]) * (box.end[1] - box.begin[1]))
    cdef Py_ssize_t lane_count = params.kernels.lane_count
    return <double>row_count * lane_count * min(ceil_div(box.end[2] - box.begin[2], lane_count), box.column_count)


cdef class RoiBackwardPlanFactory(RoiPlanFactory):
    """Its tensors are dy, rois, batch_indices, the maps and their gradients. A vertex writes a band of rows."""

    def __init__(self, name, attributes, maps, rois, compute_dtype, device, bint dy_channels_last):
        RoiPlanFactory.__init__(self, name, attributes, maps, rois, compute_dtype, device)
        cdef RoiParams* params = &self.template
        params.pooled_tensor, params.roi_tensor = 0, 1
        params.map_tensor, params.gradient_tensor = 3, 3 + params.level_count
        params.is_backward, params.pooled_channels_last = True, dy_channels_last
        self.kernel_name = select_kernel(params)
        params.is_planar = self.kernel_name == "backward_planar"
        self.vertex_function = <VertexKernel><size_t>load_function("roi.align", self.kernel_name, compute_dtype)

    cdef int add_vertices(self, RoiPlan plan) except -1:
        cdef const RoiParams* params = &plan.roi_params
        cdef Box** boxes = params.sorted_boxes
        cdef Py_ssize_t i, level, image, first, end = 0
        cdef double cycles = 0
        sort_boxes(&plan.roi_params, 0, 0)  # this is the summation order, so it must not depend on the device
        for i in range(params.box_count):
            cycles += estimate_box_cycles(&params.boxes[i]) if params.boxes[i].column_count else 0
        for level in range(params.level_count):
            cycles += <double>PIXEL_CYCLES * params.batch_size * count_map_pixels(&params.maps[level])
        cycles *= ceil_div(params.channel_count, params.kernels.lane_count)
        cdef Partitioner partitioner = create_partitioner(cycles, self.tile_count)
        for level in range(params.level_count):
            for image in range(params.batch_size):
                first = end
                while end < params.box_count and boxes[end].level == level and boxes[end].image == image:
                    end += 1
                if count_map_pixels(&params.maps[level]):
                    add_map_vertices(plan, &partitioner, self.tile_bytes, level, image, first, end)
        return 0


cdef inline Py_ssize_t count_map_pixels(const RoiMap* map) noexcept:
    return map.shape[0] * map.shape[1] * map.shape[2]


cdef int add_map_vertices(
    RoiPlan plan, Partitioner* partitioner, Py_ssize_t tile_bytes, Py_ssize_t level, Py_ssize_t image,
    Py_ssize_t first_box, Py_ssize_t end_box,
) except -1:
    cdef const RoiParams* params = &plan.roi_params
    cdef const Py_ssize_t* shape = &params.maps[level].shape[0]
    cdef Py_ssize_t depth = shape[0], height = shape[1], row_bytes = shape[2] * params.accumulator_bytes
    cdef Py_ssize_t plane_count = params.batch_size * ceil_div(params.channel_count, params.kernels.lane_count)
    cdef Py_ssize_t i, j, band_height = max(1, tile_bytes * 2 // 5 // row_bytes)
    if partitioner.tile_count > 1:
        band_height = min(band_height, ceil_div(depth * height, ceil_div(4 * partitioner.tile_count, plane_count)))
    # A band is whole slices or part of one slice, so that its rows are consecutive.
    cdef Py_ssize_t z_count = ceil_div(depth, max(1, band_height // height)), y_count = ceil_div(height, band_height)
    cdef Vertex vertex
    cdef int dim
    memset(&vertex, 0, sizeof(Vertex))
    vertex.level, vertex.output.begin[0], vertex.output.end[0] = level, image, image + 1
    vertex.input.begin[0] = vertex.input.end[0] = first_box
    for dim in range(3 - params.rank, 3):
        vertex.output.end[get_tensor_axis(params, dim)] = shape[dim]
        vertex.input.end[get_tensor_axis(params, dim)] = params.bin_counts[dim]
    for i in range(z_count):
        if params.rank == 3:
            vertex.output.begin[2], vertex.output.end[2] = depth * i // z_count, depth * (i + 1) // z_count
        for j in range(y_count):
            vertex.output.begin[params.rank] = height * j // y_count
            vertex.output.end[params.rank] = height * (j + 1) // y_count
            add_band_vertices(plan, partitioner, &vertex, end_box, 4 * tile_bytes // row_bytes)
    return 0


cdef int add_band_vertices(
    RoiPlan plan, Partitioner* partitioner, Vertex* vertex, Py_ssize_t end_box, Py_ssize_t max_cached_rows,
) except -1:
    """On entry, `vertex.input` holds the range of boxes that intersect the previous band."""
    cdef const RoiParams* params = &plan.roi_params
    cdef const Py_ssize_t* shape = &params.maps[vertex.level].shape[0]
    cdef Py_ssize_t top = get_first_row(params, &vertex.output, shape[1])
    cdef Py_ssize_t bottom = get_end_row(params, &vertex.output, shape[1])
    cdef Py_ssize_t first = vertex.input.begin[0], end = vertex.input.end[0]
    cdef Py_ssize_t i, box_top, box_bottom, overlap, max_height = 0, channel = 0
    cdef double cycles = <double>PIXEL_CYCLES * (bottom - top) * shape[2]
    cdef Box** boxes = params.sorted_boxes
    while end < end_box and get_top_row(params, boxes[end]) < bottom:
        end += 1
    while first < end and get_bottom_row(params, boxes[first]) <= top:
        first += 1
    vertex.input.begin[0], vertex.input.end[0] = first, end
    for i in range(first, end):
        box_top, box_bottom = get_top_row(params, boxes[i]), get_bottom_row(params, boxes[i])
        overlap = min(bottom, box_bottom) - max(top, box_top)
        if overlap > 0:
            cycles += estimate_box_cycles(boxes[i]) * overlap / (box_bottom - box_top)
            max_height = max(max_height, box_bottom - box_top)
    if params.mode != RoiMode.AVERAGE and not params.channels_last:
        vertex.cached_row_count = max(MAX_LIVE_ROWS, min(max_height + 1, max_cached_rows))
    vertex.scratch = partition_roi_scratch(params, vertex, NULL).total_bytes
    while channel < params.channel_count:
        vertex.output.begin[1] = vertex.input.begin[1] = channel
        vertex.tile, vertex.cost = select_tile(partitioner, cycles), 0
        while channel < params.channel_count and select_tile(partitioner, cycles) == vertex.tile:
            channel = min(params.channel_count, channel + params.kernels.lane_count)
            vertex.cost += <Py_ssize_t>cycles
            partitioner.assigned_cycles += cycles
        vertex.output.end[1] = vertex.input.end[1] = channel
        plan.add_vertex(vertex)
    return 0
