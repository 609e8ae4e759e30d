"""What `Preprocess` does for each image: validation, placement and tables. It is in Cython, as few calls are cached.

`Preprocess` has the functions that take `op` as its methods.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport rint
from libc.stdint cimport INT32_MAX

from migx.arrays cimport create_dense_layout, find_dtype_name, make_axis_order
from migx.kernels.image.taps cimport ImageFilter, create_fixed_point_filter, create_floating_point_filter
from migx.shape cimport Shape

import numpy as np

from migx.arrays import Layout
from migx.device.launch import Launch
from migx.dtypes import AVERAGED_DTYPES, FLOAT32
from migx.errors import ArgumentError, DTypeError, LimitError, ShapeError
from migx.geometry.resize_table import build_resize_table
from migx.kernels.image.plan import PreprocessPlan
from migx.machine import check_memory

cnp.import_array()

cdef enum:
    MAX_PIXEL_STRIDE = 8  # in pixels; an image whose pixels lie further apart, such as a transposed one, is copied
    MAX_ACCUMULATED_OUTPUTS = 1 << 20  # before a center crop, whose steps are summed as Pillow sums them

# Where a resized image lies along one axis of the result. The offset of its first pixel is negative if it is cropped.
ctypedef (Py_ssize_t, Py_ssize_t) Placement  # resized size, offset


cdef str format_label(op, Py_ssize_t index):
    return f"{op.name}: image {index}" if op.is_batch else f"{op.name}: image"


@cython.binding(True)
def check_images(op, images, bint is_stacked):
    """Validate the shapes of `images`, or of one `(N, H, W, C)` array. Return the channel count that they share."""
    cdef Py_ssize_t index
    cdef Shape image
    cdef tuple dims
    channel_count = None
    for index, image in enumerate(images):
        dims = image.lens[is_stacked:]
        if find_dtype_name(image.dtype) not in AVERAGED_DTYPES:
            raise DTypeError(f"{format_label(op, index)}: expected type {' or '.join(AVERAGED_DTYPES)}, got {image}")
        if not 2 <= len(dims) <= 3 or 0 in dims:
            raise ShapeError(f"{format_label(op, index)}: expected a non-empty (H, W) or (H, W, C), got {image}")
        count = dims[2] if len(dims) == 3 else 1
        if not isinstance(channel_count, int):
            channel_count = count
        elif isinstance(count, int) and count != channel_count:
            raise ShapeError(
                f"{format_label(op, index)}: expected {channel_count} channels, as in the images before, got {image}")
    return channel_count


cdef Py_ssize_t round_size(double size, bint to_nearest) noexcept:
    return <Py_ssize_t>max(1.0, rint(size) if to_nearest else size)


cdef Placement center_axis(Py_ssize_t resized_size, Py_ssize_t output_size) noexcept:
    """An odd pixel of padding is at the end. A crop's offset is rounded to even, as in torchvision."""
    cdef double offset = (output_size - resized_size) / 2.0
    return resized_size, <Py_ssize_t>(offset if offset >= 0 else rint(offset))


cdef (Placement, Placement) place_image(op, double height, double width) except *:
    cdef Py_ssize_t output_height, output_width
    output_height, output_width = op.size
    cdef Py_ssize_t resized_height = output_height, resized_width = output_width
    cdef str fit = op.fit
    cdef bint is_letterbox = fit == "letterbox"
    if fit != "stretch":  # Pillow rounds a letterbox's size, and torchvision truncates the size before a crop
        if (output_height * width < output_width * height) == is_letterbox:
            resized_width = round_size(width * output_height / height, is_letterbox)
        else:
            resized_height = round_size(height * output_width / width, is_letterbox)
    return center_axis(resized_height, output_height), center_axis(resized_width, output_width)


@cython.binding(True)
def compute_placements(op, height, width):
    """Return the resized size and the offset in the result, vertically and horizontally, of a crop of this size."""
    return place_image(op, height, width)


@cython.binding(True)
@cython.wraparound(True)
def list_images(op, arrays):
    """Return each image of the validated inputs as `(H, W, C)`, with its checked crop and its flip."""
    cdef list crops = arrays[-2].tolist(), flips = arrays[-1].tolist() or [False], result = []
    cdef Py_ssize_t index
    cdef cnp.ndarray image
    for index, image in enumerate(arrays[0] if arrays[0].ndim == 4 else arrays[:-2]):
        height, width = <object>image.shape[0], <object>image.shape[1]
        x1, y1, x2, y2 = crop = crops[index % len(crops)] if crops else (0, 0, width, height)
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            raise ArgumentError(
                f"{format_label(op, index)}: crop: expected (x1, y1, x2, y2) with 0 <= x1 < x2 <= {width} "
                f"and 0 <= y1 < y2 <= {height}, got {tuple(crop)}")
        if max(<Py_ssize_t>(x2 - x1), <Py_ssize_t>(y2 - y1)) > INT32_MAX:
            raise LimitError(f"{format_label(op, index)}: expected sides of at most {INT32_MAX}, got {height, width}")
        result.append((image if image.ndim == 3 else image[..., None], crop, flips[index % len(flips)]))
    return result


cdef cnp.ndarray ensure_image_layout(op, cnp.ndarray image, Py_ssize_t index):
    """The kernel reads any strides whose pixels are close together, and any dtype but float64."""
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(image), pixel_stride = max(image.strides[1], -image.strides[1])
    if itemsize < 8 and pixel_stride <= MAX_PIXEL_STRIDE * image.shape[2] * itemsize:
        return image
    check_memory(f"{format_label(op, index)}: a copy", image.size * min(itemsize, 4))
    return np.ascontiguousarray(image, FLOAT32 if itemsize == 8 else image.dtype)


cdef build_visible_table(op, input_size, Placement placement, Py_ssize_t output_size, bint is_flipped):
    cdef Py_ssize_t visible_size = min(placement[0], output_size), skipped_size = max(-placement[1], 0)
    if is_flipped:
        skipped_size = placement[0] - visible_size - skipped_size
    filter_name, antialias, cubic_coeff_a = op.filter_options
    accumulates = filter_name == "round_prefer_ceil" and skipped_size <= MAX_ACCUMULATED_OUTPUTS
    coordinate_mode = "half_pixel_accumulated" if accumulates else "half_pixel"
    return build_resize_table(
        input_size, visible_size, (placement[0], input_size), coordinate_mode, filter_name, antialias, cubic_coeff_a,
        antialias, first_output=skipped_size, always_stores=True)


cdef tuple create_job(op, cnp.ndarray image, bint is_flipped):
    """Return an entry of a `PreprocessPlan`'s `images`."""
    cdef Placement vertical, horizontal
    cdef ImageFilter image_filter = None
    vertical, horizontal = place_image(op, image.shape[0], image.shape[1])
    output_height, output_width = op.size
    rows = build_visible_table(op, image.shape[0], vertical, output_height, False)
    columns = build_visible_table(op, image.shape[1], horizontal, output_width, is_flipped)
    if cnp.PyArray_TYPE(image) == cnp.NPY_UINT8:
        image_filter = create_fixed_point_filter(rows, columns)
    if image_filter is None:
        image_filter = create_floating_point_filter(rows, columns)
    return image, image_filter, max(vertical[1], 0), max(horizontal[1], 0), is_flipped


@cython.binding(True)
def create_launch(op, inputs, Shape shape, device):
    """`inputs` are arrays, not layouts: the plan refers to the images, which may outnumber a launch's tensors."""
    cdef Py_ssize_t index, channel_axis = len(shape.lens) - 3
    cdef list jobs = []
    base = inputs[0] if len(inputs) == 3 else None
    for index, (image, (x1, y1, x2, y2), is_flipped) in enumerate(list_images(op, inputs)):
        image = ensure_image_layout(op, view := image[y1:y2, x1:x2], index)
        base = base if image is view else None
        jobs.append(create_job(op, image, is_flipped))
    axis_order = make_axis_order(len(shape.lens), channel_axis if op.channels_last else None)
    output = create_dense_layout(shape.dtype, shape.lens, axis_order)
    plan = PreprocessPlan(jobs, base, output, op.get_coefficients(shape.lens[channel_axis]), op.swap_rb, device)
    return Launch(op.name, plan, Layout.from_arrays([jobs[0][0] if jobs else inputs[0]]), [output], device)
