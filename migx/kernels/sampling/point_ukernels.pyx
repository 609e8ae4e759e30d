"""The point-sampling ukernel. For each block of points it loads their coordinates, computes their taps, and gathers."""

from libc.string cimport memcpy, memset

from migx.geometry.axis_table cimport Span
from migx.kernels.runtime.executor cimport Vertex
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor, allocate_from_arena
from migx.kernels.sampling.params cimport (
    MAX_CORNERS, MAX_SPATIAL_RANK, Level, Operand, Padding, PointSource, Role, Sampler, Task, count_block_arrays,
    get_stride,
)
from migx.kernels.simd.reduce_op cimport ReduceOp

include "../simd/convert.pxi"
include "../simd/reduce.pxi"
include "ukernels/taps.pxi"
include "ukernels/views.pxi"
include "ukernels/sources.pxi"
include "ukernels/planar.pxi"
include "ukernels/channels.pxi"

cdef struct Workspace:
    const Sampler* sampler
    const Task* task
    View views[<int>Role.ROLE_COUNT]  # of the current unit
    Block block
    vec* products
    char* packed_input
    char* packed_gradient


cdef void init_block(const Sampler* sampler, Block* block, compute_t* memory) noexcept nogil:
    """Lay out the arrays of `block`, and fill those that all blocks share."""
    cdef Py_ssize_t i, j, stride, capacity = sampler.block_points, corner_size = sampler.corner_count * capacity
    cdef const Level* level = sampler.levels
    cdef int axis
    block.capacity, block.has_non_finite = capacity, False
    block.coordinates, block.sizes = memory, memory + MAX_SPATIAL_RANK * capacity
    block.scales = block.sizes + MAX_SPATIAL_RANK * capacity
    block.origins, block.pixels = <index_t*>block.scales + capacity, <index_t*>block.scales + 2 * capacity
    block.weights = <compute_t*>block.pixels + corner_size
    block.dots = block.weights + corner_size
    memset(block.origins, 0, capacity * sizeof(index_t))
    memset(block.corner_offsets, 0, sizeof(block.corner_offsets))
    for i in range(sampler.corner_count):
        j, stride = i, 1
        for axis in range(sampler.rank):
            block.corner_offsets[i] += min(j % sampler.window_size, sampler.sizes[axis] - 1) * stride
            j, stride = j // sampler.window_size, stride * sampler.sizes[axis]
    # The next row of a dense, smooth grid reads the next rows; a lookup reads about the same window of the next plane.
    block.prefetch_offset = block.corner_offsets[2] + (
        sampler.pixel_count if sampler.is_sparse else block.corner_offsets[sampler.corner_count - 1])
    for axis in range(sampler.rank):
        for i from 0 <= i < capacity by LANES:
            v.store(block.sizes + axis * capacity + i, v.splat(sampler.sizes[axis]))
    j = 0
    for i in range(capacity if level and sampler.points_per_item else 0):
        if i % sampler.points_per_item == 0:
            level, j = sampler.levels, 0
        while j == level.point_count:
            level, j = level + 1, 0
        block.sizes[i], block.sizes[capacity + i], block.origins[i] = level.width, level.height, level.first_pixel
        j += 1


cdef View create_packed_view(
    const Sampler* sampler, char* memory, Span pixels, Py_ssize_t channel_count,
) noexcept nogil:
    cdef Py_ssize_t item_stride = sizeof(compute_t) * (1 if sampler.is_planar else channel_count)
    return View(
        memory - pixels.begin * item_stride, get_compute_dtype(), sizeof(compute_t), item_stride, 0,
        sizeof(compute_t) * (pixels.end - pixels.begin if sampler.is_planar else 1))


cdef void run_block(Workspace* workspace, const BlockOperands* operands) noexcept nogil:
    """Write the samples of the loaded block. For a gradient, add to the input's, and leave the points' in the block."""
    cdef const Sampler* sampler = workspace.sampler
    cdef Block* block = &workspace.block
    cdef bint scatters = workspace.task.computes_input_gradient, computes_dots = workspace.task.computes_point_gradients
    block.has_non_finite |= scatters and not are_samples_finite(operands[0], sampler.is_planar)
    compute_block_taps(sampler, block)
    cdef bint is_masked = scatters and block.has_non_finite  # one loop adds all NaNs, so that their signs repeat
    if sampler.is_planar:
        if scatters:
            scatter_planar(sampler, block, operands, is_masked)
        if computes_dots or not sampler.is_gradient:
            gather_planar(sampler, block, operands)
    elif sampler.is_gradient:
        variant = ChannelVariant(sampler.corner_count, is_masked, computes_dots, scatters)
        differentiate_channels(sampler, block, operands, variant, workspace.products)
    else:
        gather_channels(sampler, block, operands)
    if computes_dots:
        compute_point_gradients(sampler, block)


cdef void run_items(Workspace* workspace, const View* input, const View* gradient, Span items) noexcept nogil:
    """Run `items` of one unit, block by block. A convolution has a block for each kernel position."""
    cdef const Sampler* sampler = workspace.sampler
    cdef const Task* task = workspace.task
    cdef const View* views = workspace.views
    cdef bint is_convolution = sampler.source == PointSource.CONVOLUTION
    cdef bint is_band = task.pixels.end - task.pixels.begin < sampler.pixel_count
    cdef BlockOperands operands = BlockOperands(
        input[0], views[<int>Role.SAMPLES], gradient[0], task.channels.end - task.channels.begin, 0,
        1 if is_convolution else sampler.points_per_item, task.pixels, NULL, 0)
    cdef PointRange points = PointRange(Span(0, items.begin), 0)
    cdef Py_ssize_t point
    if sampler.packs_input:
        operands.prefetched_views = views
    while points.items.end < items.end:
        points.items = Span(points.items.end, min(points.items.end + sampler.block_items, items.end))
        operands.item_count = points.items.end - points.items.begin
        workspace.block.count = operands.item_count * operands.points_per_item
        operands.next_item = points.items.end
        for point in range(sampler.points_per_item if is_convolution else 1):
            points.point = point
            operands.samples.data = get_address(&views[<int>Role.SAMPLES], points.items.begin, point, 0)
            load_points(sampler, &workspace.block, points, views[<int>Role.COORDINATES], views[<int>Role.SCALES])
            if not is_band or reaches_pixels(sampler, &workspace.block, task.pixels):
                run_block(workspace, &operands)
            if task.computes_point_gradients:
                store_point_gradients(
                    sampler, &workspace.block, points, views[<int>Role.COORDINATE_GRADIENT],
                    views[<int>Role.SCALE_GRADIENT])


cdef void run_unit(
    Workspace* workspace, const Tensor* tensors, Py_ssize_t image, Py_ssize_t group, Span items,
) noexcept nogil:
    cdef const Sampler* sampler = workspace.sampler
    cdef const Task* task = workspace.task
    cdef Py_ssize_t channel_count = task.channels.end - task.channels.begin
    cdef Span all_pixels = Span(0, sampler.pixel_count)
    cdef View* views = workspace.views
    cdef const Operand* operand
    cdef int role
    for role in range(<int>Role.ROLE_COUNT):
        operand = &sampler.operands[role]
        if operand.tensor >= 0:
            views[role].data = get_unit_address(operand, &tensors[operand.tensor], image, group)
            if role in (Role.INPUT, Role.SAMPLES, Role.INPUT_GRADIENT, Role.INITIAL_GRADIENT):
                views[role].data += task.channels.begin * views[role].channel_stride
    cdef View packed_input
    cdef const View* input = &views[<int>Role.INPUT]
    if sampler.packs_input and (task.computes_point_gradients or not sampler.is_gradient):
        packed_input = create_packed_view(sampler, workspace.packed_input, all_pixels, channel_count)
        copy_items(input[0], packed_input, sampler.is_planar, all_pixels, channel_count)
        input = &packed_input
    cdef View gradient = views[<int>Role.INPUT_GRADIENT]
    if task.computes_input_gradient:
        if sampler.packs_gradient:
            gradient = create_packed_view(sampler, workspace.packed_gradient, task.pixels, channel_count)
        if gradient.data != views[<int>Role.INITIAL_GRADIENT].data:
            copy_items(views[<int>Role.INITIAL_GRADIENT], gradient, sampler.is_planar, task.pixels, channel_count)
    run_items(workspace, input, &gradient, items)
    if task.computes_input_gradient and sampler.packs_gradient:
        copy_items(gradient, views[<int>Role.INPUT_GRADIENT], sampler.is_planar, task.pixels, channel_count)


cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    """Where nothing is per unit, the groups take turns on a few items, since their operands share cache lines."""
    cdef const Sampler* sampler = <const Sampler*>params
    cdef const Task* task = &sampler.tasks[vertex.level]
    cdef Py_ssize_t image, group, begin, step = max(1, task.items.end - task.items.begin)
    cdef Workspace workspace
    cdef int role
    workspace.sampler, workspace.task = sampler, task
    for role in range(<int>Role.ROLE_COUNT):
        workspace.views[role] = create_view(sampler, tensors, role)
    cdef Py_ssize_t block_bytes = count_block_arrays(sampler) * sampler.block_points * sizeof(compute_t)
    init_block(sampler, &workspace.block, <compute_t*>allocate_from_arena(&scratch, block_bytes))
    workspace.products = <vec*>allocate_from_arena(&scratch, sampler.corner_count * LANES * VECTOR_BYTES)
    workspace.packed_input = allocate_from_arena(
        &scratch, sampler.packs_input * sampler.pixel_count * sampler.channel_count * sizeof(compute_t))
    workspace.packed_gradient = scratch
    if task.groups.end - task.groups.begin > 1 and not (sampler.packs_input or task.computes_input_gradient):
        step = sampler.block_items
    for image in range(task.images.begin, task.images.end):
        for begin from task.items.begin <= begin < max(task.items.end, task.items.begin + 1) by step:
            for group in range(task.groups.begin, task.groups.end):
                run_unit(&workspace, tensors, image, group, Span(begin, min(begin + step, task.items.end)))
    if workspace.block.has_non_finite and tensors[sampler.flag_tensor].data:
        tensors[sampler.flag_tensor].data[0] = True


functions = {"sample": <size_t>run_vertex}
vector_bytes = VECTOR_BYTES
