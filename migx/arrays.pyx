"""Conversion of arguments to arrays that kernels can read, and array layouts."""

cimport cython
cimport numpy as cnp
from cpython.pyport cimport PY_SSIZE_T_MAX

from migx.constants cimport MAX_RANK

import sys

import numpy as np

from migx.dtypes import ALL_DTYPES, INT64, get_dtype_code, get_dtype_name
from migx.errors import DTypeError, LimitError, ShapeError, format_choice_error, format_value
from migx.machine import check_memory

cnp.import_array()

cdef enum:
    MIN_DENSE_RUN_LENGTH = 16  # with a shorter innermost axis, adjacent pixels must be contiguous too

cdef extern from *:
    bint __builtin_mul_overflow(Py_ssize_t, Py_ssize_t, Py_ssize_t*)

cdef extern from "numpy/arrayobject.h":
    tuple PyArray_IntTupleFromIntp(int, const cnp.npy_intp*)

cdef enum:
    MAX_TYPE_NUMBER = 511  # NumPy numbers the dtypes of other packages, such as bfloat16, from 256

# By NumPy's type number, for the supported dtypes that have been seen.
cdef list dtype_names = [None] * (MAX_TYPE_NUMBER + 1)
cdef signed char dtype_codes[MAX_TYPE_NUMBER + 1]


cdef str find_dtype_name(dtype):
    """Return the interned name of `dtype`, or None unless it is a supported NumPy dtype in native byte order."""
    if not isinstance(dtype, cnp.dtype):
        return None
    cdef int type_number = (<cnp.dtype>dtype).type_num
    if not 0 <= type_number <= MAX_TYPE_NUMBER or not cnp.PyArray_IsNativeByteOrder((<cnp.dtype>dtype).byteorder):
        return None
    if dtype_names[type_number] is None and get_dtype_name(dtype) in ALL_DTYPES:
        dtype_codes[type_number] = get_dtype_code(dtype)
        dtype_names[type_number] = sys.intern(get_dtype_name(dtype))
    return dtype_names[type_number]


cdef int find_dtype_code(dtype) except -1:
    """Return `get_dtype_code(dtype)`, without a Python call for the dtypes that `find_dtype_name` finds."""
    return get_dtype_code(dtype) if find_dtype_name(dtype) is None else dtype_codes[(<cnp.dtype>dtype).type_num]


cdef Py_ssize_t multiply_saturating(Py_ssize_t a, Py_ssize_t b) noexcept:
    """Return the product of two non-negative numbers, or PY_SSIZE_T_MAX on overflow."""
    cdef Py_ssize_t product
    return PY_SSIZE_T_MAX if __builtin_mul_overflow(a, b, &product) else product


def as_array(value, label):
    """Convert `value` to an aligned array in native byte order, copying only if necessary. `label` prefixes errors."""
    return convert_value(value, label, -1)


def as_input_arrays(values, operator_name):
    """Apply `as_array` to the inputs of an operator."""
    cdef Py_ssize_t index
    return [convert_value(value, operator_name, index) for index, value in enumerate(values)]


def are_same_objects(first, second):
    """Return whether the sequences `first` and `second` hold identical objects in the same order."""
    cdef Py_ssize_t index
    if len(first) != len(second):
        return False
    for index in range(len(first)):
        if first[index] is not second[index]:
            return False
    return True


cdef format_label(label, Py_ssize_t input_index):
    return label if input_index < 0 else f"{label}: input {input_index}"


cdef convert_value(value, label, Py_ssize_t input_index):
    if type(value) is not cnp.ndarray:
        value = _convert_to_array(value, format_label(label, input_index))
    cdef cnp.ndarray array = value
    if find_dtype_name(array.descr) is None and get_dtype_name(array.descr) not in ALL_DTYPES:
        label = format_label(label, input_index)
        raise DTypeError(format_choice_error(f"{label}: dtype", str(value.dtype), ALL_DTYPES))
    if array.ndim > MAX_RANK:
        raise LimitError(f"{format_label(label, input_index)}: expected at most {<int>MAX_RANK} axes, got {array.ndim}")
    if cnp.PyArray_ISBEHAVED_RO(array):
        return value
    check_memory(f"{format_label(label, input_index)}: a copy", value.nbytes)
    return value.astype(value.dtype.newbyteorder("="), order="C")


def _has_masked_elements(value):
    if isinstance(value, (list, tuple)):
        return bool(value) and not isinstance(value[0], (int, float)) and any(map(_has_masked_elements, value))
    return hasattr(value, "mask") and bool(np.ma.is_masked(value))


def _convert_to_array(value, label):
    first_item = value[0] if isinstance(value, (list, tuple)) and value else value
    if hasattr(first_item, "__dask_graph__") and first_item.__dask_graph__() is not None:
        raise DTypeError(
            f"{label}: got a Dask array, which would be fully loaded; use migx.dask, or call compute() first"
        )
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            _check_materialized(value)
            return np.from_dlpack(value)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        error_type = ShapeError if isinstance(value, (list, tuple)) else DTypeError
        raise error_type(f"{label}: cannot read a {type(value).__name__} as a CPU array: {error}") from error
    if _has_masked_elements(value):
        raise DTypeError(f"{label}: got an array with masked elements; call filled() first")
    if array.dtype.kind in "OUS":
        raise DTypeError(f"{label}: expected an array of numbers, got {format_value(value)}")
    return array


def _check_materialized(tensor):
    """Raise BufferError if a PyTorch tensor's memory does not hold its values, which its DLPack export ignores."""
    if not hasattr(tensor, "is_neg") or not tensor.is_cpu or not tensor.numel():
        return
    if tensor.is_neg():
        raise BufferError("its memory holds the negated values; call resolve_neg() first")
    last_index = tensor.storage_offset() + sum(
        [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    storage = tensor.untyped_storage()
    if not storage.data_ptr() or storage.nbytes() <= last_index * tensor.element_size():
        raise BufferError("it has no memory that holds its values, as its storage is absent or was freed")


def as_indices(array):
    """Convert `array` to int64. Larger uint64 values saturate, so they stay out of range instead of wrapping to -1."""
    if array.dtype == np.uint64:
        array = np.minimum(array, np.uint64(np.iinfo(INT64).max))
    return array.astype(INT64, copy=False)


@cython.final
@cython.no_gc
cdef class Layout:
    """The dtype, shape and byte strides of an array."""

    def __init__(self, dtype, shape, strides):
        self.set_shape(dtype, tuple(shape))
        if len(strides) != self.axes.rank:
            raise ShapeError(f"layout: expected a stride for each axis of {shape}, got {strides}")
        for axis in range(self.axes.rank):
            self.axes.strides[axis] = strides[axis]

    cdef int set_shape(self, dtype, tuple shape) except -1:
        cdef int axis
        if len(shape) > MAX_RANK:
            raise LimitError(f"shape: expected at most {<int>MAX_RANK} axes, got {len(shape)}")
        self.dtype, self.shape = dtype, shape
        self.axes.rank, self.axes.itemsize = len(shape), cnp.PyDataType_ELSIZE(<cnp.dtype?>dtype)
        for axis in range(self.axes.rank):
            self.axes.shape[axis] = shape[axis]
        return 0

    @staticmethod
    def from_array(array):
        """Return the layout of `array`."""
        return create_array_layout(array)

    @staticmethod
    def from_element_strides(dtype, shape, strides):
        """Return the layout whose `strides` count elements, as PyTorch's do."""
        cdef Layout layout = Layout(dtype, shape, strides)
        cdef int axis
        for axis in range(layout.axes.rank):
            layout.axes.strides[axis] *= layout.axes.itemsize
        return layout

    @staticmethod
    def from_arrays(arrays):
        """Return the list of the layouts of `arrays`."""
        return [create_array_layout(array) for array in arrays]

    @staticmethod
    def create_dense(dtype, shape, order=None):
        """Return a contiguous layout. `order` lists the axes from outermost to innermost; the default is C order."""
        return create_dense_layout(dtype, tuple(shape), tuple(order or make_axis_order(min(len(shape), MAX_RANK))))

    cdef Py_ssize_t count_bytes(self) noexcept:
        """Return the size of the elements in bytes, or PY_SSIZE_T_MAX on overflow."""
        cdef Py_ssize_t axis, size_bytes = self.axes.itemsize
        for axis in range(self.axes.rank):
            size_bytes = multiply_saturating(size_bytes, self.axes.shape[axis])
        return size_bytes

    @property
    def ndim(self):
        return self.axes.rank

    @property
    def strides(self):
        return tuple([self.axes.strides[axis] for axis in range(self.axes.rank)])

    @property
    def element_strides(self):
        return tuple([self.axes.strides[axis] // self.axes.itemsize for axis in range(self.axes.rank)])

    @property
    def nbytes(self):
        return self.count_bytes()

    @property
    def order(self):
        """The axes from outermost to innermost."""
        keys = [(-abs(self.axes.strides[axis]), self.axes.shape[axis] > 1, axis) for axis in range(self.axes.rank)]
        return [key[2] for key in sorted(keys)]

    def has_same_strides(self, Layout other not None):
        """Return whether `other` has the same stride on every axis of size 2 or more."""
        cdef Py_ssize_t axis
        for axis in range(self.axes.rank):
            if self.axes.strides[axis] != other.axes.strides[axis] and self.axes.shape[axis] > 1:
                return False
        return self.axes.rank == other.axes.rank

    def is_subarray_layout(self, dense_layout):
        """Return whether this could be a slice of a contiguous array with the axis order of `dense_layout`."""
        order = dense_layout.order
        min_stride = self.dtype.itemsize
        for axis in reversed(order):
            if self.shape[axis] > 1:
                if self.strides[axis] < min_stride:
                    return False
                min_stride = self.strides[axis] * self.shape[axis]
        return has_dense_axes(self, tuple(order), 1)

    def __eq__(self, other):
        return isinstance(other, Layout) and (
            (self.dtype, self.shape, self.strides) == (other.dtype, other.shape, other.strides))

    def __hash__(self):
        return hash((self.dtype, self.shape, self.strides))

    def __reduce__(self):
        return Layout, (self.dtype, self.shape, self.strides)

    def __repr__(self):
        return f"Layout({self.dtype}, {self.shape}, {self.strides})"


cdef Layout create_layout(dtype, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides):
    cdef Layout layout = Layout.__new__(Layout)
    cdef int axis
    layout.set_shape(dtype, tuple([shape[axis] for axis in range(rank)]))
    for axis in range(rank):
        layout.axes.strides[axis] = strides[axis]
    return layout


cdef Layout create_array_layout(value):
    cdef cnp.ndarray array = <cnp.ndarray?>value
    cdef Layout layout = Layout.__new__(Layout)
    read_axes(array, &layout.axes)
    layout.dtype, layout.shape = array.descr, PyArray_IntTupleFromIntp(array.ndim, array.shape)
    return layout


cdef Layout create_dense_layout(dtype, tuple shape, tuple order):
    """Return a contiguous layout. Its strides saturate, as it may be created before its size is validated."""
    cdef Layout layout = Layout.__new__(Layout)
    layout.set_shape(dtype, shape)
    cdef Py_ssize_t axis, stride_bytes = layout.axes.itemsize
    for axis in reversed(order):
        check_axis(&layout.axes, axis)
        layout.axes.strides[axis] = stride_bytes
        stride_bytes = multiply_saturating(stride_bytes, max(layout.axes.shape[axis], 1))
    return layout


cdef inline int check_axis(const Axes* axes, Py_ssize_t axis) except -1:
    if not 0 <= axis < axes.rank:
        raise IndexError(f"expected an axis in [0, {axes.rank}), got {axis}")
    return 0


cdef int read_axes(array, Axes* axes) except -1:
    """Fill `axes` from a `Layout` or a NumPy array."""
    cdef int axis
    if isinstance(array, Layout):
        axes[0] = (<Layout>array).axes
        return 0
    cdef cnp.ndarray values = <cnp.ndarray?>array
    if values.ndim > MAX_RANK:
        raise LimitError(f"shape: expected at most {<int>MAX_RANK} axes, got {values.ndim}")
    axes.rank, axes.itemsize = values.ndim, cnp.PyArray_ITEMSIZE(values)
    for axis in range(axes.rank):
        axes.shape[axis], axes.strides[axis] = values.shape[axis], values.strides[axis]
    return 0


cdef bint has_dense_axes(array, tuple order, Py_ssize_t axis_count) except -1:
    """Return whether the last `axis_count` axes of size 2 or more in `order` are contiguous, or `array` is empty."""
    cdef Axes axes
    cdef int axis
    read_axes(array, &axes)
    cdef Py_ssize_t stride_bytes = axes.itemsize
    for axis in reversed(order):
        check_axis(&axes, axis)
        if axis_count and axes.shape[axis] > 1:
            if axes.strides[axis] != stride_bytes:
                return 0 in array.shape
            stride_bytes *= axes.shape[axis]
            axis_count -= 1
    return True


# By rank, then by the axis that is moved to the end. The last entry of a rank is C order.
cdef list AXIS_ORDERS = [
    [tuple([*range(axis), *range(axis + 1, rank), axis]) for axis in range(rank)] or [()]
    for rank in range(MAX_RANK + 1)]


@cython.boundscheck(True)
@cython.wraparound(True)
cpdef tuple make_axis_order(Py_ssize_t rank, innermost_axis=None):
    """Return the axes from outermost to innermost: C order, with `innermost_axis` moved to the end."""
    return AXIS_ORDERS[rank][-1 if innermost_axis is None else innermost_axis]


cdef bint is_innermost(const Axes* axes, int axis) noexcept:
    cdef bint has_later_axis = False
    cdef int later_axis
    for later_axis in range(axis + 1, axes.rank):
        if axes.shape[later_axis] > 1:
            if -axes.itemsize <= axes.strides[later_axis] <= axes.itemsize:
                return False
            has_later_axis = True
    return has_later_axis and axes.shape[axis] > 1 and axes.strides[axis] == axes.itemsize


cpdef bint is_innermost_axis(array, unsigned char axis) except -1:
    """Return whether `axis` is the contiguous one although a later axis has size 2 or more, as in channels-last."""
    cdef Axes axes
    read_axes(array, &axes)
    return is_innermost(&axes, axis)


cpdef tuple get_axis_order(array):
    """Return the axis order in memory of an (N, C, ...) array: C order or channels-last."""
    cdef Axes axes
    read_axes(array, &axes)
    return make_axis_order(axes.rank, 1 if is_innermost(&axes, 1) else None)


cdef inline Py_ssize_t get_sort_stride(const Axes* axes, int axis) noexcept:
    """Broadcast axes are outermost."""
    return max(axes.strides[axis], -axes.strides[axis]) or PY_SSIZE_T_MAX


cpdef tuple infer_axis_order(array):
    """Return the axes of `array` by decreasing stride.

    Return C order if only axes outside the innermost two are permuted, or if no axis is contiguous.
    """
    cdef Axes axes
    cdef int order[MAX_RANK]
    cdef int i, axis, count = 0
    read_axes(array, &axes)
    for axis in range(axes.rank):  # a stable insertion sort
        if axes.shape[axis] > 1:
            i, count = count, count + 1
            while i and get_sort_stride(&axes, order[i - 1]) < get_sort_stride(&axes, axis):
                order[i], i = order[i - 1], i - 1
            order[i] = axis
    if count < 2 or axes.strides[order[count - 1]] != axes.itemsize:
        return make_axis_order(axes.rank)
    cdef int innermost_axis = order[count - 1], inversion_count = 0, max_outer_axis = 0
    for i in range(count - 2):
        inversion_count += order[i] > order[i + 1]
        max_outer_axis = max(max_outer_axis, order[i])
    if max_outer_axis <= order[count - 2] < innermost_axis:
        return make_axis_order(axes.rank)
    if not inversion_count:
        return make_axis_order(axes.rank, innermost_axis)
    return tuple([axis for axis in range(axes.rank) if axes.shape[axis] <= 1] + [order[i] for i in range(count)])


def find_permuted_order(array):
    """Return the axis order of an (N, C, ...) array, or None if it is C order or channels-last."""
    order = infer_axis_order(array)
    return None if order == get_axis_order(array) else order


def is_contiguous(array):
    """Return whether an array or a `Layout` is contiguous in C order."""
    return has_dense_axes(array, make_axis_order(len(array.shape)), MAX_RANK)


def ensure_dense_axes(array, order, Py_ssize_t axis_count):
    """Return `array`, copied into `order` unless its innermost `axis_count` axes of size 2 or more are contiguous.

    For a `Layout`, return the layout that its array would get.
    """
    if has_dense_axes(array, tuple(order), axis_count):
        return array
    if type(array) is Layout:
        return create_dense_layout(array.dtype, array.shape, tuple(order))
    check_memory("a contiguous copy of an input", array.nbytes)
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order).tolist())


def ensure_dense_run(array, tuple order):
    """Return `array`, copied unless its innermost axis is dense, and also the next axis if the innermost is short."""
    cdef Py_ssize_t axis, run_length = 1
    for axis in order:
        run_length = array.shape[axis] if array.shape[axis] > 1 else run_length
    return ensure_dense_axes(array, order, 2 if run_length < MIN_DENSE_RUN_LENGTH else 1)
