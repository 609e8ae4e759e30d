# distutils: extra_compile_args = -ftree-vectorize
"""Resizes a label map: each output is the label with the largest sum of weights in its window.

A row of outputs reads several input rows. Those are split into segments: ranges of columns in which none of them
changes its label. Each segment takes one vote. The outputs whose windows lie in segments with the same winner form a
run, which is filled. The outputs between runs compare two labels, and score all labels only if a third one could win.

Arrays here are indexed by `dim`, an axis's position in the loop order. Rows lie along the last dim.
"""

from libc.math cimport fabs
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from migx.arithmetic cimport ceil_div
from migx.constants cimport MAX_RANK
from migx.geometry.axis_table cimport Axis, AxisTable, Span, expand_taps, get_input_span, get_max_input_size
from migx.geometry.taps cimport Taps
from migx.kernels.runtime.executor cimport KernelPlan, Region, Vertex
from migx.kernels.runtime.partition cimport compute_task_cycles, create_partitioner
from migx.kernels.runtime.tensor cimport Tensor, allocate_from_arena
from migx.kernels.separable.vote_table cimport VoteTable, add_vote, allocate_vote_table, select_winner

from migx.errors import LimitError

cdef enum:
    MIN_ROW_SIZE = 16  # rows lie along the innermost axis that has this many outputs
    MAX_BLOCK_ENTRIES = 16384  # taps, and inputs, of a block along one dim
    TILE_BYTES_PER_ENTRY = 128
    MAX_WINDOW_BITS = 48  # the scratch size of a larger window could overflow
    SCAN_GROUP_SIZE = 8  # columns that are tested for a change together

ctypedef fused label_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef struct Dimension:
    int axis
    const Axis* table  # NULL if the axis is unchanged
    Py_ssize_t output_size, max_tap_count, block_size

cdef struct Params:
    int rank
    Dimension dims[MAX_RANK]
    Py_ssize_t max_column_count  # inputs of a block along the last dim
    Py_ssize_t max_label_count  # distinct labels in a window
    uint64_t sign_bit  # flipping it sorts signed labels as unsigned ones; 0 for an unsigned dtype
    uint64_t empty_label  # of an output with an empty window
    double tie_tolerance

cdef struct BlockTaps:
    Span outputs, inputs
    Taps taps  # the indices are relative to `inputs.begin`

# Input rows with their weights.
cdef struct Rows:
    Py_ssize_t count
    Py_ssize_t* offsets  # in bytes
    double* weights

cdef struct LabelPair:
    uint64_t first, second  # equal until a second label is found

cdef struct PairScore:
    double margin  # the score of the first label minus that of the second
    double remainder  # the sum of the absolute weights of all other labels

cdef struct Workspace:
    const Params* params
    const Tensor* tensors
    const Region* region
    BlockTaps blocks[MAX_RANK]
    Rows rows[MAX_RANK]  # for each dim, the product of the windows of the dims before it
    VoteTable votes
    # The remaining fields describe the block of the last dim, and their indices are relative to it.
    const char* input
    Py_ssize_t input_stride, output_stride
    Span nonempty_outputs
    bint has_negative_weights
    PairScore* column_scores
    int* run_begins  # for each column, the output from which no window begins before it
    int* run_ends  # for each column, the first output whose window ends after it
    char* changes  # for each column, nonzero if a row has another label in the next column
    int* segment_starts  # followed by the end of the last segment
    Py_ssize_t segment_count  # 0 if the segments are not those of the current rows


cdef class ResizeLabelsPlan(KernelPlan):
    """Its tensors are the input and output labels, with any strides."""

    cdef Params label_params
    cdef tuple tables

    def __init__(self, *, output_shape, axis_order, tables, dtype, bytes empty_label, double tie_tolerance, device):
        """`tables` has an AxisTable for each resized axis, and None for the others. The output must not be empty."""
        cdef Params* params = &self.label_params
        cdef Py_ssize_t max_entries = min(MAX_BLOCK_ENTRIES, device.tile_bytes // TILE_BYTES_PER_ENTRY)
        cdef double window_size = 1, entries_per_output
        cdef int dim, bit_count = 8 * dtype.itemsize
        cdef Dimension* dimension = NULL
        self.tables, self.params, self.vertex_function = tuple(tables), params, run_vertex
        params.rank, params.tie_tolerance = len(output_shape), tie_tolerance
        params.sign_bit = <uint64_t>(dtype.kind == "i") << (bit_count - 1)
        params.empty_label = int.from_bytes(empty_label, "little")
        for dim, axis in enumerate(select_loop_order(output_shape, axis_order)):
            dimension, entries_per_output = &params.dims[dim], 1
            dimension[0] = Dimension(axis, NULL, output_shape[axis], 1, 1)
            if tables[axis] is not None:
                dimension.table = &(<AxisTable?>tables[axis]).axis
                dimension.max_tap_count = dimension.table.max_tap_count
                entries_per_output = max(<double>dimension.max_tap_count, dimension.table.inputs_per_output)
            dimension.block_size = max(1, min(dimension.output_size, <Py_ssize_t>(max_entries / entries_per_output)))
            window_size *= dimension.max_tap_count
        if window_size > 2.0**<int>MAX_WINDOW_BITS:
            raise LimitError(
                f"resize_labels: expected windows of at most 2**{MAX_WINDOW_BITS} labels, got {window_size:.3g}")
        params.max_label_count = <Py_ssize_t>min(window_size, 2.0**bit_count)
        params.max_column_count = (
            get_max_input_size(dimension.table, dimension.block_size) if dimension.table else dimension.block_size)
        self.add_vertices(device.tiles)

    def describe_kernel(self):
        return "label_runs"

    cdef int add_vertices(self, Py_ssize_t tile_count) except -1:
        """Split the output into a grid of boxes, along the outermost dims first."""
        cdef const Params* params = &self.label_params
        cdef Py_ssize_t part_counts[MAX_RANK]
        cdef Py_ssize_t i, grid_index, part, box_count = 1
        cdef double cycles = estimate_cycles(params), vertex_cycles
        cdef const Dimension* dimension
        cdef Workspace workspace
        cdef Vertex vertex
        cdef Span span
        cdef int dim
        tile_count = create_partitioner(cycles, tile_count).tile_count
        cdef Py_ssize_t task_count = max(tile_count, <Py_ssize_t>(cycles / compute_task_cycles(cycles, tile_count)))
        for dim in range(params.rank):
            part_counts[dim] = min(params.dims[dim].output_size, ceil_div(task_count, box_count))
            box_count *= part_counts[dim]
        memset(&vertex, 0, sizeof(Vertex))
        vertex.scratch = lay_out_scratch(params, NULL, &workspace)
        for i in range(box_count):
            grid_index, vertex_cycles = i, cycles
            for dim in reversed(range(params.rank)):
                dimension = &params.dims[dim]
                grid_index, part = grid_index // part_counts[dim], grid_index % part_counts[dim]
                span.begin = dimension.output_size * part // part_counts[dim]
                span.end = dimension.output_size * (part + 1) // part_counts[dim]
                vertex_cycles *= <double>(span.end - span.begin) / dimension.output_size
                vertex.output.begin[dimension.axis], vertex.output.end[dimension.axis] = span.begin, span.end
                span = get_input_span(dimension.table, span) if dimension.table else span
                vertex.input.begin[dimension.axis], vertex.input.end[dimension.axis] = span.begin, span.end
            vertex.tile, vertex.cost = i * min(tile_count, box_count) // box_count, <Py_ssize_t>vertex_cycles
            self.add_vertex(&vertex)
        return 0


cdef list select_loop_order(output_shape, axis_order):
    """Return `axis_order` with the axis of the rows moved to the end."""
    min_size = min(MIN_ROW_SIZE, max(output_shape))
    row_axis = [axis for axis in axis_order if output_shape[axis] >= min_size].pop()
    return [axis for axis in axis_order if axis != row_axis] + [row_axis]


cdef double estimate_cycles(const Params* params) noexcept:
    """A row costs 100 cycles of overhead, an output 2, and the scan of an input a quarter."""
    cdef const Dimension* last = &params.dims[params.rank - 1]
    cdef double row_count = 1, scanned_count = last.table.input_size if last.table else last.output_size
    cdef int dim
    for dim in range(params.rank - 1):
        row_count *= params.dims[dim].output_size
        scanned_count *= params.dims[dim].max_tap_count
    return row_count * (100 + 2.0 * last.output_size + scanned_count / 4)


cdef Py_ssize_t lay_out_scratch(const Params* params, char* scratch, Workspace* workspace) noexcept nogil:
    """Point the buffers of `workspace` into `scratch`, and return the bytes used."""
    cdef char* arena = scratch
    cdef Py_ssize_t entry_count, row_count = 1, column_count = params.max_column_count + SCAN_GROUP_SIZE
    cdef Taps* taps
    cdef int dim
    for dim in range(params.rank):
        taps, entry_count = &workspace.blocks[dim].taps, params.dims[dim].block_size * params.dims[dim].max_tap_count
        taps.max_tap_count = params.dims[dim].max_tap_count
        taps.counts = <int*>allocate_from_arena(&arena, params.dims[dim].block_size * sizeof(int))
        taps.indices = <int*>allocate_from_arena(&arena, entry_count * sizeof(int))
        taps.weights = <double*>allocate_from_arena(&arena, entry_count * sizeof(double))
        workspace.blocks[dim].outputs = Span(0, 0)
        workspace.rows[dim].offsets = <Py_ssize_t*>allocate_from_arena(&arena, row_count * sizeof(Py_ssize_t))
        workspace.rows[dim].weights = <double*>allocate_from_arena(&arena, row_count * sizeof(double))
        row_count *= taps.max_tap_count
    workspace.column_scores = <PairScore*>allocate_from_arena(&arena, column_count * sizeof(PairScore))
    workspace.run_begins = <int*>allocate_from_arena(&arena, column_count * sizeof(int))
    workspace.run_ends = <int*>allocate_from_arena(&arena, column_count * sizeof(int))
    workspace.segment_starts = <int*>allocate_from_arena(&arena, column_count * sizeof(int))
    workspace.changes = allocate_from_arena(&arena, column_count * sizeof(uint64_t))
    allocate_vote_table(&workspace.votes, &arena, params.max_label_count)
    return arena - scratch


cdef void load_block(Workspace* workspace, int dim, Py_ssize_t begin) noexcept nogil:
    """Load the block along `dim` that starts at output `begin`."""
    cdef const Dimension* dimension = &workspace.params.dims[dim]
    cdef BlockTaps* block = &workspace.blocks[dim]
    cdef Py_ssize_t i
    block.outputs = Span(begin, min(begin + dimension.block_size, workspace.region.end[dimension.axis]))
    block.inputs = get_input_span(dimension.table, block.outputs) if dimension.table else block.outputs
    block.taps.output_count = block.outputs.end - begin
    if dimension.table:
        expand_taps(dimension.table, block.outputs, block.inputs.begin, &block.taps, True)
    else:
        for i in range(block.taps.output_count):
            block.taps.counts[i], block.taps.indices[i], block.taps.weights[i] = 1, i, 1


cdef void run_vertex(const void* params, const Tensor* tensors, const Vertex* vertex, char* scratch) noexcept nogil:
    cdef Workspace workspace
    workspace.params, workspace.tensors, workspace.region = <const Params*>params, tensors, &vertex.output
    cdef int last_dim = workspace.params.rank - 1, axis = workspace.params.dims[last_dim].axis
    cdef const BlockTaps* block = &workspace.blocks[last_dim]
    cdef Py_ssize_t begin = vertex.output.begin[axis]
    lay_out_scratch(workspace.params, scratch, &workspace)
    workspace.rows[0].count, workspace.rows[0].offsets[0], workspace.rows[0].weights[0] = 1, 0, 1
    workspace.input_stride, workspace.output_stride = tensors[0].strides[axis], tensors[1].strides[axis]
    while begin < vertex.output.end[axis]:
        load_block(&workspace, last_dim, begin)
        compute_run_bounds(&workspace, block)
        workspace.input, workspace.segment_count = tensors[0].data + block.inputs.begin * workspace.input_stride, 0
        resize_rows(&workspace, 0, tensors[1].data + begin * workspace.output_stride)
        begin = block.outputs.end


cdef void compute_run_bounds(Workspace* workspace, const BlockTaps* block) noexcept nogil:
    """Set the fields that follow from the taps of the last dim. Its windows need not be in ascending order."""
    cdef const Taps* taps = &block.taps
    cdef Py_ssize_t i, k, column_count = block.inputs.end - block.inputs.begin
    cdef Span outputs = Span(0, taps.output_count)
    cdef int* run_begins = workspace.run_begins
    cdef int* run_ends = workspace.run_ends
    while outputs.begin < outputs.end and not taps.counts[outputs.begin]:  # only the ends of a crop are empty
        outputs.begin += 1
    while outputs.begin < outputs.end and not taps.counts[outputs.end - 1]:
        outputs.end -= 1
    workspace.nonempty_outputs, workspace.has_negative_weights = outputs, False
    for i in range(column_count + 1):
        run_begins[i], run_ends[i] = outputs.begin, outputs.end
    for i in range(outputs.begin, outputs.end):
        run_begins[taps.indices[i * taps.max_tap_count] + 1] = i + 1
        for k in range(taps.counts[i]):
            workspace.has_negative_weights |= taps.weights[i * taps.max_tap_count + k] < 0
    for i in reversed(range(outputs.begin, outputs.end)):
        run_ends[taps.indices[i * taps.max_tap_count] + taps.counts[i] - 1] = i
    for i in range(column_count):
        run_begins[i + 1] = max(run_begins[i + 1], run_begins[i])
    for i in reversed(range(column_count)):
        run_ends[i] = min(run_ends[i], run_ends[i + 1])


cdef void resize_rows(Workspace* workspace, int dim, char* output) noexcept nogil:
    """Loop over the vertex's outputs along `dim` and the later dims. `workspace.rows[dim]` must be set."""
    cdef Py_ssize_t itemsize = workspace.tensors[0].itemsize
    if dim == workspace.params.rank - 1:
        if itemsize == 1:
            resize_row[uint8_t](workspace, <uint8_t*>output)
        elif itemsize == 2:
            resize_row[uint16_t](workspace, <uint16_t*>output)
        elif itemsize == 4:
            resize_row[uint32_t](workspace, <uint32_t*>output)
        else:
            resize_row[uint64_t](workspace, <uint64_t*>output)
        return
    cdef int axis = workspace.params.dims[dim].axis
    cdef const BlockTaps* block = &workspace.blocks[dim]
    cdef const Rows* outer_rows = &workspace.rows[dim]
    cdef Rows* rows = &workspace.rows[dim + 1]
    cdef Py_ssize_t i, j, k, first_entry, offset, row_count
    cdef Span window, previous_window = Span(0, 0)
    for i in range(workspace.region.begin[axis], workspace.region.end[axis]):
        if not block.outputs.begin <= i < block.outputs.end:
            load_block(workspace, dim, i)
        first_entry, window, row_count = (i - block.outputs.begin) * block.taps.max_tap_count, Span(0, 0), 0
        if block.taps.counts[i - block.outputs.begin]:
            window.begin = block.inputs.begin + block.taps.indices[first_entry]
            window.end = window.begin + block.taps.counts[i - block.outputs.begin]
        if window.begin != previous_window.begin or window.end != previous_window.end:
            previous_window, workspace.segment_count = window, 0
        for k in range(window.end - window.begin):
            offset = (window.begin + k) * workspace.tensors[0].strides[axis]
            for j in range(outer_rows.count):
                rows.offsets[row_count] = outer_rows.offsets[j] + offset
                rows.weights[row_count] = outer_rows.weights[j] * block.taps.weights[first_entry + k]
                row_count += 1
        rows.count = row_count
        resize_rows(workspace, dim + 1, output + i * workspace.tensors[1].strides[axis])


cdef void resize_row(Workspace* workspace, label_t* output) noexcept nogil:
    """Compute the block's outputs in one row."""
    cdef int dim = workspace.params.rank - 1
    cdef const Rows* rows = &workspace.rows[dim]
    cdef const int* starts = workspace.segment_starts
    cdef Py_ssize_t i, start, stride = workspace.output_stride, output_count = workspace.blocks[dim].taps.output_count
    cdef Span boundary, pending = workspace.nonempty_outputs if rows.count else Span(0, 0)
    cdef label_t winner, run_label = 0
    cdef bint has_run = False
    if pending.end - pending.begin < output_count:
        fill_labels(output, stride, Span(0, pending.begin), <label_t>workspace.params.empty_label)
        fill_labels(output, stride, Span(pending.end, output_count), <label_t>workspace.params.empty_label)
        if pending.begin == pending.end:
            return
    if not workspace.segment_count:
        find_segments(workspace, rows, <label_t*>workspace.changes)
    for i in range(workspace.segment_count):
        start = starts[i]
        if workspace.run_ends[start] >= workspace.run_begins[starts[i + 1]]:  # no window contains the segment
            continue
        winner = vote_column(workspace, rows, <const label_t*>(workspace.input + start * workspace.input_stride))
        # A label that wins in every column of a window wins the window, unless some weights are negative.
        if has_run and (winner != run_label or workspace.has_negative_weights):
            boundary = Span(max(<Py_ssize_t>workspace.run_ends[start], pending.begin), workspace.run_begins[start])
            fill_labels(output, stride, Span(pending.begin, boundary.begin), run_label)
            vote_outputs(workspace, rows, boundary, LabelPair(run_label, winner), output)
            pending.begin = max(boundary.begin, boundary.end)
        run_label, has_run = winner, True
    fill_labels(output, stride, pending, run_label)


cdef inline void fill_labels(label_t* output, Py_ssize_t stride, Span outputs, label_t label) noexcept nogil:
    cdef Py_ssize_t i
    if stride == sizeof(label_t):
        for i in range(outputs.begin, outputs.end):
            output[i] = label
    else:
        for i in range(outputs.begin, outputs.end):
            (<label_t*>(<char*>output + i * stride))[0] = label


cdef inline label_t load_label(const label_t* labels, Py_ssize_t offset_bytes) noexcept nogil:
    return (<const label_t*>(<const char*>labels + offset_bytes))[0]


cdef void find_segments(Workspace* workspace, const Rows* rows, label_t* changes) noexcept nogil:
    """Set `segment_starts` and `segment_count` for `rows`. `changes` is a buffer."""
    cdef Span inputs = workspace.blocks[workspace.params.rank - 1].inputs
    cdef Py_ssize_t i, j, pair_count = inputs.end - inputs.begin - 1, stride = workspace.input_stride, count = 1
    cdef int* starts = workspace.segment_starts
    cdef const label_t* row
    cdef uint64_t bits, word = 0
    memset(changes, 0, (pair_count + SCAN_GROUP_SIZE) * sizeof(label_t))
    for j in range(rows.count):
        row = <const label_t*>(workspace.input + rows.offsets[j])
        if stride == sizeof(label_t):
            for i in range(pair_count):
                changes[i] |= row[i] ^ row[i + 1]
        else:
            for i in range(pair_count):
                changes[i] |= load_label(row, i * stride) ^ load_label(row, (i + 1) * stride)
    starts[0] = 0
    for i from 0 <= i < pair_count by SCAN_GROUP_SIZE:
        bits = 0
        for j in range(<Py_ssize_t>(SCAN_GROUP_SIZE * sizeof(label_t) // sizeof(uint64_t))):
            memcpy(&word, <const uint64_t*>(changes + i) + j, sizeof(word))
            bits |= word
        if bits:
            for j in range(i, i + SCAN_GROUP_SIZE):
                starts[count] = j + 1
                count += changes[j] != 0
    starts[count], workspace.segment_count = pair_count + 1, count


cdef inline label_t vote_column(const Workspace* workspace, const Rows* rows, const label_t* column) noexcept nogil:
    """Return the winning label of `rows` in one column."""
    cdef LabelPair pair = LabelPair(load_label(column, rows.offsets[0]), load_label(column, rows.offsets[0]))
    cdef PairScore score = score_column(rows, column, &pair)
    cdef double weight = 1
    if is_decisive(workspace.params, score):
        return <label_t>select_from_pair(workspace.params, pair, score)
    return vote_all_labels(workspace, rows, column, &weight, 1)


cdef inline void vote_outputs(
    const Workspace* workspace, const Rows* rows, Span outputs, LabelPair pair, label_t* output,
) noexcept nogil:
    """Compute `outputs`, which probably have the labels of `pair`. Adjacent windows share their columns' scores."""
    cdef const Taps* taps = &workspace.blocks[workspace.params.rank - 1].taps
    cdef PairScore* column_scores = workspace.column_scores
    cdef Py_ssize_t i, k, first, count, stride = workspace.input_stride
    cdef Span scored = Span(0, 0)
    cdef const double* weights
    cdef PairScore score
    cdef label_t winner
    for i in range(outputs.begin, outputs.end):
        first, count = taps.indices[i * taps.max_tap_count], taps.counts[i]
        weights, score = taps.weights + i * taps.max_tap_count, PairScore(0, 0)
        if not scored.begin <= first <= scored.end:
            scored = Span(first, first)
        while scored.end < first + count:
            column_scores[scored.end] = score_column(
                rows, <const label_t*>(workspace.input + scored.end * stride), &pair)
            scored.end += 1
        for k in range(count):
            score.margin += weights[k] * column_scores[first + k].margin
            score.remainder += fabs(weights[k]) * column_scores[first + k].remainder
        if is_decisive(workspace.params, score):
            winner = <label_t>select_from_pair(workspace.params, pair, score)
        else:
            winner = vote_all_labels(
                workspace, rows, <const label_t*>(workspace.input + first * stride), weights, count)
        (<label_t*>(<char*>output + i * workspace.output_stride))[0] = winner


cdef inline PairScore score_column(const Rows* rows, const label_t* column, LabelPair* pair) noexcept nogil:
    """Return the score of `pair` in one column. If it has no second label yet, it takes the first that differs."""
    cdef PairScore score = PairScore(0, 0)
    cdef Py_ssize_t i
    cdef label_t label
    for i in range(rows.count):
        label = load_label(column, rows.offsets[i])
        if label == pair.first:
            score.margin += rows.weights[i]
        elif label == pair.second or pair.first == pair.second:
            pair.second = label
            score.margin -= rows.weights[i]
        else:
            score.remainder += fabs(rows.weights[i])
    return score


cdef inline bint is_decisive(const Params* params, PairScore score) noexcept nogil:
    """Whether no third label can win or tie. The pair's higher score is at least `(1 - remainder + |margin|) / 2`."""
    return 3 * score.remainder + 2 * params.tie_tolerance < 1 + fabs(score.margin)


cdef inline uint64_t select_from_pair(const Params* params, LabelPair pair, PairScore score) noexcept nogil:
    if fabs(score.margin) <= params.tie_tolerance:
        return min(pair.first ^ params.sign_bit, pair.second ^ params.sign_bit) ^ params.sign_bit
    return pair.first if score.margin > 0 else pair.second


cdef label_t vote_all_labels(
    const Workspace* workspace, const Rows* rows, const label_t* input, const double* weights, Py_ssize_t column_count,
) noexcept nogil:
    """Return the winning label of `rows` in the `column_count` columns at `input`, which have `weights`."""
    cdef VoteTable votes = workspace.votes  # a copy, so it is empty
    cdef uint64_t sign_bit = workspace.params.sign_bit
    cdef label_t label, run_label = load_label(input, rows.offsets[0])
    cdef double run_weight = 0  # equal labels in sequence take one lookup
    cdef Py_ssize_t i, j
    for j in range(rows.count):
        for i in range(column_count):
            label = load_label(input, rows.offsets[j] + i * workspace.input_stride)
            if label != run_label:
                add_vote(&votes, run_label ^ sign_bit, run_weight)
                run_label, run_weight = label, 0
            run_weight += rows.weights[j] * weights[i]
    add_vote(&votes, run_label ^ sign_bit, run_weight)
    return <label_t>(select_winner(&votes, workspace.params.tie_tolerance) ^ sign_bit)
