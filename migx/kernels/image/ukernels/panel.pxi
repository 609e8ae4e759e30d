# A panel is the part of an image that goes through scratch at a time. There each element of its rows has a column: a
# vector with one lane per row. A horizontal tap is then a whole vector, for any channel count, stride or scale.

cdef enum:
    MAX_PANEL_CHANNELS = 128
    MAX_PIXEL_GAP = 8  # unused input elements between pixels, up to which reading them is faster than skipping them
    SLOT_BYTES = 8
    MAX_SLOTS = 64

# Maps a panel's elements to columns. A run is contiguous in the image: the whole row, a pixel, or a channel.
cdef struct PanelLayout:
    Py_ssize_t run_count, run_size
    Py_ssize_t run_offset, run_stride  # in bytes, from the start of the image's row
    Py_ssize_t origin, pixel_step, channel_step  # the column of the first pixel's first channel, and the steps from it
    bint is_planar  # each run is a channel

cdef struct Panel:
    Span rows, columns, channels  # of the output
    PanelLayout input, output
    Py_ssize_t first_input_column, max_gap
    # Where small windows lie far apart, each is gathered into a slot of columns, and the inputs between are skipped.
    bint has_slots
    int slot_offsets[MAX_SLOTS]  # in bytes, from `input.run_offset`
    int slot_columns[MAX_SLOTS]  # of each window's first pixel
    char* input_columns
    char* output_columns
    char* results  # row-major
    Py_ssize_t result_stride
    # Of the channels in turn, repeated so that a vector can start at any of them.
    float scales[MAX_PANEL_CHANNELS + LANES]
    float biases[MAX_PANEL_CHANNELS + LANES]


cdef PanelLayout compute_layout(const ImageView* view, Span pixels, Span channels, Py_ssize_t max_gap) noexcept nogil:
    cdef Py_ssize_t pixel_count = pixels.end - pixels.begin, channel_count = channels.end - channels.begin
    cdef Py_ssize_t pixel_step = view.pixel_stride // view.itemsize, channel_step = view.channel_stride // view.itemsize
    cdef Py_ssize_t pixel_extent = pixel_step * (pixel_count - 1), channel_extent = channel_step * (channel_count - 1)
    cdef PanelLayout layout = PanelLayout(1, 0, 0, 0, 0, pixel_step, channel_step, False)
    if channel_count > 1 and labs(channel_step) > labs(pixel_step):
        layout.run_count, layout.run_stride, layout.is_planar = channel_count, view.channel_stride, True
        layout.channel_step, channel_extent = labs(pixel_extent) + 1, 0
    elif labs(pixel_step) > labs(channel_extent) + 1 + max_gap:
        layout.run_count, layout.run_stride = pixel_count, view.pixel_stride
        layout.pixel_step, pixel_extent = labs(channel_extent) + 1, 0
    layout.run_size = labs(pixel_extent) + labs(channel_extent) + 1
    layout.origin = max(0, -pixel_extent) + max(0, -channel_extent)
    layout.run_offset = (
        pixels.begin * view.pixel_stride + channels.begin * view.channel_stride - layout.origin * view.itemsize)
    return layout


cdef inline Py_ssize_t count_input_columns(const ImageResize* job, const Panel* panel, Span pixels) noexcept nogil:
    cdef PanelLayout layout = compute_layout(&job.input, pixels, panel.channels, panel.max_gap)
    return layout.run_count * layout.run_size


cdef bint prefers_slots(const ImageResize* job, const Panel* panel) noexcept nogil:
    """Whether a window fits a slot, and the slots leave out at least half of the inputs."""
    cdef PanelLayout row = compute_layout(&job.input, get_tap_span(job.column_taps, job.columns), panel.channels, 0)
    return (
        row.run_count == 1 and job.capacity.input_columns >= SLOT_BYTES
        and 2 * SLOT_BYTES * (job.columns.end - job.columns.begin) <= row.run_size <= INT_MAX
        and count_input_columns(job, panel, Span(0, job.column_taps.tap_count)) <= SLOT_BYTES)


cdef void assign_slots(const ImageResize* job, Panel* panel) noexcept nogil:
    """Each slot starts at its window, or before it so as to end within the row."""
    cdef Span inputs = get_tap_span(job.column_taps, job.columns)
    cdef PanelLayout row = compute_layout(&job.input, inputs, panel.channels, 0)
    cdef Py_ssize_t i, start, count = panel.columns.end - panel.columns.begin
    cdef Py_ssize_t origin = compute_layout(&job.input, Span(0, job.column_taps.tap_count), panel.channels, 0).origin
    panel.input, panel.first_input_column = row, 0
    panel.input.origin, panel.input.run_size = 0, round_up(count * SLOT_BYTES, VECTOR_BYTES)
    for i in range(panel.input.run_size // SLOT_BYTES):
        start = job.column_taps.first_indices[panel.columns.begin + min(i, count - 1)] - inputs.begin
        start = row.origin + start * row.pixel_step
        panel.slot_offsets[i] = min(start - origin, row.run_size - SLOT_BYTES)
        panel.slot_columns[i] = i * SLOT_BYTES + start - panel.slot_offsets[i]


cdef void select_channels(const ImageResize* job, Panel* panel, Py_ssize_t first_channel) noexcept nogil:
    """Give `panel` as many channels as leave room for two windows, and at least one."""
    cdef Py_ssize_t i, count = min(job.channel_count - first_channel, <Py_ssize_t>MAX_PANEL_CHANNELS)
    cdef Span windows = Span(0, 2 * job.column_taps.tap_count if job.row_taps else 0)
    count = min(count, job.capacity.output_columns)
    panel.channels, panel.max_gap = Span(first_channel, first_channel + count), MAX_PIXEL_GAP
    while windows.end and count_input_columns(job, panel, windows) > job.capacity.input_columns and panel.max_gap:
        count, panel.max_gap = (count + 1) // 2, MAX_PIXEL_GAP if count > 1 else 0
        panel.channels.end = first_channel + count
    panel.has_slots = job.intermediate_bits and job.row_taps and prefers_slots(job, panel)
    for i in range(count + LANES if job.normalization.scales else 0):
        panel.scales[i] = job.normalization.scales[first_channel + i % count]
        panel.biases[i] = job.normalization.biases[first_channel + i % count]


cdef Py_ssize_t select_width(const ImageResize* job, const Panel* panel) noexcept nogil:
    """Return the output pixels per panel that split the rows evenly, and fit on average."""
    cdef Py_ssize_t halo, total, width = job.columns.end - job.columns.begin
    cdef Py_ssize_t count = ceil_div(width, job.capacity.output_columns // (panel.channels.end - panel.channels.begin))
    if panel.has_slots:
        count = max(count, ceil_div(width, min(<Py_ssize_t>MAX_SLOTS, job.capacity.input_columns // SLOT_BYTES)))
    elif job.row_taps:
        halo = count_input_columns(job, panel, Span(0, job.column_taps.tap_count))
        total = count_input_columns(job, panel, get_tap_span(job.column_taps, job.columns))
        count = max(count, ceil_div(total - halo, max(1, job.capacity.input_columns - halo - VECTOR_BYTES // 4)))
    return ceil_div(width, count)


cdef inline void select_columns(const ImageResize* job, Panel* panel, Span columns) noexcept nogil:
    """Give `panel` the first of `columns` whose inputs fit."""
    cdef Span inputs
    while job.row_taps and not panel.has_slots:
        inputs = get_tap_span(job.column_taps, columns)
        panel.input = compute_layout(&job.input, inputs, panel.channels, panel.max_gap)
        panel.first_input_column = inputs.begin
        if panel.input.run_count * panel.input.run_size <= job.capacity.input_columns:
            break
        columns.end -= 1 + (columns.end - columns.begin) // 32
    panel.columns, panel.output = columns, compute_layout(&job.output, columns, panel.channels, 0)
    if panel.has_slots:
        assign_slots(job, panel)


cdef inline const char* get_input_column(const Panel* panel, Py_ssize_t channel) noexcept nogil:
    """Return where pixel 0 of the image would have its column for the panel's `channel`."""
    return panel.input_columns + VECTOR_BYTES * (
        panel.input.origin + channel * panel.input.channel_step - panel.first_input_column * panel.input.pixel_step)


cdef inline char* get_output_column(const Panel* panel, Py_ssize_t channel) noexcept nogil:
    """Return the column of the panel's first output pixel."""
    return panel.output_columns + VECTOR_BYTES * (panel.output.origin + channel * panel.output.channel_step)
