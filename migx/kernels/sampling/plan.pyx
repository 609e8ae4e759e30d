"""Partitions a point-sampling call into vertices. Each element of a gradient has one owner, and sums in point order."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.arrays cimport Layout
from migx.geometry.axis_table cimport Span
from migx.kernels.runtime.executor cimport KernelPlan, Region, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport Partitioner, compute_task_cycles, create_partitioner, select_tile
from migx.kernels.runtime.tensor cimport CACHE_LINE
from migx.kernels.sampling.params cimport (
    Level, Operand, PointSource, Role, Sampler, Task, count_block_arrays, has_operand,
)

from migx.dtypes import FLOAT32, FLOAT64
from migx.kernels.runtime.isa import load_ukernels

cdef enum:
    BLOCK_WEIGHTS = 1024  # of a block, so that its arrays stay in L1
    MAX_BLOCK_POINTS = 256
    MIN_PACKED_READS = 8  # of each pixel, on average, from which packing the input pays
    CHANNEL_GRAIN = 16  # contiguous channels of a gradient that tasks do not split, against false sharing

# In the order of PointSource, Padding and Role.
SOURCES, PADDING_MODES = ("grid", "attention", "convolution"), ("zeros", "border", "reflection")
ROLES = (
    "input", "coordinates", "scales", "samples", "input_gradient", "coordinate_gradient", "scale_gradient",
    "initial_gradient")
WINDOW_SIZES = {"nearest": 1, "linear": 2, "cubic": 4}

# The numbers of parts into which tasks split each dimension.
cdef struct Split:
    Py_ssize_t images, groups, items, channels, bands


cdef class SamplingPlan(KernelPlan):
    cdef Sampler sampler
    cdef Py_ssize_t image_count, group_count, item_count, vector_bytes, itemsize
    cdef Layout first_input, first_output
    cdef Role first_role  # of `first_output`
    cdef Partitioner partitioner

    def __init__(
        self, str source, dict operands, layouts, int input_count, counts, sizes, device, *, str mode="linear",
        str padding_mode="zeros", bint align_corners=False, bint fuses_offset=True, bint is_planar=False, levels=(),
        convolution=(),
    ):
        """`operands` maps each role that is present to the fields of its `Operand`. `layouts` has inputs, then outputs.

        `counts` are those of images, groups, channels per group, items, and points per item. `sizes` are the input's,
        x first. A level is its height, width and point count. `convolution` is the output's width, then the kernel's
        shape, origin, strides and dilations, each x first.
        """
        cdef Sampler* sampler = &self.sampler
        cdef Operand* operand
        cdef Py_ssize_t i
        sampler.source, sampler.padding = SOURCES.index(source), PADDING_MODES.index(padding_mode)
        sampler.align_corners, sampler.fuses_offset, sampler.is_planar = align_corners, fuses_offset, is_planar
        sampler.rank, sampler.window_size, sampler.flag_tensor = len(sizes), WINDOW_SIZES[mode], len(layouts)
        self.image_count, self.group_count, sampler.channel_count, self.item_count, sampler.points_per_item = counts
        sampler.corner_count = sampler.pixel_count = 1
        for i in range(sampler.rank):
            sampler.sizes[i], sampler.corner_count = sizes[i], sampler.corner_count * sampler.window_size
            sampler.pixel_count *= sampler.sizes[i]
        for i, role in enumerate(ROLES):
            operand = &sampler.operands[i]
            (
                operand.tensor, operand.group_axis, operand.item_axis, operand.point_axis, operand.channel_axis,
                operand.group_step,
            ) = operands.get(role, (-1, -1, -1, -1, -1, 0))
            if operand.tensor == input_count:
                self.first_role = <Role>i
        if convolution:
            sampler.output_width = convolution[0]
            for i in range(2):
                sampler.kernel_shape[i], sampler.origin[i], sampler.strides[i], sampler.dilations[i] = (
                    [pair[i] for pair in convolution[1:]])
        if levels:
            self.set_levels(levels)
        sampler.is_gradient = self.first_role != Role.SAMPLES
        self.first_input, self.first_output = layouts[0], layouts[input_count]
        compute_dtype = FLOAT64 if any([layout.dtype == FLOAT64 for layout in layouts]) else FLOAT32
        ukernels = load_ukernels("sampling.point", compute_dtype)
        self.vertex_function, self.params = <VertexKernel><size_t>ukernels.functions["sample"], sampler
        self.vector_bytes, self.itemsize = ukernels.vector_bytes, compute_dtype.itemsize
        self.select_kernel(layouts[sampler.operands[<int>Role.INPUT].tensor].dtype != compute_dtype)
        if self.image_count and self.group_count and (sampler.channel_count or sampler.is_gradient):
            self.add_vertices(device.tiles)

    def __dealloc__(self):
        PyMem_Free(<void*>self.sampler.levels)
        PyMem_Free(<void*>self.sampler.tasks)

    def describe_kernel(self):
        return "points_planar" if self.sampler.is_planar else "points_packed" if self.sampler.packs_input else "points"

    cdef int set_levels(self, levels) except -1:
        cdef Level* table = <Level*>PyMem_Calloc(len(levels), sizeof(Level))
        cdef Py_ssize_t i
        if not table:
            raise MemoryError
        self.sampler.levels, self.sampler.pixel_count = table, 0
        for i, (height, width, point_count) in enumerate(levels):
            table[i] = Level(height, width, self.sampler.pixel_count, point_count)
            self.sampler.pixel_count += table[i].height * table[i].width
        return 0

    cdef void select_kernel(self, bint needs_conversion) noexcept:
        """Packing a head gains 1.7x to 4x, since its pixels lie so far apart that they share few cache sets."""
        cdef Sampler* sampler = &self.sampler
        cdef Py_ssize_t points = 1 if sampler.source == PointSource.CONVOLUTION else max(1, sampler.points_per_item)
        cdef Py_ssize_t capacity = min(<Py_ssize_t>MAX_BLOCK_POINTS, max(BLOCK_WEIGHTS // sampler.corner_count, 32))
        cdef double read_count = <double>self.item_count * points * sampler.corner_count
        sampler.packs_input = sampler.source == PointSource.ATTENTION and (
            needs_conversion or self.group_count > 1 and read_count >= MIN_PACKED_READS * sampler.pixel_count)
        sampler.is_sparse = 2 * self.item_count < sampler.pixel_count
        sampler.packs_gradient = sampler.packs_input or needs_conversion
        sampler.block_items = max(1, min(capacity // points, self.item_count))
        sampler.block_points = round_up(sampler.block_items * points, 16) + 16

    cdef int add_vertices(self, Py_ssize_t tile_count) except -1:
        cdef const Sampler* sampler = &self.sampler
        cdef Py_ssize_t lane_count = self.vector_bytes // self.itemsize
        cdef double vectors = sampler.channel_count / (4.0 if sampler.is_planar else lane_count) + 1
        cdef double unit_count = <double>self.image_count * self.group_count
        cdef double tap_count = max(1, sampler.points_per_item * sampler.corner_count)
        cdef double cycles = unit_count * self.item_count * tap_count * vectors
        cdef bint scatters = has_operand(sampler, Role.INPUT_GRADIENT) and sampler.channel_count
        cdef bint computes_dots = has_operand(sampler, Role.COORDINATE_GRADIENT)
        cdef double scatter_cycles = scatters * (2 * cycles + unit_count * sampler.pixel_count * vectors)
        cycles *= computes_dots or not sampler.is_gradient
        self.partitioner = create_partitioner(cycles + scatter_cycles, tile_count)
        tile_count = self.partitioner.tile_count
        cdef Py_ssize_t task_count = <Py_ssize_t>max(1.0, (cycles + scatter_cycles) / max(
            1.0, compute_task_cycles(cycles + scatter_cycles, tile_count)))
        cdef Split owners = self.split_gradient(tile_count, task_count)
        if scatters and owners.channels == owners.bands == 1:
            return self.add_tasks(owners, cycles + scatter_cycles, True, computes_dots)
        if scatters:  # the tiles take turns, so that each has one owner, and steals the smaller tasks
            self.partitioner = create_partitioner(scatter_cycles, tile_count)
            self.partitioner.tile_count, self.partitioner.cycles_per_tile = tile_count, scatter_cycles / tile_count
            self.add_tasks(owners, scatter_cycles, True, False)
        if cycles:
            self.partitioner = Partitioner(tile_count, cycles / tile_count, 0)
            self.add_tasks(self.split_points(tile_count, task_count), cycles, False, computes_dots)
        self.sort_vertices()
        return 0

    cdef Split split_points(self, Py_ssize_t tile_count, Py_ssize_t task_count) noexcept:
        """A packed unit is split only to occupy the tiles, since each part packs it again."""
        cdef Split split = Split(min(self.image_count, task_count), 1, 1, 1, 1)
        if self.sampler.packs_input:
            split.groups = min(self.group_count, ceil_div(task_count, split.images))
            task_count = tile_count
        split.items = min(ceil_div(task_count, split.images * split.groups), self.count_item_slices())
        return split

    cdef Split split_gradient(self, Py_ssize_t tile_count, Py_ssize_t task_count) noexcept:
        """Split the images, the groups, the channels and then the pixels, as little as balances the tiles."""
        cdef const Sampler* sampler = &self.sampler
        cdef Split split = Split(min(self.image_count, task_count), 1, 1, 1, 1)
        cdef Py_ssize_t part_count = tile_count // count_balanced_parts(self.image_count, tile_count)
        if sampler.source == PointSource.ATTENTION:
            split.groups = ceil_div(task_count, split.images) if sampler.packs_input else part_count
            split.groups = min(self.group_count, split.groups)
        else:
            split.groups = count_balanced_parts(self.group_count, part_count)
        part_count = ceil_div(part_count, split.groups)
        split.channels = count_balanced_parts(ceil_div(sampler.channel_count, self.get_channel_grain()), part_count)
        if sampler.source != PointSource.ATTENTION:
            split.bands = min(ceil_div(part_count, split.channels), sampler.sizes[sampler.rank - 1])
        return split

    cdef Py_ssize_t get_channel_grain(self) noexcept:
        return 1 if self.sampler.is_planar else CHANNEL_GRAIN

    cdef int get_split_axis(self) noexcept:
        """Return the outermost axis of the first output along which items lie, or -1 if they lie along none."""
        cdef const Operand* operand = &self.sampler.operands[<int>self.first_role]
        cdef int axis = operand.item_axis
        cdef Py_ssize_t count = 1
        if self.first_role == Role.INPUT_GRADIENT:
            return -1
        while axis >= 1 and count < self.item_count:
            count, axis = count * self.first_output.axes.shape[axis], axis - 1
        return axis + 1 if count > 1 else -1

    cdef Py_ssize_t count_item_slices(self) noexcept:
        cdef int axis = self.get_split_axis()
        return self.first_output.axes.shape[axis] if axis >= 0 else max(1, self.item_count)

    cdef int add_tasks(self, Split split, double cycles, bint scatters, bint computes_dots) except -1:
        cdef const Sampler* sampler = &self.sampler
        cdef Py_ssize_t i, index, count = split.images * split.groups * split.items * split.channels * split.bands
        cdef Py_ssize_t slice_count = self.count_item_slices(), band_size = sampler.sizes[sampler.rank - 1]
        cdef Task* tasks = <Task*>PyMem_Realloc(<void*>sampler.tasks, (self.vertex_count + count) * sizeof(Task))
        cdef Task* task
        if not tasks:
            raise MemoryError
        self.sampler.tasks = tasks
        for i in range(count):
            task, index = &tasks[self.vertex_count], i
            task.computes_input_gradient, task.computes_point_gradients = scatters, computes_dots
            task.pixels = take_part(&index, split.bands, sampler.pixel_count, sampler.pixel_count // band_size)
            task.channels = take_part(&index, split.channels, sampler.channel_count, self.get_channel_grain())
            task.items = take_part(&index, split.items, self.item_count, self.item_count // slice_count)
            task.groups = take_part(&index, split.groups, self.group_count, 1)
            task.images = take_part(&index, split.images, self.image_count, 1)
            self.add_task_vertex(task, cycles / count)
        return 0

    cdef int add_task_vertex(self, const Task* task, double cycles) except -1:
        cdef const Sampler* sampler = &self.sampler
        cdef const Operand* operand = &sampler.operands[<int>self.first_role]
        cdef Py_ssize_t lane_count = self.vector_bytes // self.itemsize, channel_count = sampler.channel_count
        cdef Vertex vertex
        cdef int axis
        memset(&vertex, 0, sizeof(Vertex))
        vertex.level, vertex.cost = self.vertex_count, <Py_ssize_t>cycles
        vertex.tile = select_tile(&self.partitioner, cycles)
        self.partitioner.assigned_cycles += cycles
        vertex.scratch = 3 * CACHE_LINE + sampler.corner_count * lane_count * self.vector_bytes + self.itemsize * (
            count_block_arrays(sampler) * sampler.block_points)
        vertex.scratch += self.itemsize * sampler.packs_input * sampler.pixel_count * channel_count
        if task.computes_input_gradient and sampler.packs_gradient:
            vertex.scratch += (
                self.itemsize * (task.pixels.end - task.pixels.begin) * (task.channels.end - task.channels.begin))
        vertex.input.end, vertex.output.end = self.first_input.axes.shape, self.first_output.axes.shape
        set_span(&vertex.input, 0, task.images, 1)
        set_span(&vertex.output, 0, task.images if (
            task.computes_input_gradient or self.first_role != Role.INPUT_GRADIENT) else Span(0, 0), 1)
        if operand.group_axis >= 0:
            set_span(&vertex.output, operand.group_axis, task.groups, operand.group_step)
        if task.channels.end - task.channels.begin < channel_count:  # of one group, or else the box is not exact
            vertex.output.begin[operand.channel_axis] += task.channels.begin
            vertex.output.end[operand.channel_axis] -= channel_count - task.channels.end
        if task.pixels.end - task.pixels.begin < sampler.pixel_count:
            vertex.output.begin[2] = task.pixels.begin * vertex.output.end[2] // sampler.pixel_count
            vertex.output.end[2] = task.pixels.end * vertex.output.end[2] // sampler.pixel_count
        if (axis := self.get_split_axis()) >= 0:
            vertex.output.begin[axis] = task.items.begin * vertex.output.end[axis] // self.item_count
            vertex.output.end[axis] = task.items.end * vertex.output.end[axis] // self.item_count
        return self.add_vertex(&vertex)

    cdef void sort_vertices(self) noexcept:
        """Sort stably by tile. The vertices are two sorted runs."""
        cdef Py_ssize_t i, j
        for i in range(1, self.vertex_count):
            vertex, j = self.vertices[i], i
            while j and self.vertices[j - 1].tile > vertex.tile:
                self.vertices[j], j = self.vertices[j - 1], j - 1
            self.vertices[j] = vertex


cdef Py_ssize_t count_balanced_parts(Py_ssize_t size, Py_ssize_t part_count) noexcept:
    """Return the largest divisor of `part_count` into which `size` splits about evenly."""
    cdef Py_ssize_t count = part_count
    while count > 1 and (part_count % count or size < count or size % count and size < 4 * count):
        count -= 1
    return count


cdef Span take_part(Py_ssize_t* index, Py_ssize_t part_count, Py_ssize_t size, Py_ssize_t grain) noexcept:
    """Return the part of `size` that the last digit of `index` selects, and drop that digit."""
    cdef Py_ssize_t part = index[0] % part_count, grain_count = ceil_div(size, max(grain, 1))
    index[0] //= part_count
    if part_count == 1:
        return Span(0, size)
    return Span(grain_count * part // part_count * grain, min(size, grain_count * (part + 1) // part_count * grain))


cdef inline void set_span(Region* region, int axis, Span span, Py_ssize_t step) noexcept:
    region.begin[axis], region.end[axis] = span.begin * step, span.end * step
