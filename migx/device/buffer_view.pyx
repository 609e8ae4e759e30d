"""Arrays in memory that NumPy does not own: that of the buffer pool or of another library."""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF

from migx.constants cimport MAX_RANK
from migx.kernels.runtime.buffer_pool cimport Buffer, acquire_buffer

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, const cnp.npy_intp*, const cnp.npy_intp*, void*, int, void*,
    )


cdef create_buffer_array(
    Buffer buffer, Py_ssize_t offset, cnp.dtype dtype, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides,
):
    """Return an array at byte `offset` of `buffer`. If `buffer` is None, NumPy allocates the memory."""
    Py_INCREF(dtype)  # PyArray_NewFromDescr steals a reference
    array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, rank, <const cnp.npy_intp*>shape, <const cnp.npy_intp*>strides,
        NULL if buffer is None else buffer.data + offset, 0 if buffer is None else cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    if buffer is not None:
        cnp.set_array_base(array, buffer)
    return array


def view_address(size_t address, cnp.dtype dtype not None, shape):
    """Return a contiguous array at `address`. The array does not keep that memory alive."""
    cdef cnp.npy_intp dims[MAX_RANK]
    cdef int axis, rank = len(shape)
    if rank > MAX_RANK:
        raise ValueError(f"expected at most {MAX_RANK} axes, got {rank}")
    for axis in range(rank):
        dims[axis] = shape[axis]
    Py_INCREF(dtype)
    return PyArray_NewFromDescr(cnp.ndarray, dtype, rank, dims, NULL, <void*>address, cnp.NPY_ARRAY_WRITEABLE, NULL)


cdef class BufferView:
    """The storage of a program's value: one of a run's memory blocks, a byte offset into it, and a layout."""

    def __init__(self, Py_ssize_t block_id, Py_ssize_t block_bytes, Py_ssize_t offset, layout):
        self.block_id, self.block_bytes, self.offset = block_id, block_bytes, offset
        self.dtype, self.rank = layout.dtype, len(layout.shape)
        for axis in range(self.rank):
            self.shape[axis], self.strides[axis] = layout.shape[axis], layout.strides[axis]

    cpdef create_array(self, dict blocks):
        """Return an array over this view. Its block is allocated and added to `blocks` if it is missing."""
        cdef Buffer buffer = blocks.get(self.block_id)
        if buffer is None:
            blocks[self.block_id] = buffer = acquire_buffer(self.block_bytes, "an array")
        return create_buffer_array(buffer, self.offset, self.dtype, self.rank, self.shape, self.strides)


cpdef allocate_array(layout):
    """Return an uninitialized array with `layout`, allocated from the buffer pool."""
    return BufferView(0, layout.nbytes, 0, layout).create_array({})


def find_misplaced_inputs(arrays, cnp.ndarray output not None, offsets, Py_ssize_t span_bytes):
    """Return the indices of the `arrays` that do not start at their byte `offsets` in `output`.

    Return None if one of them starts elsewhere in the first `span_bytes` of `output`.
    """
    cdef Py_ssize_t index, offset
    misplaced_indices = []
    for index in range(len(arrays)):
        offset = cnp.PyArray_BYTES(<cnp.ndarray?>arrays[index]) - cnp.PyArray_BYTES(output)
        if offset < 0 or offset != offsets[index]:
            if 0 <= offset < span_bytes:
                return None
            misplaced_indices.append(index)
    return misplaced_indices
