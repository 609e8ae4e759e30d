"""Validates the boxes of a call, and partitions it by boxes or bands of rows, and by channels."""

cimport cython
from libc.math cimport ceil, fabs, round
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from migx.arithmetic cimport ceil_div
from migx.arrays cimport Layout
from migx.geometry.angles cimport compute_rotation
from migx.geometry.axis_table cimport Span
from migx.kernels.regions.params cimport MAX_VECTORS, RegionBox, RegionKind, RegionParams, count_staged_bytes
from migx.kernels.runtime.buffer_pool cimport Buffer, acquire_buffer
from migx.kernels.runtime.executor cimport KernelPlan, Region, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport Partitioner, compute_task_cycles, create_partitioner, select_tile, set_part
from migx.kernels.runtime.sort cimport SortEntry, stable_sort
from migx.kernels.runtime.tensor cimport Tensor

from migx.dtypes import get_accumulator_dtype
from migx.errors import ArgumentError, LimitError
from migx.kernels.runtime.isa import load_ukernels
from migx.machine import get_memory_bytes

KINDS = ("maximum", "rotated", "position_sensitive")  # in the order of RegionKind

cdef double MIN_SHARING_GAIN = 1.25  # a shared map is as large as the input, and is not in a core's cache

cdef enum:
    MAX_SHARING_GROWTH = 4  # of a large map, whose channels are widened and padded
    STRIP_WIDTH = 256  # boxes are sorted by strip, so that the rectangle of a group stays compact on a wide map
    MAX_CACHED_BYTES = 32 << 20  # a larger shared map is written to memory and read back
    MAX_BOX_SAMPLES = 1 << 28
    PACKING_CYCLES = 4  # per vector
    UNPACKED_SLOWDOWN = 4  # of samples that are read in place
    TASKS_PER_TILE = 2  # more would pack the same rows more often


@cython.final
cdef class RegionPlan(KernelPlan):
    """The plan for one list of boxes."""

    cdef RegionParams region_params
    cdef Buffer boxes, shared_map
    cdef KernelPlan packing  # fills `shared_map`, if there is one
    cdef Py_ssize_t box_count
    cdef Partitioner partitioner

    def describe_kernel(self):
        return KINDS[<int>self.region_params.kind] + (" after packing" if self.packing is not None else "")

    def restrict_to_vertex(self, Py_ssize_t index):
        cdef KernelPlan restricted = KernelPlan.restrict_to_vertex(self, index)
        cdef RegionPlan plan = RegionPlan.__new__(RegionPlan)
        plan.vertex_function, plan.params, plan.packing = self.vertex_function, self.params, self.packing
        plan.add_vertex(restricted.vertices)
        return plan

    cdef void execute(self, const Tensor* tensors, char* scratch, int thread_count) noexcept nogil:
        if self.packing is not None:
            self.packing.execute(tensors, scratch, thread_count)
        KernelPlan.execute(self, tensors, scratch, thread_count)

    def get_row_order(self):
        return [self.region_params.boxes[i].index for i in range(self.box_count)]

    cdef int add_task(self, Vertex* vertex, double cycles) except -1:
        vertex.tile, vertex.cost = select_tile(&self.partitioner, cycles), <Py_ssize_t>cycles
        self.partitioner.assigned_cycles += cycles
        return self.add_vertex(vertex)


@cython.final
cdef class RegionPlanFactory(KernelPlan):
    cdef RegionParams template
    cdef VertexKernel packing_function
    cdef str name
    cdef Py_ssize_t image_count, box_count, channel_count, pass_count, sampling_ratio
    cdef Py_ssize_t tile_count, tile_bytes, vector_bytes, pixel_bytes, group_size
    cdef double scale, sharing_slowdown
    cdef bint is_backward, can_share_map, aligned, clockwise

    def __init__(
        self, str name, str kind, inputs, bin_counts, double spatial_scale, device, *, Py_ssize_t sampling_ratio=0,
        bint aligned=True, bint clockwise=False, bint with_indices=False, bint ignores_nan=False,
    ):
        """`inputs` are the map, rois and batch_indices; for a gradient dy, those two, the map, and maybe indices."""
        cdef RegionParams* params = &self.template
        cdef Layout x = inputs[3 if len(inputs) > 3 else 0], rois = inputs[1]
        self.name, self.scale, self.is_backward = name, spatial_scale, len(inputs) > 3
        self.sampling_ratio, self.aligned, self.clockwise = sampling_ratio, aligned, clockwise
        self.tile_count, self.tile_bytes, self.box_count = device.tiles, device.tile_bytes, rois.axes.shape[0]
        params.kind, params.bin_counts, params.output_tensor = KINDS.index(kind), bin_counts, len(inputs)
        params.with_indices, params.ignores_nan = with_indices, ignores_nan
        params.has_float32_boxes = rois.axes.itemsize == 4
        self.image_count, self.channel_count, params.height, params.width = x.shape
        self.pass_count = bin_counts[0] * bin_counts[1] if params.kind == RegionKind.POSITION_SENSITIVE else 1
        self.channel_count //= self.pass_count
        compute_dtype = get_accumulator_dtype(x.dtype)
        ukernels = load_ukernels("regions.box", compute_dtype)
        self.vertex_function = <VertexKernel><size_t>ukernels.functions["backward" if self.is_backward else "forward"]
        self.packing_function = <VertexKernel><size_t>ukernels.functions["packing"]
        cdef Py_ssize_t lane_count = ukernels.vector_bytes // compute_dtype.itemsize
        params.vector_count = 1 if self.channel_count <= lane_count else 2 if (
            self.channel_count <= 2 * lane_count) else MAX_VECTORS
        params.broadcasts_channels = x.dtype == compute_dtype and (
            self.channel_count <= MAX_VECTORS or self.pass_count * x.axes.strides[1] != x.axes.itemsize)
        self.group_size = params.vector_count * lane_count
        params.group_count = ceil_div(self.channel_count, self.group_size)
        self.vector_bytes, self.pixel_bytes = ukernels.vector_bytes, params.vector_count * ukernels.vector_bytes
        cdef double map_bytes = <double>self.image_count * params.group_count * self.pixel_bytes
        map_bytes *= <double>params.height * params.width
        self.sharing_slowdown = 2 if map_bytes > MAX_CACHED_BYTES else 1
        self.can_share_map = params.kind != RegionKind.POSITION_SENSITIVE and map_bytes <= min(
            <double>get_memory_bytes() / 16, MAX_SHARING_GROWTH * <double>x.count_bytes() + MAX_CACHED_BYTES)

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int thread_count):
        cdef RegionPlan plan = RegionPlan.__new__(RegionPlan)
        cdef Py_ssize_t i, position, count = self.box_count
        plan.boxes = acquire_buffer(2 * count * (sizeof(RegionBox) + sizeof(SortEntry)), self.name)
        plan.box_count = count
        cdef RegionBox* boxes = <RegionBox*>plan.boxes.data
        cdef SortEntry* entries = <SortEntry*>(boxes + 2 * count)
        for i in range(count):
            self.read_box(tensors, i, boxes + count + i)
            box = &boxes[count + i]
            position = box.columns.begin // STRIP_WIDTH * self.template.height + box.rows.begin
            entries[i] = SortEntry(<uint64_t>box.image << 32 | <uint64_t>position, i)
        stable_sort(entries, entries + count, count)
        for i in range(count):
            boxes[i] = boxes[count + entries[i].index]
        plan.region_params, plan.vertex_function, plan.params = self.template, self.vertex_function, &plan.region_params
        plan.region_params.boxes = boxes
        if self.channel_count and self.is_backward:
            self.add_bands(plan)
        elif self.channel_count:
            self.add_box_groups(plan)
        return plan

    cdef inline double round_like_boxes(self, double x) noexcept:
        return <float>x if self.template.has_float32_boxes else x

    cdef int read_box(self, const Tensor* tensors, Py_ssize_t row, RegionBox* box) except -1:
        """Sizes, which decide bins and sample counts, are rounded as in the arithmetic of the boxes' dtype."""
        cdef const RegionParams* params = &self.template
        cdef bint is_rotated = params.kind == RegionKind.ROTATED, is_valid = True
        cdef double[5] values, scaled
        cdef double[2] sizes
        cdef double sample_count = 1
        cdef int k, axis
        box.index, box.image = row, (<const int64_t*>(tensors[2].data + row * tensors[2].strides[0]))[0]
        if not 0 <= box.image < self.image_count:
            raise ArgumentError(
                f"{self.name}: batch_indices, row {row}: expected an index in [0, {self.image_count}), got {box.image}")
        for k in range(4 + is_rotated):
            address = tensors[1].data + row * tensors[1].strides[0] + k * tensors[1].strides[1]
            values[k] = (<const float*>address)[0] if params.has_float32_boxes else (<const double*>address)[0]
            scaled[k] = self.round_like_boxes(values[k] * (self.round_like_boxes(self.scale) if k < 4 else 1))
            is_valid &= fabs(scaled[k]) < 1e12
        if not is_valid:
            raise ArgumentError(
                f"{self.name}: rois, row {row}: expected finite values below 1e12, once scaled too, "
                f"got {[values[k] for k in range(4 + is_rotated)]}")
        box.cosine, box.sine = compute_rotation(0 if not is_rotated else -scaled[4] if self.clockwise else scaled[4])
        for axis in range(2):
            start, end = scaled[1 - axis], scaled[3 - axis]
            if params.kind == RegionKind.MAXIMUM:
                box.origin[axis], sizes[axis] = round(start), max(round(end) - round(start) + 1, 1)
            elif is_rotated:
                box.origin[axis], sizes[axis] = start - 0.5 * self.aligned, end if self.aligned else max(end, 1)
            else:
                box.origin[axis] = self.round_like_boxes(start - 0.5)
                sizes[axis] = self.round_like_boxes(self.round_like_boxes(end - 0.5) - box.origin[axis])
            box.bin_size[axis] = self.round_like_boxes(sizes[axis] / params.bin_counts[axis])
            box.sample_counts[axis] = self.sampling_ratio if self.sampling_ratio > 0 else max(
                <Py_ssize_t>ceil(box.bin_size[axis]), 0)
            box.steps[axis] = box.bin_size[axis] / max(box.sample_counts[axis], 1)
            sample_count *= <double>max(box.sample_counts[axis], 1) * params.bin_counts[axis]
        if sample_count > MAX_BOX_SAMPLES and params.kind != RegionKind.MAXIMUM:
            raise LimitError(
                f"{self.name}: rois, row {row}: expected at most {MAX_BOX_SAMPLES} samples, got {sample_count:.0f}; "
                "a sampling_ratio above 0 sets the samples on each side of a bin")
        box.sample_weight = params.bin_counts[0] * params.bin_counts[1] / sample_count
        if is_rotated:  # from the center to the first corner
            box.origin[0] -= (sizes[0] * box.cosine - sizes[1] * box.sine) / 2
            box.origin[1] -= (sizes[0] * box.sine + sizes[1] * box.cosine) / 2
        box.rows = bound_positions(box.origin[0], sizes[0] * box.cosine, -sizes[1] * box.sine, params.height)
        box.columns = bound_positions(box.origin[1], sizes[1] * box.cosine, sizes[0] * box.sine, params.width)
        return 0

    cdef double estimate_box_cycles(self, const RegionBox* box) noexcept:
        """Estimate the cycles for one group of channels."""
        cdef const RegionParams* params = &self.template
        cdef double tap_count = 5.0 * box.sample_counts[0] * box.sample_counts[1]
        if params.kind == RegionKind.MAXIMUM:
            tap_count = min(box.bin_size[0] + 1, params.height) * min(box.bin_size[1] + 1, params.width)
        return params.bin_counts[0] * params.bin_counts[1] * (tap_count + 6) * (params.vector_count + 1)

    cdef int add_box_groups(self, RegionPlan plan) except -1:
        """Partition by channels and passes first, and only then by boxes, whose rectangles overlap."""
        cdef const RegionBox* boxes = plan.region_params.boxes
        cdef Py_ssize_t i, part, first = 0, group_count = self.template.group_count
        cdef Py_ssize_t column_count = self.template.bin_counts[1]
        cdef double cycles = 0
        cdef Buffer memory = acquire_buffer(self.box_count * sizeof(Vertex), self.name)
        cdef Vertex* groups = <Vertex*>memory.data
        cdef Vertex* end = groups
        for i in range(self.box_count):
            cycles += self.estimate_box_cycles(&boxes[i])
        cdef Py_ssize_t tile_count = create_partitioner(cycles * group_count, self.tile_count).tile_count
        cdef Py_ssize_t task_count = TASKS_PER_TILE * (tile_count - 1) + 1, part_count = self.pass_count
        if tile_count == 1:
            part_count = 1
        elif part_count > 1 and group_count * self.template.bin_counts[0] >= task_count:
            part_count = self.template.bin_counts[0]  # whole rows of bins, which are stored together
        cdef double max_cycles = cycles / ceil_div(task_count, group_count * part_count)
        cdef double box_cycles = cycles, map_cycles = self.count_map_cycles() * self.sharing_slowdown
        cycles = 0
        while first < self.box_count:
            end[0] = self.create_box_group(boxes, first, max_cycles)
            first, cycles, end = end.output.end[0], cycles + end.cost, end + 1
        if self.can_share_map and cycles > MIN_SHARING_GAIN * (box_cycles + map_cycles):
            self.add_packing(plan)
            return self.add_shared_groups(plan, box_cycles)
        plan.partitioner = create_partitioner(cycles * group_count, self.tile_count)
        for i in range(end - groups):
            cycles = <double>groups[i].cost / part_count
            for part in range(part_count):
                if 1 < part_count < self.pass_count:
                    groups[i].output.begin[2], groups[i].output.end[2] = part, part + 1
                elif part_count > 1:
                    groups[i].output.begin[2], groups[i].output.end[2] = part // column_count, part // column_count + 1
                    groups[i].output.begin[3], groups[i].output.end[3] = part % column_count, part % column_count + 1
                self.add_channel_tasks(plan, &groups[i], &groups[i].output, &groups[i].input, cycles)
        return 0

    cdef int add_packing(self, RegionPlan plan) except -1:
        """Add the step that packs the whole map, in bands of rows."""
        cdef RegionParams* params = &plan.region_params
        cdef Py_ssize_t i, plane, plane_count = self.image_count * params.group_count
        cdef double cycles = self.count_map_cycles() * params.group_count
        cdef Py_ssize_t tile_count = create_partitioner(cycles, self.tile_count).tile_count
        cdef Py_ssize_t band_count = min(ceil_div(TASKS_PER_TILE * tile_count, plane_count), params.height)
        cdef Vertex vertex
        plan.shared_map = acquire_buffer(plane_count * params.height * params.width * self.pixel_bytes, self.name)
        params.shared_map, plan.packing = plan.shared_map.data, KernelPlan()
        plan.packing.vertex_function, plan.packing.params = self.packing_function, params
        memset(&vertex, 0, sizeof(Vertex))
        for i in range(plane_count * band_count):
            plane, vertex.tile = i // band_count, i * tile_count // (plane_count * band_count)
            vertex.input.begin[0] = plane // params.group_count
            vertex.input.begin[1] = plane % params.group_count * self.group_size
            vertex.input.end[1] = min(vertex.input.begin[1] + self.group_size, self.channel_count)
            set_part(&vertex.input, 2, params.height, i % band_count, band_count)
            plan.packing.add_vertex(&vertex)
        return 0

    cdef int add_shared_groups(self, RegionPlan plan, double total_cycles) except -1:
        """Partition the boxes on a shared map, where a small task repeats no work."""
        cdef const RegionParams* params = &plan.region_params
        cdef Py_ssize_t i, first = 0
        cdef double cycles = 0
        cdef Vertex vertex
        plan.partitioner = create_partitioner(total_cycles * params.group_count, self.tile_count)
        cdef double max_cycles = compute_task_cycles(total_cycles * params.group_count, plan.partitioner.tile_count)
        memset(&vertex, 0, sizeof(Vertex))
        vertex.output.end[2], vertex.output.end[3] = params.bin_counts[0], params.bin_counts[1]
        for i in range(self.box_count):
            box = &params.boxes[i]
            vertex.input, cycles = extend_region(vertex.input, box, i == first), cycles + self.estimate_box_cycles(box)
            if cycles >= max_cycles or i + 1 == self.box_count or box[1].image != box.image:
                vertex.output.begin[0], vertex.output.end[0] = first, i + 1
                self.add_channel_tasks(plan, &vertex, &vertex.output, &vertex.input, cycles)
                first, cycles = i + 1, 0
        return 0

    cdef Vertex create_box_group(self, const RegionBox* boxes, Py_ssize_t first, double max_cycles) noexcept:
        """Boxes share their bounding rectangle while it is not much larger than they are. Sparse samples pack none."""
        cdef Py_ssize_t end = first, width = min(self.template.width, <Py_ssize_t>STRIP_WIDTH)
        cdef double cycles = 0, total_pixels = 0, max_pixels = 2.0 * self.tile_bytes / self.pixel_bytes
        cdef Vertex vertex
        memset(&vertex, 0, sizeof(Vertex))
        while end < self.box_count and boxes[end].image == boxes[first].image and cycles < max_cycles:
            extended = extend_region(vertex.input, &boxes[end], end == first)
            own_pixels = count_pixels(extend_region(extended, &boxes[end], True))
            total_pixels, max_pixels = total_pixels + own_pixels, max(max_pixels, own_pixels)
            if count_pixels(extended) > min(4 * max_pixels, 2 * total_pixels + 4 * width):
                break
            vertex.input, cycles, end = extended, cycles + self.estimate_box_cycles(&boxes[end]), end + 1
        cdef double packing_cycles = self.count_pixel_cycles() * count_pixels(vertex.input)
        cdef double unpacked_cycles = cycles * self.estimate_unpacked_slowdown()
        cdef bint packs = self.template.kind == RegionKind.MAXIMUM or cycles + packing_cycles < unpacked_cycles
        vertex.scratch = count_staged_bytes(&self.template, end - first, self.vector_bytes)
        vertex.scratch += packs * <Py_ssize_t>(count_pixels(vertex.input) + 16) * self.pixel_bytes
        vertex.cost = <Py_ssize_t>(cycles + packing_cycles if packs else unpacked_cycles)
        vertex.output.begin[0], vertex.output.end[0] = first, end
        vertex.output.end[2], vertex.output.end[3] = self.template.bin_counts[0], self.template.bin_counts[1]
        return vertex

    cdef int add_bands(self, RegionPlan plan) except -1:
        cdef const RegionParams* params = &plan.region_params
        cdef Py_ssize_t group_count = params.group_count, i, image, band, first, end = 0
        cdef Py_ssize_t height = params.height, band_count = 1, row_bytes = params.width * self.pixel_bytes
        cdef double cycles = self.count_map_cycles()
        cdef bint finds_maxima = params.kind == RegionKind.MAXIMUM and not params.with_indices
        cdef Vertex vertex
        if not cycles:
            return 0
        for i in range(self.box_count):
            cycles += self.estimate_box_cycles(&params.boxes[i])
        plan.partitioner = create_partitioner(cycles * group_count, self.tile_count)
        if not finds_maxima:
            band_count = ceil_div(plan.partitioner.tile_count, self.image_count * group_count)
            band_count = min(max(band_count, ceil_div(height * row_bytes, 4 * self.tile_bytes)), height)
        memset(&vertex, 0, sizeof(Vertex))
        vertex.output.end[3] = params.width
        vertex.input.end[2], vertex.input.end[3] = params.bin_counts[0], params.bin_counts[1]
        for image in range(self.image_count):
            first = end
            while end < self.box_count and params.boxes[end].image == image:
                end += 1
            vertex.output.begin[0], vertex.output.end[0] = image, image + 1
            vertex.input.begin[0], vertex.input.end[0] = first, end
            for band in range(band_count):
                set_part(&vertex.output, 2, height, band, band_count)
                top, bottom = vertex.output.begin[2], vertex.output.end[2]
                cycles = (bottom - top) * params.width * self.count_pixel_cycles()
                for i in range(first, end):
                    rows = params.boxes[i].rows
                    overlap = max(min(bottom, rows.end) - max(top, rows.begin), 0)
                    cycles += self.estimate_box_cycles(&params.boxes[i]) * overlap / max(rows.end - rows.begin, 1)
                vertex.scratch = (1 + finds_maxima) * (bottom - top) * row_bytes + 16 * self.pixel_bytes
                vertex.scratch += count_staged_bytes(params, end - first, self.vector_bytes)
                self.add_channel_tasks(plan, &vertex, &vertex.input, &vertex.output, cycles)
        return 0

    cdef inline double estimate_unpacked_slowdown(self) noexcept:
        cdef Py_ssize_t run_count = ceil_div(min(self.channel_count, self.group_size), MAX_VECTORS)
        if self.template.broadcasts_channels:  # a run of channels costs about as much as four packed vectors
            return 4.0 * run_count / (self.template.vector_count + 1)
        return UNPACKED_SLOWDOWN

    cdef inline double count_map_cycles(self) noexcept:
        return self.count_pixel_cycles() * self.image_count * self.template.height * self.template.width

    cdef inline double count_pixel_cycles(self) noexcept:
        return <double>PACKING_CYCLES * self.template.vector_count * self.pass_count

    cdef int add_channel_tasks(
        self, RegionPlan plan, Vertex* vertex, Region* pooled, Region* map, double cycles
    ) except -1:
        """Add `vertex` for each run of channel groups that one tile gets. `cycles` are those of a group."""
        cdef Py_ssize_t channel = 0, group_count
        while channel < self.channel_count:
            group_count = <Py_ssize_t>min(
                max(plan.partitioner.cycles_per_tile / (8 * cycles + 1), 1),
                ceil_div(self.channel_count - channel, self.group_size))
            pooled.begin[1], pooled.end[1] = channel, min(channel + group_count * self.group_size, self.channel_count)
            map.begin[1], map.end[1] = channel * self.pass_count, pooled.end[1] * self.pass_count
            channel = pooled.end[1]
            plan.add_task(vertex, cycles * group_count)
        return 0


cdef Span bound_positions(double origin, double along, double across, Py_ssize_t size) noexcept:
    """Return the pixels that a box may read along an axis, where its two sides have these signed lengths."""
    cdef double margin = 1e-6 * (fabs(along) + fabs(across)) + 1e-3
    cdef double low = origin + min(along, 0) + min(across, 0) - margin
    cdef double high = origin + max(along, 0) + max(across, 0) + margin
    return Span(<Py_ssize_t>min(max(low, 0), size - 1), <Py_ssize_t>min(max(high + 2, 2), size))


cdef inline double count_pixels(Region region) noexcept:
    return <double>(region.end[2] - region.begin[2]) * (region.end[3] - region.begin[3])


cdef Region extend_region(Region region, const RegionBox* box, bint is_first) noexcept:
    region.begin[0], region.end[0] = box.image, box.image + 1
    region.begin[2] = box.rows.begin if is_first else min(region.begin[2], box.rows.begin)
    region.end[2] = box.rows.end if is_first else max(region.end[2], box.rows.end)
    region.begin[3] = box.columns.begin if is_first else min(region.begin[3], box.columns.begin)
    region.end[3] = box.columns.end if is_first else max(region.end[3], box.columns.end)
    return region
