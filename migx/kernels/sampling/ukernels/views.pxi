# The operands of one unit, and conversions that keep the rare dtypes out of line.

cdef enum:
    ROW_PREFETCH_COUNT = 24

cdef struct View:
    char* data  # NULL if the operand is absent
    DTypeCode dtype
    Py_ssize_t itemsize, item_stride, point_stride, channel_stride

# What a block reads and writes. `samples` starts at the block's first item, and all at the task's first channel.
cdef struct BlockOperands:
    View input, samples, gradient
    Py_ssize_t channel_count, item_count, points_per_item
    Span pixels  # of `gradient`; the others belong to other tasks
    const View* prefetched_views  # by role, or NULL
    Py_ssize_t next_item  # the first of the next block


cdef View create_view(const Sampler* sampler, const Tensor* tensors, int role) noexcept nogil:
    """`data` is set for each unit."""
    cdef const Operand* operand = &sampler.operands[role]
    if operand.tensor < 0:
        return View(NULL, get_compute_dtype(), sizeof(compute_t), 0, 0, 0)
    cdef const Tensor* tensor = &tensors[operand.tensor]
    return View(
        NULL, tensor.dtype, tensor.itemsize, get_stride(tensor, operand.item_axis),
        get_stride(tensor, operand.point_axis), get_stride(tensor, operand.channel_axis))


cdef inline char* get_unit_address(
    const Operand* operand, const Tensor* tensor, Py_ssize_t image, Py_ssize_t group,
) noexcept nogil:
    return tensor.data + image * tensor.strides[0] + group * operand.group_step * get_stride(tensor, operand.group_axis)


cdef inline char* get_address(const View* view, Py_ssize_t item, Py_ssize_t point, Py_ssize_t channel) noexcept nogil:
    return view.data + item * view.item_stride + point * view.point_stride + channel * view.channel_stride


cdef inline void prefetch_row(const View* view, Py_ssize_t item, Py_ssize_t element_count) noexcept nogil:
    cdef size_t line, address = <size_t>get_address(view, item, 0, 0)
    for line from address // CACHE_LINE * CACHE_LINE <= line < address + element_count * view.itemsize by CACHE_LINE:
        v.prefetch(<char*>line)


cdef inline void prefetch_next_item(const BlockOperands* operands, Py_ssize_t item) noexcept nogil:
    """Prefetch `item` of the next block. The items of one head lie too far apart for the hardware's prefetcher."""
    cdef const View* views = operands.prefetched_views
    if not views:
        return
    item += operands.next_item
    prefetch_row(&views[<int>Role.COORDINATES], item, 2 * operands.points_per_item)
    prefetch_row(&views[<int>Role.SCALES], item, operands.points_per_item)
    prefetch_row(&views[<int>Role.SAMPLES], item, operands.channel_count)
    if views[<int>Role.COORDINATE_GRADIENT].data:
        prefetch_row(&views[<int>Role.COORDINATE_GRADIENT], item, 2 * operands.points_per_item)
        prefetch_row(&views[<int>Role.SCALE_GRADIENT], item, operands.points_per_item)


cdef vec load_other_dtype(const char* input, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    return load_converted(input, dtype, count)


cdef void store_other_dtype(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    store_elements(output, value, dtype, count)


cdef inline vec load_vector(const char* input, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    """Load `count` elements, clamped to [0, LANES]."""
    count = max(0, min(count, LANES))
    return v.load_partial(input, count) if dtype == get_compute_dtype() else load_other_dtype(input, dtype, count)


cdef inline void store_vector(char* output, vec value, DTypeCode dtype, Py_ssize_t count) noexcept nogil:
    count = max(0, min(count, LANES))
    if dtype == get_compute_dtype():
        v.store_partial(output, value, count)
    else:
        store_other_dtype(output, value, dtype, count)


cdef inline Span get_row_shape(
    View* view, bint is_planar, Py_ssize_t item_count, Py_ssize_t channel_count,
) noexcept nogil:
    """Return the count and the size of contiguous rows, and make `item_stride` the stride between them."""
    if is_planar:
        view.item_stride = view.channel_stride
    return Span(channel_count, item_count) if is_planar else Span(item_count, channel_count)


cdef void copy_items(View input, View output, bint is_planar, Span items, Py_ssize_t channel_count) noexcept nogil:
    """Copy and convert `items`, or write zeros if `input` is absent."""
    cdef char* source = get_address(&input, items.begin, 0, 0)
    cdef char* target = get_address(&output, items.begin, 0, 0)
    cdef Span shape = get_row_shape(&input, is_planar, items.end - items.begin, channel_count)
    cdef Py_ssize_t row, i
    get_row_shape(&output, is_planar, 0, 0)
    if output.item_stride == shape.end * output.itemsize and input.item_stride in (0, shape.end * input.itemsize):
        shape = Span(1, shape.begin * shape.end) if input.item_stride or not input.data else shape
    for row in range(shape.begin):
        if not input.data:
            memset(target, 0, shape.end * output.itemsize)
        for i from 0 <= i < (shape.end if input.data else 0) by LANES:
            v.prefetch(source + i * input.itemsize + ROW_PREFETCH_COUNT * input.item_stride)
            value = load_vector(source + i * input.itemsize, input.dtype, shape.end - i)
            store_vector(target + i * output.itemsize, value, output.dtype, shape.end - i)
        source, target = source + input.item_stride, target + output.item_stride


cdef bint are_samples_finite(BlockOperands operands, bint is_planar) noexcept nogil:
    cdef View* samples = &operands.samples
    cdef Span shape = get_row_shape(samples, is_planar, operands.item_count, operands.channel_count)
    cdef ivec non_finite = v.splat_int(0)
    cdef Py_ssize_t row, i
    for row in range(shape.begin):
        data = samples.data + row * samples.item_stride
        for i from 0 <= i < shape.end by LANES:
            x = load_vector(data + i * samples.itemsize, samples.dtype, shape.end - i)
            non_finite = v.or_int(non_finite, v.to_bits(v.sub(x, x)))
    return not has_nan(v.from_bits(non_finite))
