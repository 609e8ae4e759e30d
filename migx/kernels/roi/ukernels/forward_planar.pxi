# RoiAlign for few channels. Each box is then a resize of a crop, and runs on the separable kernels.

from cython cimport floating
from libc.math cimport fabs

cdef enum:
    SPARSE_COLUMNS_PER_TAP = 6  # above this, `try_gather_bins` applies
    MIN_BUFFER_ROWS = 8  # for `resize_horizontal_first`, where a bin spans at most 5 rows

# One box. In `input` and `output`, `outer_stride` is between planes and `axis_stride` between rows.
cdef struct Crop:
    const RoiParams* params
    const Box* box
    const RoiScratch* scratch
    AxisView input, output
    Py_ssize_t plane_count, pixel_size, width  # pixel_size: interleaved channels
    Py_ssize_t top, bottom  # the range of output rows


cdef Py_ssize_t compute_planar_buffer_bytes(const RoiParams* params) noexcept nogil:
    cdef Py_ssize_t lane_count = params.kernels.lane_count, output_width = round_up(params.bin_counts[2], lane_count)
    cdef Py_ssize_t pixel_count = max(round_up(params.max_width, lane_count), MIN_BUFFER_ROWS * output_width)
    return max(params.buffer_bytes, pixel_count * params.channel_count * params.kernels.itemsize)


cdef inline AxisView get_buffer_view(const Crop* crop, Py_ssize_t width, Py_ssize_t* row_count) noexcept nogil:
    """View the intermediate buffer as planes of `width` columns, and set `row_count` to the rows that fit in each."""
    cdef const KernelTable* kernels = &crop.params.kernels
    cdef Py_ssize_t row_bytes = round_up(width * crop.pixel_size, kernels.lane_count) * kernels.itemsize
    row_count[0] = crop.params.buffer_bytes // (crop.plane_count * row_bytes)
    return AxisView(crop.scratch.column_sums, kernels.dtype, kernels.itemsize, row_count[0] * row_bytes, row_bytes, 0)


cdef inline AxisView skip_rows(AxisView view, Py_ssize_t row_count) noexcept nogil:
    view.data += row_count * view.axis_stride
    return view


cdef inline void reduce_crop_horizontal(
    const Crop* crop, AxisView input, AxisView output, Py_ssize_t row_count, PermuteTable* table,
) noexcept nogil:
    """Reduce `row_count` rows of each plane. Build `table` first if its `data` is NULL."""
    cdef const KernelTable* kernels = &crop.params.kernels
    cdef Py_ssize_t _, row, offset, pixel_size = crop.pixel_size
    cdef AxisReduction horizontal = AxisReduction(
        ReduceOp.SUM, crop.box.columns,
        AxisView(input.data, input.dtype, input.itemsize, input.axis_stride, pixel_size * input.itemsize, 0),
        AxisView(output.data, output.dtype, output.itemsize, output.axis_stride, pixel_size * output.itemsize, 0),
        row_count, crop.width, pixel_size, 0, NULL, True, NULL)
    if not table.data:
        table.data, table.load_format = crop.scratch.row_cache, LoadFormat.WIDENED
        table.capacity_bytes = compute_transpose_bytes(
            kernels.lane_count, kernels.itemsize, crop.width, horizontal.taps.output_count, pixel_size)
        kernels.build_permute_table(&horizontal, table)
    for _ in range(crop.plane_count):
        if input.data != crop.scratch.column_sums:
            for row in range(row_count):
                for offset from 0 <= offset < crop.width * pixel_size * input.itemsize by CACHE_LINE:
                    prefetch(horizontal.input.data + row * input.axis_stride + offset)
        kernels.reduce_horizontal(&horizontal, table, kernels.reduce_vertical)
        horizontal.input.data += input.outer_stride
        horizontal.output.data += output.outer_stride


cdef inline void resize_vertical_first(const Crop* crop) noexcept nogil:
    cdef Py_ssize_t top, row_count
    cdef AxisView buffer = get_buffer_view(crop, crop.width, &row_count)
    cdef AxisReduction vertical = AxisReduction(
        ReduceOp.SUM, crop.box.rows, crop.input, buffer, crop.plane_count, 0, crop.width * crop.pixel_size, 0, NULL,
        False, NULL)
    cdef PermuteTable table
    table.data = NULL
    if row_count > 4:
        row_count -= row_count % 4
    for top from crop.top <= top < crop.bottom by row_count:
        vertical.taps = slice_taps(&crop.box.rows, top, min(row_count, crop.bottom - top))
        crop.params.kernels.reduce_vertical(&vertical)
        reduce_crop_horizontal(crop, buffer, skip_rows(crop.output, top), vertical.taps.output_count, &table)


cdef inline void resize_horizontal_first(const Crop* crop) noexcept nogil:
    cdef const Taps* taps = &crop.box.rows
    cdef Py_ssize_t top = crop.top, width = crop.params.bin_counts[2], row_count, end, low, high, next_low, next_high
    cdef AxisView buffer = get_buffer_view(crop, width, &row_count)
    cdef AxisReduction vertical = AxisReduction(
        ReduceOp.SUM, taps[0], buffer, crop.output, crop.plane_count, 0, width * crop.pixel_size, 0, NULL, True, NULL)
    cdef PermuteTable table
    table.data = NULL
    while top < crop.bottom:
        end, low, high = top, crop.box.end[1], 0
        while end < crop.bottom:  # add output rows while their input rows, `low` to `high`, fit in the buffer
            if taps.counts[end]:
                next_low = min(low, taps.indices[end * taps.max_tap_count])
                next_high = max(high, taps.indices[get_end_tap(taps, end) - 1] + 1)
                if next_high - next_low > row_count:
                    break
                low, high = next_low, next_high
            end += 1
        if low < high:
            reduce_crop_horizontal(crop, skip_rows(crop.input, low), buffer, high - low, &table)
        vertical.taps = slice_taps(taps, top, end - top)
        vertical.input, vertical.output = skip_rows(buffer, -low), skip_rows(crop.output, top)
        crop.params.kernels.reduce_vertical(&vertical)
        top = end


cdef inline void gather_bins(const Crop* crop, int tap_count, floating zero) noexcept nogil:
    """Compute each bin directly from its `tap_count` x `tap_count` pixels. The type of `zero` selects the dtype."""
    cdef const Taps* rows = &crop.box.rows
    cdef const Taps* columns = &crop.box.columns
    cdef Py_ssize_t itemsize = sizeof(floating), pixel_stride = crop.pixel_size * itemsize
    cdef Py_ssize_t y, x, offset, channel, channel_count = crop.params.channel_count
    cdef Py_ssize_t input_stride = crop.input.outer_stride if crop.pixel_size == 1 else itemsize  # between channels
    cdef Py_ssize_t output_stride = crop.output.outer_stride if crop.pixel_size == 1 else itemsize
    cdef const char* inputs[MAX_LIVE_ROWS]
    cdef floating row_weights[MAX_LIVE_ROWS]
    cdef floating total, column_sum
    cdef char* output
    cdef int i, j
    for y in range(crop.top, crop.bottom):
        for channel in range(channel_count):
            for i in range(tap_count):
                inputs[i] = skip_rows(crop.input, rows.indices[y * tap_count + i]).data + channel * input_stride
                row_weights[i] = <floating>rows.weights[y * tap_count + i]
            output = skip_rows(crop.output, y).data + channel * output_stride
            for x in range(columns.output_count):
                total = zero
                for j in range(tap_count):
                    offset = columns.indices[x * tap_count + j] * pixel_stride
                    column_sum = row_weights[0] * (<const floating*>(inputs[0] + offset))[0]
                    for i in range(1, tap_count):
                        column_sum += row_weights[i] * (<const floating*>(inputs[i] + offset))[0]
                    total += <floating>columns.weights[x * tap_count + j] * column_sum
                (<floating*>(output + x * pixel_stride))[0] = total


cdef inline bint has_uniform_tap_count(const Taps* taps, int tap_count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(taps.output_count):
        if taps.counts[i] != tap_count:
            return False
    return taps.max_tap_count == tap_count


cdef inline bint try_gather_bins(const Crop* crop, int tap_count) noexcept nogil:
    """Run `gather_bins` if the samples are sparse, or return False. It is 1.2-1.5x faster than reading every column."""
    cdef const Box* box = crop.box
    if not (
        crop.width > SPARSE_COLUMNS_PER_TAP * box.column_tap_count and crop.input.dtype == crop.params.kernels.dtype
        and has_uniform_tap_count(&box.columns, tap_count) and has_uniform_tap_count(&box.rows, tap_count)
    ):
        return False
    if crop.input.dtype == DTypeCode.FLOAT32:
        gather_bins(crop, tap_count, <float>0)
    else:
        gather_bins(crop, tap_count, <double>0)
    return True


cdef void run_planar(const void* context, const Tensor* tensors, const Vertex* vertex, char* arena) noexcept nogil:
    cdef const RoiParams* params = <const RoiParams*>context
    cdef const Tensor* map = &tensors[params.map_tensor + vertex.level]
    cdef const Tensor* pooled = &tensors[params.pooled_tensor]
    cdef Py_ssize_t i, plane
    cdef RoiScratch scratch = partition_roi_scratch(params, vertex, arena)
    cdef Crop crop
    crop.params, crop.scratch, crop.top, crop.bottom = params, &scratch, vertex.output.begin[2], vertex.output.end[2]
    crop.pixel_size = params.channel_count if params.channels_last else 1
    crop.plane_count = params.channel_count // crop.pixel_size
    crop.input = AxisView(NULL, map.dtype, map.itemsize, map.strides[1], map.strides[2], 0)
    crop.output = AxisView(NULL, pooled.dtype, pooled.itemsize, pooled.strides[1], pooled.strides[2], 0)
    for i in range(vertex.output.begin[0], vertex.output.end[0]):
        crop.box = load_box(params, i, vertex.output.end[0], &scratch)
        crop.width = crop.box.end[2] - crop.box.begin[2]
        crop.input.data = map.data + crop.box.image * map.strides[0] + crop.box.begin[2] * map.strides[3]
        crop.output.data = pooled.data + crop.box.index * pooled.strides[0]
        if not crop.box.column_count:
            for plane in range(crop.plane_count):
                memset(skip_rows(crop.output, crop.top).data + plane * pooled.strides[1], 0,
                       (crop.bottom - crop.top) * pooled.strides[2])
        elif try_gather_bins(&crop, 4) or try_gather_bins(&crop, 2):
            continue
        elif fabs(crop.box.axes[1].bin_size) <= 1.25 and crop.box.end[1] < 1 << 20:  # beyond, float32 widens a bin
            resize_horizontal_first(&crop)  # the more expensive reduction, on fewer rows
        else:
            resize_vertical_first(&crop)
