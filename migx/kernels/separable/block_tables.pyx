"""The tables of a block: an axis's windows expanded into taps, with indices relative to the block's first input.

A plan precomputes and caches them. That takes a dry run, since permute tables depend on each block's dispatch.
"""

from cpython.bytearray cimport PyByteArray_FromStringAndSize
from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Axis, Fill, Span, Window, expand_taps, get_input_span, get_window
from migx.geometry.taps cimport Taps
from migx.kernels.runtime.executor cimport KernelPlan, Region
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor, allocate_from_arena
from migx.kernels.separable.pipeline cimport Block, Method, Pipeline, Stage, StageTables, Workspace, get_block_span

cdef enum:
    MAX_CACHED_TABLES = 4096  # per stage
    MAX_CACHE_BYTES = 32 << 20  # reached by aperiodic signals of a million elements; further blocks build their tables


cdef Py_ssize_t lay_out_tables(Workspace* workspace, int stage_index, char* memory) noexcept nogil:
    """Point a stage's tables into `memory`, and return the bytes used."""
    cdef const Stage* stage = &workspace.pipeline.stages[stage_index]
    cdef StageTables* tables = &workspace.tables[stage_index]
    cdef Py_ssize_t output_count = workspace.pipeline.block_shape[stage.dim]
    cdef Py_ssize_t weight_count = stage.max_input_size if stage.method == Method.VAN_HERK else 0
    cdef char* arena = memory
    tables.outputs, tables.taps.max_tap_count = Span(0, 0), stage.entries_per_output
    tables.taps.counts = <int*>allocate_from_arena(&arena, output_count * sizeof(int))
    tables.taps.indices = <int*>allocate_from_arena(&arena, output_count * stage.entries_per_output * sizeof(int))
    tables.taps.weights = <double*>allocate_from_arena(&arena, output_count * stage.entries_per_output * sizeof(double))
    tables.input_weights = allocate_from_arena(&arena, weight_count * workspace.pipeline.kernels.itemsize)
    workspace.horizontal_buffers[stage_index] = allocate_from_arena(&arena, stage.horizontal_bytes)
    workspace.scratch_tables[stage_index], workspace.cache_indices[stage_index] = tables[0], -1
    return arena - memory


cdef void load_tables(Workspace* workspace, int stage_index, Span outputs) noexcept nogil:
    """Set a stage's current tables to those for `outputs`: from the cache, or else built in scratch."""
    cdef const Pipeline* pipeline = workspace.pipeline
    cdef StageTables* tables = &workspace.tables[stage_index]
    if tables.outputs.begin == outputs.begin and tables.outputs.end == outputs.end:
        return
    cdef Py_ssize_t previous_index = workspace.cache_indices[stage_index]
    cdef Py_ssize_t cache_index = find_cached_tables(pipeline, stage_index, outputs, previous_index + 1)
    if cache_index >= 0:
        tables[0] = pipeline.cached_tables[stage_index][cache_index]
    else:
        if previous_index >= 0:
            tables[0] = workspace.scratch_tables[stage_index]
        build_block_taps(&pipeline.stages[stage_index], tables, outputs, pipeline.kernels.itemsize)
    workspace.cache_indices[stage_index] = cache_index


cdef Py_ssize_t find_cached_tables(
    const Pipeline* pipeline, int stage_index, Span outputs, Py_ssize_t hint,
) noexcept nogil:
    """Return the cache index of the tables for `outputs`, or -1. The search starts at `hint` and wraps around."""
    cdef const StageTables* cache = pipeline.cached_tables[stage_index]
    cdef Py_ssize_t i, index, count = pipeline.cached_counts[stage_index]
    for i in range(hint, hint + count):
        index = i - count if i >= count else i
        if cache[index].outputs.begin == outputs.begin and cache[index].outputs.end == outputs.end:
            return index
    return -1


cdef bint has_same_tables(const Stage* stage, Span previous, Span current) noexcept nogil:
    """Whether two spans of outputs have equal sizes and lie a whole number of periods apart."""
    return (
        stage.period and previous.end - previous.begin == current.end - current.begin
        and stage.axis.sliding.periodic_begin <= min(previous.begin, current.begin)
        and max(previous.end, current.end) <= stage.axis.sliding.periodic_end
        and not (current.begin - previous.begin) % stage.period)


cdef void build_block_taps(const Stage* stage, StageTables* tables, Span outputs, Py_ssize_t itemsize) noexcept nogil:
    cdef const Axis* axis = stage.axis
    cdef Span previous = tables.outputs
    cdef Taps* taps = &tables.taps
    cdef Py_ssize_t i, offset
    cdef Window window
    tables.outputs, tables.inputs = outputs, get_input_span(axis, outputs)
    if has_same_tables(stage, previous, outputs):
        return
    taps.output_count, tables.has_empty_windows, tables.permute_inner_size = outputs.end - outputs.begin, False, 0
    if stage.method == Method.TAPS:
        tables.has_empty_windows = expand_taps(axis, outputs, tables.inputs.begin, taps, False)
        return
    for i in range(taps.output_count):  # a long window has two entries; the first holds its first input and its weight
        window = get_window(axis, outputs.begin + i)
        tables.has_empty_windows |= window.fill != Fill.NO_FILL
        taps.counts[i], taps.weights[2 * i] = window.count, window.scale
        taps.indices[2 * i] = window.first - tables.inputs.begin
        if stage.method == Method.VAN_HERK:  # the second holds the taps before the next van Herk block boundary
            offset = (window.first - axis.sliding.first_input) // axis.tap_step % axis.max_tap_count
            taps.indices[2 * i + 1] = min(window.count, axis.max_tap_count - offset) if offset else 0
    if stage.method == Method.VAN_HERK:
        compute_run_lengths(axis, taps)
        compute_input_weights(axis, tables, itemsize)


cdef inline void compute_run_lengths(const Axis* axis, Taps* taps) noexcept nogil:
    """In each output's second weight, count the following outputs that just move one tap from suffix to prefix."""
    cdef const int* indices = taps.indices
    cdef Py_ssize_t i, j
    for i in reversed(range(taps.output_count)):
        j = i + axis.sliding.phase_count
        taps.weights[2 * i + 1] = 0
        if (
            j < taps.output_count and taps.counts[j] == taps.counts[i] and taps.weights[2 * j] == taps.weights[2 * i]
            and indices[2 * j] == indices[2 * i] + axis.tap_step
            and 1 < indices[2 * j + 1] + 1 == indices[2 * i + 1] < taps.counts[i]
        ):
            taps.weights[2 * i + 1] = taps.weights[2 * j + 1] + 1


cdef inline void compute_input_weights(const Axis* axis, StageTables* tables, Py_ssize_t itemsize) noexcept nogil:
    """Scale the inputs down by a power of two and the outputs up: that is exact, and prefix sums cannot overflow."""
    cdef double weight, scale = 1
    cdef Py_ssize_t i
    while scale * axis.max_tap_count > 1:
        scale /= 2
    for i in range(tables.taps.output_count):
        tables.taps.weights[2 * i] /= scale
    for i in range(tables.inputs.end - tables.inputs.begin):
        weight = scale * (get_window(axis.forward_axis, tables.inputs.begin + i).scale if axis.forward_axis else 1)
        if itemsize == 4:
            (<float*>tables.input_weights)[i] = <float>weight
        else:
            (<double*>tables.input_weights)[i] = weight


cdef list build_table_cache(
    Pipeline* pipeline, const Tensor* tensors, KernelPlan plan, bint uses_input_regions, RunBlockFunction run_block,
):
    """Fill `pipeline.cached_tables` for the vertices of `plan`. Return the buffers that it points to."""
    cdef TableCacheBuilder builder = TableCacheBuilder.__new__(TableCacheBuilder)
    cdef Py_ssize_t i, block_count, vertex_count = plan.vertex_count
    builder.pipeline, builder.tensors, builder.run_block, builder.buffers = pipeline, tensors, run_block, []
    for i in range(pipeline.stage_count):
        block_count = ceil_div(pipeline.stages[i].axis.output_size, pipeline.block_shape[pipeline.stages[i].dim])
        # Vertices may start at different offsets: allow for four of them, and for one partial block per vertex.
        builder.capacities[i] = min(block_count * min(vertex_count, 4) + vertex_count, <Py_ssize_t>MAX_CACHED_TABLES)
        pipeline.cached_tables[i] = <StageTables*>builder.allocate_aligned(builder.capacities[i] * sizeof(StageTables))
        pipeline.cached_counts[i] = 0
    for i in range(min(vertex_count, <Py_ssize_t>MAX_CACHED_TABLES)):
        if not builder.visit_region(&plan.vertices[i].input if uses_input_regions else &plan.vertices[i].output):
            break
    return builder.buffers


cdef class TableCacheBuilder:
    cdef Pipeline* pipeline
    cdef const Tensor* tensors
    cdef RunBlockFunction run_block  # passed in, since its module cimports this one
    cdef list buffers
    cdef Py_ssize_t total_bytes
    cdef Py_ssize_t capacities[MAX_RANK]

    cdef char* allocate_aligned(self, Py_ssize_t size_bytes) except NULL:
        buffer = PyByteArray_FromStringAndSize(NULL, size_bytes + CACHE_LINE)  # unused capacity stays untouched
        self.buffers.append(buffer)
        return <char*>round_up(<Py_ssize_t><char*>buffer, CACHE_LINE)

    cdef bint visit_region(self, const Region* region) except -1:
        """Visit the first block, and those that follow it along each reduced dim. Return False if the cache is full."""
        cdef Pipeline* pipeline = self.pipeline
        cdef Block first_block, block
        cdef int i, dim
        memset(&first_block, 0, sizeof(Block))
        for dim in range(pipeline.rank):
            first_block.outputs[dim] = get_block_span(pipeline, region, dim, region.begin[pipeline.axis_order[dim]])
            if first_block.outputs[dim].begin >= first_block.outputs[dim].end:
                return True
        for i in range(pipeline.stage_count):
            dim, block = pipeline.stages[i].dim, first_block
            while block.outputs[dim].begin < block.outputs[dim].end:
                if not self.visit_block(&block):
                    return False
                block.outputs[dim] = get_block_span(pipeline, region, dim, block.outputs[dim].end)
        return True

    cdef bint visit_block(self, Block* block) except -1:
        """Cache the missing tables of `block`. Return False if the cache is full."""
        cdef Pipeline* pipeline = self.pipeline
        cdef bint is_missing[MAX_RANK]
        cdef Py_ssize_t table_bytes, missing_count = 0
        cdef Workspace workspace
        cdef int i
        memset(&workspace, 0, sizeof(Workspace))
        workspace.pipeline, workspace.tensors, workspace.epilogue = pipeline, self.tensors, pipeline.epilogue
        workspace.is_dry_run = True
        for i in range(pipeline.stage_count):
            is_missing[i] = not self.reuse_tables(i, block.outputs[pipeline.stages[i].dim])
            table_bytes = lay_out_tables(&workspace, i, NULL)
            workspace.horizontal_buffers[i] = NULL
            if is_missing[i]:
                missing_count += 1
                self.total_bytes += table_bytes
                if self.total_bytes > MAX_CACHE_BYTES or pipeline.cached_counts[i] == self.capacities[i]:
                    return False
                lay_out_tables(&workspace, i, self.allocate_aligned(table_bytes))
        if missing_count:
            self.run_block(&workspace, block)
        for i in range(pipeline.stage_count):
            if is_missing[i]:
                pipeline.cached_tables[i][pipeline.cached_counts[i]] = workspace.tables[i]
                pipeline.cached_counts[i] += 1
        return True

    cdef bint reuse_tables(self, int stage_index, Span outputs) noexcept:
        """Return whether `outputs` is cached, after adding it if periodic windows let it share the last entry."""
        cdef const Stage* stage = &self.pipeline.stages[stage_index]
        cdef StageTables* cache = self.pipeline.cached_tables[stage_index]
        cdef Py_ssize_t count = self.pipeline.cached_counts[stage_index]
        if find_cached_tables(self.pipeline, stage_index, outputs, 0) >= 0:
            return True
        if not (0 < count < self.capacities[stage_index] and has_same_tables(stage, cache[count - 1].outputs, outputs)):
            return False
        cache[count] = cache[count - 1]
        cache[count].outputs, cache[count].inputs = outputs, get_input_span(stage.axis, outputs)
        self.pipeline.cached_counts[stage_index] += 1
        return True
