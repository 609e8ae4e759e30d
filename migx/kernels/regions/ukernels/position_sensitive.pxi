# Each bin of a position-sensitive box reads channels of its own, so the loops visit one bin of all boxes at a time.
# The values of a few adjacent bins are staged, since a bin alone would touch a cache line for each channel.


cdef inline BinRun create_bin_run(const RegionParams* params, Span boxes) noexcept nogil:
    cdef BinRun run
    run.boxes, run.count = params.boxes + boxes.begin, boxes.end - boxes.begin
    run.stride = min(params.bin_counts[1], STAGED_BINS) * params.vector_count
    return run


cdef void pool_by_bin(
    const RegionParams* params, const Tensor* tensors, const Vertex* vertex, Span channels, Packed* input, vec* staged,
) noexcept nogil:
    cdef const Tensor* output = &tensors[params.output_tensor]
    cdef BinRun run = create_bin_run(params, Span(vertex.output.begin[0], vertex.output.end[0]))
    cdef Py_ssize_t i, bin, row, first, column_count = params.bin_counts[1]
    for row in range(vertex.output.begin[2], vertex.output.end[2]):
        for first from vertex.output.begin[3] <= first < vertex.output.end[3] by STAGED_BINS:
            bins = Span(row * column_count + first, row * column_count + min(first + STAGED_BINS, vertex.output.end[3]))
            for bin in range(bins.begin, bins.end):
                input.source = select_channels(
                    tensors, vertex.input.begin[0], channels, params.bin_counts[0] * column_count, bin)
                if input.pixels:
                    transfer_rectangle(False, input.source, input)
                run.row, run.column = row, bin - row * column_count
                run.values = staged + (bin - bins.begin) * params.vector_count
                compute_averages(params, input, &run)
            for i in range(run.count):
                prefetch_next_box(output, run.boxes + i, channels, bins)
                transfer_bins(True, params, output, run.boxes + i, channels, bins, staged + i * run.stride)


cdef void scatter_by_bin(
    const RegionParams* params, const Tensor* tensors, const Vertex* vertex, Span channels, const Packed* gradient,
    vec* staged,
) noexcept nogil:
    cdef const Tensor* output = &tensors[params.output_tensor]
    cdef BinRun run = create_bin_run(params, Span(vertex.input.begin[0], vertex.input.end[0]))
    cdef Py_ssize_t i, bin, row, first, column_count = params.bin_counts[1]
    for row in range(params.bin_counts[0]):
        for first from 0 <= first < column_count by STAGED_BINS:
            bins = Span(row * column_count + first, row * column_count + min(first + STAGED_BINS, column_count))
            for i in range(run.count):
                if overlaps_rows(run.boxes + i, row, gradient.rows):
                    prefetch_next_box(tensors, run.boxes + i, channels, bins)
                    transfer_bins(False, params, tensors, run.boxes + i, channels, bins, staged + i * run.stride)
            for bin in range(bins.begin, bins.end):
                memset(gradient.pixels, 0, count_packed_bytes(gradient))
                run.row, run.column = row, bin - row * column_count
                run.values = staged + (bin - bins.begin) * params.vector_count
                scatter_averages(params, gradient, &run)
                transfer_rectangle(True, select_channels(
                    output, vertex.output.begin[0], channels, params.bin_counts[0] * column_count, bin), gradient)
