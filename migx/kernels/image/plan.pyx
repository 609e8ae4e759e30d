"""Partitions calls of the image ukernel into vertices."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport INFINITY
from libc.string cimport memset

from migx.arithmetic cimport ceil_div, round_up
from migx.arrays cimport find_dtype_code
from migx.constants cimport MAX_RANK, DTypeCode
from migx.geometry.axis_table cimport Span
from migx.kernels.image.params cimport (
    RESULT_FRACTION_BITS, ImageResize, ImageTaps, ImageView, Normalization, PanelCapacity, ResizeImageFunction,
    get_column_bytes, get_scratch_bytes, get_tap_span,
)
from migx.kernels.image.taps cimport ImageFilter
from migx.kernels.runtime.executor cimport KernelPlan, Region, Vertex
from migx.kernels.runtime.loop_nest cimport (
    Loop, LoopNest, add_loop, advance_loop_nest, init_loop_nest, make_loop, pop_contiguous_loop,
)
from migx.kernels.runtime.partition cimport Partitioner, compute_task_cycles, create_partitioner, select_tile
from migx.kernels.runtime.tensor cimport Tensor

from migx.dtypes import FLOAT32
from migx.kernels.runtime import isa

cnp.import_array()

cdef dict ukernel_modules = {}  # by instruction set

cdef enum:
    PANEL_BYTES = 24 << 10  # of each buffer of columns. Panels that fit L1 are slower, as their rows are short
    MIN_PANEL_WINDOWS = 6  # adjacent panels both reduce the inputs that they share
    MAX_WINDOW_CHANNELS = 32  # further channels go to other panels
    MIN_VERTEX_WIDTH = 64

cdef struct ResizeParams:
    ResizeImageFunction resize_image
    ImageResize job  # without its views and spans, which each vertex sets
    int rank, row_axis, column_axis
    int axis_order[MAX_RANK]

cdef struct PlacedImage:
    ImageResize job  # without its output
    Py_ssize_t top, left  # in the output
    bint is_flipped

cdef struct PreprocessParams:
    ResizeImageFunction resize_image
    PlacedImage* images
    const float* padding  # the normalized value of each channel
    int channel_axis  # of the output; the rows and the columns follow it
    bint swaps_channels
    bint has_relative_addresses  # the images' addresses are offsets from the first tensor


cdef class ImagePlan(KernelPlan):
    cdef ResizeImageFunction resize_image
    cdef Py_ssize_t vector_bytes
    cdef Partitioner partitioner
    cdef double task_cycles

    def __cinit__(self):
        if (ukernels := ukernel_modules.get(isa.current)) is None:
            ukernels = ukernel_modules[isa.current] = isa.load_ukernels("image.float32", FLOAT32)
        self.resize_image, self.vector_bytes = <ResizeImageFunction><size_t>ukernels.address, ukernels.vector_bytes

    cdef void init_job(self, ImageResize* job, ImageFilter image_filter, Py_ssize_t tile_bytes) noexcept:
        """Set the taps and the capacity of `job`, from its `is_horizontal_first` and `channel_count`."""
        cdef const ImageTaps* first = &image_filter.first.taps
        cdef const ImageTaps* second = &image_filter.second.taps
        job.row_taps = second if job.is_horizontal_first else first
        job.column_taps = first if job.is_horizontal_first else second
        job.intermediate_bits = image_filter.intermediate_bits
        job.can_overshoot = image_filter.first.gain * image_filter.second.gain > 1 + 1e-9
        cdef Py_ssize_t window_size = job.column_taps.tap_count, column_count = PANEL_BYTES // self.vector_bytes
        cdef Py_ssize_t input_bytes, row_count = self.vector_bytes // (2 if job.intermediate_bits else 4)
        if job.is_horizontal_first:
            row_count = round_up(max(96, MIN_PANEL_WINDOWS * job.row_taps.tap_count), row_count)
        job.capacity = PanelCapacity(
            max(column_count, MIN_PANEL_WINDOWS * window_size * min(job.channel_count, MAX_WINDOW_CHANNELS)),
            column_count, row_count)
        while get_scratch_bytes(job, self.vector_bytes) > tile_bytes and (
            job.capacity.input_columns > window_size or job.capacity.output_columns > 1
        ):
            # Tall windows need many rows of results, and then narrower inputs would only add to the halo.
            input_bytes = get_column_bytes(job.capacity.input_columns, self.vector_bytes)
            if 3 * input_bytes >= tile_bytes or job.capacity.output_columns == 1:
                job.capacity.input_columns = max(window_size, job.capacity.input_columns * 2 // 3)
            job.capacity.output_columns = max(1, job.capacity.output_columns * 2 // 3)

    cdef double estimate_cycles(self, const ImageResize* job) noexcept:
        """A vector of int16 costs about 2 cycles per tap, and 8 for its transposition."""
        cdef Span rows = get_tap_span(job.row_taps, job.rows), columns = get_tap_span(job.column_taps, job.columns)
        cdef double height = job.rows.end - job.rows.begin, width = job.columns.end - job.columns.begin
        cdef double cycles = (columns.end - columns.begin) * (8 + 2 * job.row_taps.tap_count)
        cycles += width * (8 + 2 * job.column_taps.tap_count + 8 * (job.normalization.scales != NULL))
        if job.is_horizontal_first:
            height = max(height, <double>(rows.end - rows.begin) / 2)
        return cycles * height * job.channel_count * (1 if job.intermediate_bits else 3) / self.vector_bytes

    cdef void init_partition(self, double cycles, Py_ssize_t tile_count) noexcept:
        self.partitioner = create_partitioner(cycles, tile_count)
        self.task_cycles = compute_task_cycles(cycles, self.partitioner.tile_count)

    cdef void set_input_region(self, Vertex* vertex) noexcept:
        """Set `vertex.input` from `vertex.output`."""

    cdef int add_tasks(self, Vertex vertex, double cycles, const int* axes, const int* grains, int count) except -1:
        """Add `vertex` as tasks of about `task_cycles`, split along `count` `axes` in turn at multiples of `grains`."""
        if not count or cycles < 2 * self.task_cycles:
            vertex.tile, vertex.cost = select_tile(&self.partitioner, cycles), <Py_ssize_t>cycles
            self.partitioner.assigned_cycles += cycles
            self.set_input_region(&vertex)
            return self.add_vertex(&vertex)
        cdef int axis = axes[0]
        cdef Py_ssize_t i, begin = vertex.output.begin[axis], size = vertex.output.end[axis] - begin
        cdef Py_ssize_t grain_count = ceil_div(size, grains[0])
        cdef Py_ssize_t task_count = min(grain_count, <Py_ssize_t>(cycles / self.task_cycles))
        for i in range(task_count):
            vertex.output.begin[axis] = begin + grain_count * i // task_count * grains[0]
            vertex.output.end[axis] = begin + min(size, grain_count * (i + 1) // task_count * grains[0])
            task_cycles = cycles * (vertex.output.end[axis] - vertex.output.begin[axis]) / size
            # Splitting rows costs more than a slight imbalance.
            self.add_tasks(vertex, task_cycles, axes + 1, grains + 1, count - 1 if grains[0] == 1 or (
                grain_count < 4 * self.partitioner.tile_count and task_cycles > 4 * self.task_cycles) else 0)
        return 0


cdef class ResizeUint8Plan(ImagePlan):
    """Resizes two axes of a uint8 tensor in fixed point."""

    cdef ResizeParams resize
    cdef ImageFilter image_filter

    def __init__(
        self, ImageFilter image_filter, int first_axis, int second_axis, output_shape, axis_order, device,
        bint clips_intermediate,
    ):
        """`clips_intermediate` requires `first_axis` to follow `second_axis` in `axis_order`."""
        cdef ResizeParams* params = &self.resize
        cdef ImageResize* job = &params.job
        cdef int[MAX_RANK] grains
        cdef double plane_count = 1
        cdef int dim, axis, column_dim = 0
        cdef Vertex vertex
        self.image_filter, self.params, self.vertex_function = image_filter, params, run_resize_vertex
        memset(&vertex, 0, sizeof(Vertex))
        params.resize_image, params.rank = self.resize_image, len(axis_order)
        for dim, axis in enumerate(axis_order):
            params.axis_order[dim], vertex.output.end[axis], grains[dim] = axis, output_shape[axis], 1
            if axis in (first_axis, second_axis):
                params.row_axis, params.column_axis, column_dim = params.column_axis, axis, dim
                plane_count, job.channel_count = plane_count * max(job.channel_count, 1), 1
            else:
                job.channel_count = max(job.channel_count, 1) * vertex.output.end[axis]
        job.is_horizontal_first, job.clips_intermediate = params.column_axis == first_axis, clips_intermediate
        job.rows, job.columns = get_span(&vertex.output, params.row_axis), get_span(&vertex.output, params.column_axis)
        self.init_job(job, image_filter, device.tile_bytes)
        grains[axis_order.index(params.row_axis)], grains[column_dim] = job.capacity.rows, MIN_VERTEX_WIDTH
        cdef double cycles = plane_count * self.estimate_cycles(job)
        vertex.scratch = get_scratch_bytes(job, self.vector_bytes)
        self.init_partition(cycles, device.tiles)
        self.add_tasks(vertex, cycles, params.axis_order, grains, column_dim + 1)

    def describe_kernel(self):
        return "image_horizontal_first" if self.resize.job.is_horizontal_first else "image_vertical_first"

    def get_input_range(self, int axis, Py_ssize_t begin, Py_ssize_t end):
        """Return the range of inputs along `axis` that outputs `begin` to `end` read."""
        cdef Span inputs = self.get_input_span(axis, Span(begin, end))
        return inputs.begin, inputs.end

    cdef Span get_input_span(self, int axis, Span outputs) noexcept:
        if axis == self.resize.row_axis:
            return get_tap_span(self.resize.job.row_taps, outputs)
        return get_tap_span(self.resize.job.column_taps, outputs) if axis == self.resize.column_axis else outputs

    cdef void set_input_region(self, Vertex* vertex) noexcept:
        cdef int axis
        for axis in range(self.resize.rank):
            set_span(&vertex.input, axis, self.get_input_span(axis, get_span(&vertex.output, axis)))

    def count_table_bytes(self):
        return self.image_filter.first.nbytes + self.image_filter.second.nbytes


cdef inline Span get_span(const Region* region, int axis) noexcept nogil:
    return Span(region.begin[axis], region.end[axis])


cdef inline void set_span(Region* region, int axis, Span span) noexcept nogil:
    region.begin[axis], region.end[axis] = span.begin, span.end


cdef inline ImageView get_view(const Tensor* tensor, int row_axis, int column_axis) noexcept nogil:
    return ImageView(
        tensor.data, tensor.dtype, tensor.itemsize, tensor.strides[row_axis], tensor.strides[column_axis], 1)


cdef void run_resize_vertex(
    const void* data, const Tensor* tensors, const Vertex* vertex, char* scratch,
) noexcept nogil:
    """The other axes become channels if they are innermost and contiguous, and else a loop over planes."""
    cdef const ResizeParams* params = <const ResizeParams*>data
    cdef ImageResize job = params.job
    cdef char* input = tensors[0].data
    cdef char* output = tensors[1].data
    cdef LoopNest nest
    cdef int dim, axis
    init_loop_nest(&nest)
    for dim in range(params.rank):
        axis = params.axis_order[dim]
        if axis != params.row_axis and axis != params.column_axis:
            span = get_span(&vertex.output, axis)
            add_loop(&nest, make_loop(span.end - span.begin, tensors[0].strides[axis], tensors[1].strides[axis], 0, 0))
            input += span.begin * tensors[0].strides[axis]
            output += span.begin * tensors[1].strides[axis]
    cdef Loop channels = pop_contiguous_loop(&nest, 1, 1)
    job.input = get_view(&tensors[0], params.row_axis, params.column_axis)
    job.output = get_view(&tensors[1], params.row_axis, params.column_axis)
    job.rows, job.columns = get_span(&vertex.output, params.row_axis), get_span(&vertex.output, params.column_axis)
    job.channel_count = channels.count
    while True:
        job.input.data, job.output.data = input + nest.offsets[0], output + nest.offsets[1]
        params.resize_image(&job, scratch)
        if not advance_loop_nest(&nest):
            return


cdef class PreprocessPlan(ImagePlan):
    """Resizes and normalizes images of any sizes. A vertex's `level` is the index of its image."""

    cdef PreprocessParams preprocess
    cdef list owners  # of the memory that `preprocess` points to
    cdef Py_ssize_t table_bytes

    def __init__(self, list images, cnp.ndarray base, output, cnp.ndarray coefficients, bint swaps_channels, device):
        """Each of `images` is `(array, filter, top, left, is_flipped)`, with the axes (H, W, C).

        If all are views of `base`, the plan does not retain them, and runs on any first tensor with its layout.
        The rows of `coefficients` are each output channel's scale, scale for fixed point, bias and padding.
        """
        cdef PreprocessParams* params = &self.preprocess
        cdef const float* scales = <const float*>cnp.PyArray_DATA(coefficients)
        cdef Py_ssize_t i, channel_count, height, width, tile_bytes = device.tile_bytes
        cdef double cycles = 0
        cdef ImageFilter image_filter
        cdef PlacedImage* image
        cdef int channel_axis = len(output.shape) - 3
        sizes = output.shape[channel_axis:]
        channel_count, height, width = sizes
        self.owners, self.params, self.vertex_function = [coefficients], params, run_preprocess_vertex
        params[0] = PreprocessParams(
            self.resize_image, <PlacedImage*>PyMem_Calloc(len(images), sizeof(PlacedImage)),
            scales + 3 * channel_count, channel_axis, swaps_channels, base is not None)
        if not params.images:
            raise MemoryError
        for i in range(len(images)):
            image = &params.images[i]
            array, image_filter, image.top, image.left, image.is_flipped = images[i]
            image.job.input, image.job.channel_count = get_array_view(array), channel_count
            image.job.input.data -= <size_t>cnp.PyArray_BYTES(base) if base is not None else 0
            self.owners.append((array if base is None else None, image_filter))
            self.table_bytes += sizeof(PlacedImage) + image_filter.first.nbytes + image_filter.second.nbytes
            image.job.rows, image.job.columns = Span(0, image_filter.first.size), Span(0, image_filter.second.size)
            self.init_job(&image.job, image_filter, tile_bytes)
            init_normalization(&image.job, scales)
            cycles += self.estimate_cycles(&image.job)
            cycles += (height * width - image.job.rows.end * image.job.columns.end) * channel_count / 4.0
        self.init_partition(cycles, device.tiles)
        for i in range(len(images)):
            self.add_image(i, height, width)

    def __dealloc__(self):
        PyMem_Free(self.preprocess.images)

    @property
    def has_relative_addresses(self):
        return self.preprocess.has_relative_addresses

    def count_table_bytes(self):
        return self.table_bytes

    def describe_kernel(self):
        is_fixed_point = self.vertex_count and self.preprocess.images[0].job.intermediate_bits
        return "image_vertical_first" if is_fixed_point else "image_floating_point"

    cdef int add_image(self, Py_ssize_t index, Py_ssize_t height, Py_ssize_t width) except -1:
        """Add the vertices of an image, and of the padding before and after it along either axis."""
        cdef const PlacedImage* image = &self.preprocess.images[index]
        cdef int channel_axis = self.preprocess.channel_axis
        cdef int[2] axes = [channel_axis + 1, channel_axis + 2]
        cdef int[2] grains = [image.job.capacity.rows, MIN_VERTEX_WIDTH]
        cdef Py_ssize_t[4] rows = [0, image.top, image.top + image.job.rows.end, height]
        cdef Py_ssize_t[4] columns = [0, image.left, image.left + image.job.columns.end, width]
        cdef Vertex vertex
        cdef double cycles
        cdef int i, j
        memset(&vertex, 0, sizeof(Vertex))
        vertex.level, vertex.scratch = index, get_scratch_bytes(&image.job, self.vector_bytes)
        set_span(&vertex.output, 0, Span(index, index + 1))
        set_span(&vertex.output, channel_axis, Span(0, image.job.channel_count))
        for i in range(3):
            for j in range(3):
                set_span(&vertex.output, axes[0], Span(rows[i], rows[i + 1]))
                set_span(&vertex.output, axes[1], Span(columns[j], columns[j + 1]))
                cycles = (rows[i + 1] - rows[i]) * (columns[j + 1] - columns[j]) * image.job.channel_count / 4.0
                if cycles:
                    self.add_tasks(vertex, self.estimate_cycles(&image.job) if i == j == 1 else cycles, axes, grains, 2)
        return 0

    cdef void set_input_region(self, Vertex* vertex) noexcept:
        cdef ImageResize job = get_vertex_job(&self.preprocess, vertex)
        if job.row_taps:
            set_span(&vertex.input, 0, get_tap_span(job.row_taps, job.rows))
            set_span(&vertex.input, 1, get_tap_span(job.column_taps, job.columns))
            set_span(&vertex.input, 2, Span(0, job.channel_count))


cdef ImageView get_array_view(cnp.ndarray array) except *:
    return ImageView(
        cnp.PyArray_BYTES(array), <DTypeCode>find_dtype_code(array.descr), cnp.PyArray_ITEMSIZE(array),
        cnp.PyArray_STRIDE(array, 0), cnp.PyArray_STRIDE(array, 1), cnp.PyArray_STRIDE(array, 2))


cdef void init_normalization(ImageResize* job, const float* coefficients) noexcept:
    """Results are clipped to the range of an integer dtype, as a resize in that dtype would be."""
    cdef Normalization* normalization = &job.normalization
    cdef float level_count = 1 << 8 * min(job.input.itemsize, 2)
    normalization[0] = Normalization(coefficients, coefficients + 2 * job.channel_count, -INFINITY, INFINITY)
    if job.input.dtype in (DTypeCode.UINT8, DTypeCode.UINT16):
        normalization.low, normalization.high = 0, level_count - 1
    elif job.input.dtype in (DTypeCode.INT8, DTypeCode.INT16):
        normalization.low, normalization.high = -level_count / 2, level_count / 2 - 1
    if job.intermediate_bits:
        normalization.scales += job.channel_count
        normalization.high *= 1 << RESULT_FRACTION_BITS


cdef ImageResize get_vertex_job(const PreprocessParams* params, const Vertex* vertex) noexcept nogil:
    """Return the job of `vertex`, with spans relative to its image. Padding has no taps."""
    cdef const PlacedImage* image = &params.images[vertex.level]
    cdef ImageResize job = image.job
    cdef Span rows = get_span(&vertex.output, params.channel_axis + 1)
    cdef Span columns = get_span(&vertex.output, params.channel_axis + 2)
    job.rows = Span(rows.begin - image.top, rows.end - image.top)
    job.columns = Span(columns.begin - image.left, columns.end - image.left)
    if image.is_flipped:
        job.columns = Span(image.job.columns.end - job.columns.end, image.job.columns.end - job.columns.begin)
    if not (0 <= job.rows.begin < image.job.rows.end and 0 <= job.columns.begin < image.job.columns.end):
        job.row_taps, job.normalization.biases = NULL, params.padding
    return job


cdef void run_preprocess_vertex(
    const void* data, const Tensor* tensors, const Vertex* vertex, char* scratch,
) noexcept nogil:
    """Flipping and swapping channels are negative strides."""
    cdef const PreprocessParams* params = <const PreprocessParams*>data
    cdef const PlacedImage* image = &params.images[vertex.level]
    cdef ImageResize job = get_vertex_job(params, vertex), alpha
    cdef ImageView* output = &job.output
    job.input.data += <size_t>tensors[0].data if params.has_relative_addresses else 0
    output[0] = get_view(&tensors[1], params.channel_axis + 1, params.channel_axis + 2)
    output.channel_stride = tensors[1].strides[params.channel_axis]
    output.data += vertex.level * tensors[1].strides[0] + image.top * output.row_stride
    output.data += (image.left + image.is_flipped * (image.job.columns.end - 1)) * output.pixel_stride
    if image.is_flipped:
        output.pixel_stride *= -1
    if params.swaps_channels:
        alpha = job
        alpha.input.data += 3 * job.input.channel_stride
        alpha.output.data += 3 * output.channel_stride
        alpha.normalization.scales += 3
        alpha.normalization.biases += 3
        alpha.channel_count -= 3
        params.resize_image(&alpha, scratch)
        job.input.data += 2 * job.input.channel_stride
        job.input.channel_stride, job.channel_count = -job.input.channel_stride, 3
    params.resize_image(&job, scratch)
