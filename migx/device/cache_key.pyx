"""Keys of the launch and operator caches. They are packed into bytes to minimize the overhead of small calls."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.unicode cimport PyUnicode_1BYTE_DATA, PyUnicode_1BYTE_KIND, PyUnicode_KIND
from libc.string cimport memcpy

cnp.import_array()

cdef enum:
    MAX_KEY_BYTES = 2048
    MAX_NESTING_DEPTH = 3
    MAX_OPERATOR_COUNT = 256

# The key includes each value's type, because 1, 1.0 and True compare equal but are validated differently.
cdef enum TypeTag:
    NONE
    FALSE
    TRUE
    INTEGER
    FLOAT
    STRING
    SEQUENCE
    NUMPY_SCALAR

cdef struct KeyBuffer:
    Py_ssize_t size
    char data[MAX_KEY_BYTES]

cdef dict operators = {}
get_cached_operator, clear_operators = operators.get, operators.clear


cpdef make_cache_key(owner, bytes device_key, arrays, tuple options):
    """Return a key from `owner`, `device_key`, the layouts of `arrays` and the values of `options`.

    Return None if the call is not cacheable: an array is not an aligned ndarray in native byte order, an option has
    an unsupported type, or the key exceeds MAX_KEY_BYTES or MAX_NESTING_DEPTH.
    """
    cdef KeyBuffer key
    key.size = 0
    append_varint(&key, len(arrays))
    for array in arrays:
        if type(array) is not cnp.ndarray or not append_layout(&key, <cnp.ndarray>array):
            return None
    if not append_values(&key, options, MAX_NESTING_DEPTH) or key.size > MAX_KEY_BYTES:
        return None
    return owner, device_key, key.data[:key.size]


def get_or_create_operator(create, *options):
    """Return `create(*options)`, which is cached if `make_cache_key` supports the types of `options`.

    The options include no sizes of the inputs, so that a new shape constructs and validates no operator.
    """
    key = make_cache_key(create, b"", (), options)
    op = operators.get(key)
    if op is None:
        op = create(*options)
        put_cached_operator(key, op)
    return op


def put_cached_operator(key, op):
    """Cache `op` unless `key` is None. A full cache is cleared, as most programs use only a few operators."""
    if key is not None:
        if len(operators) >= MAX_OPERATOR_COUNT:
            operators.clear()
        operators[key] = op


def make_layout_key(args, tensor_type):
    """Return a key for `args` that another library has validated: numbers, lists of numbers and `tensor_type`s."""
    return tuple([
        tuple(arg) if type(arg) is list
        else (arg.dtype, arg.shape, arg.stride()) if is_instance(arg, tensor_type)
        else arg
        for arg in args])


cdef inline bint is_instance(value, value_type) noexcept:
    return PyObject_TypeCheck(value, <PyTypeObject*>value_type)  # isinstance would call the metaclass, which is slow


cdef inline void append_bytes(KeyBuffer* key, const void* data, Py_ssize_t size) noexcept:
    if key.size + size <= MAX_KEY_BYTES:
        memcpy(key.data + key.size, data, size)
    key.size += size


cdef inline void append_varint(KeyBuffer* key, unsigned long long number) noexcept:
    """Append `number` as a varint, 7 bits per byte: hashing dominates the cost of a key, so shorter is faster."""
    cdef unsigned char byte = 128
    while byte >= 128:
        byte, number = number & 127 | (number >= 128) << 7, number >> 7
        append_bytes(key, &byte, 1)


cdef bint append_layout(KeyBuffer* key, cnp.ndarray array) noexcept:
    """Append the dtype, shape and strides of `array`. Return whether it is aligned and in native byte order."""
    cdef int axis
    append_varint(key, cnp.PyArray_TYPE(array))
    append_varint(key, cnp.PyArray_NDIM(array))
    for axis in range(cnp.PyArray_NDIM(array)):
        append_varint(key, cnp.PyArray_DIM(array, axis))
        append_varint(key, cnp.PyArray_STRIDE(array, axis))
    return cnp.PyArray_ISBEHAVED_RO(array)


cdef bint append_values(KeyBuffer* key, values, int remaining_depth) except -1:
    """Append `values`, nested up to `remaining_depth` levels. Return whether all of them could be encoded."""
    cdef double float_value
    cdef int overflow
    append_varint(key, len(values))
    for value in values:
        value_type = type(value)
        if value is None or value_type is bool:
            append_varint(key, TypeTag.NONE if value is None else TypeTag.TRUE if value is True else TypeTag.FALSE)
        elif value_type is int:
            append_varint(key, TypeTag.INTEGER)
            append_varint(key, PyLong_AsLongLongAndOverflow(value, &overflow))
            if overflow:
                return False
        elif value_type is float:
            float_value = value
            append_varint(key, TypeTag.FLOAT)
            append_bytes(key, &float_value, sizeof(float_value))
        elif value_type is str and PyUnicode_KIND(value) == PyUnicode_1BYTE_KIND:
            append_varint(key, TypeTag.STRING)
            append_varint(key, len(<str>value))
            append_bytes(key, PyUnicode_1BYTE_DATA(value), len(<str>value))
        elif value_type is tuple or value_type is list:
            append_varint(key, TypeTag.SEQUENCE)
            if not remaining_depth or len(value) > MAX_KEY_BYTES or not append_values(key, value, remaining_depth - 1):
                return False
        elif isinstance(value, (cnp.integer, cnp.floating)):
            append_varint(key, TypeTag.NUMPY_SCALAR)
            append_values(key, (value.dtype.char, value.tobytes().hex()), 0)
        else:
            return False
    return True
