"""Shapes, and the validation of an operator's input shapes. They are in Cython because each new shape runs them."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow

from migx.arrays cimport Layout, find_dtype_name, multiply_saturating
from migx.constants cimport MAX_RANK

import operator
from collections.abc import Iterable
from typing import Union

import numpy as np

from migx.dtypes import as_dtype, get_dtype_name
from migx.errors import DTypeError, LimitError, ShapeError, format_value
from migx.machine import check_memory, get_memory_bytes

# The size of an axis: an integer; a symbolic name, bound to one integer per run; or None, unknown until run time.
Size = Union[int, str, None]

cdef Py_ssize_t MEMORY_BYTES = get_memory_bytes()


cdef inline bint is_static_size(size) noexcept:
    cdef int overflow
    return type(size) is int and PyLong_AsLongLongAndOverflow(size, &overflow) >= 0  # -1 on overflow


cdef bint are_static_sizes(tuple sizes) noexcept:
    for size in sizes:
        if not is_static_size(size):
            return False
    return True


cdef as_size(size):
    if size is None or (isinstance(size, str) and size):
        return size
    if not isinstance(size, bool) and isinstance(size, (int, np.integer)) and is_static_size(operator.index(size)):
        return operator.index(size)
    raise ShapeError(
        f"shape: expected each size to be an integer in [0, 2**63), a name or None, got {format_value(size)}"
    )


def format_dims(dims):
    """Format `dims` like a tuple, with "?" for each unknown size."""
    sizes = [
        "?" if size is None else repr(size) if isinstance(size, str) and not size.isidentifier() else str(size)
        for size in dims
    ]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"


@cython.no_gc
cdef class Shape:
    """Shape(dtype, lens=())\n--\n
The dtype and the axis sizes of a tensor.

`dtype` is a supported NumPy dtype or its name. `lens` has one size per axis: an integer; a symbolic name, which
each run binds to one integer; or None if the size is unknown until run time.
"""

    __match_args__ = ("dtype", "lens")

    def __cinit__(self):
        self.lens = ()

    def __init__(self, dtype, lens=()):
        self.set_fields(dtype, lens)

    cdef int set_fields(self, dtype, lens) except -1:
        if type(lens) is not tuple and type(lens) is not list:
            if isinstance(lens, str) or not isinstance(lens, Iterable):
                raise ShapeError(f"shape: expected a sequence of sizes, got {format_value(lens)}")
        self.dtype, self.lens = as_dtype(dtype) if find_dtype_name(dtype) is None else dtype, tuple(lens)
        if not are_static_sizes(self.lens):
            self.lens = tuple([as_size(size) for size in self.lens])
            self.dynamic = not are_static_sizes(self.lens)
        if len(self.lens) > MAX_RANK:
            raise LimitError(f"shape: expected at most {<int>MAX_RANK} axes, got {len(self.lens)}")
        return 0

    @classmethod
    @cython.binding(True)
    def of(cls, array):
        """Return the shape of `array`, which may be any object with `dtype` and `shape` attributes."""
        return create_shape(array.dtype, array.shape) if cls is Shape else cls(array.dtype, array.shape)

    @property
    def ndim(self):
        """The number of axes."""
        return len(self.lens)

    cdef tuple get_static_lens(self):
        if self.dynamic:
            raise ShapeError(f"expected a static shape, got {self}")
        return self.lens

    @property
    def static_lens(self):
        """`lens` as integers. Raises ShapeError if the shape is dynamic."""
        return self.get_static_lens()

    @property
    def nbytes(self):
        """The size in bytes of an array of this shape. Raises ShapeError if the shape is dynamic."""
        size_bytes = self.dtype.itemsize
        for size in self.get_static_lens():
            size_bytes *= size
        return size_bytes

    def is_compatible_with(self, Shape other not None):
        """Return whether `other` has the same dtype and rank, and the same size wherever both sizes are integers."""
        return self.dtype == other.dtype and len(self.lens) == len(other.lens) and all(
            [a == b for a, b in zip(self.lens, other.lens) if isinstance(a, int) and isinstance(b, int)])

    def __eq__(self, other):
        if type(other) is not type(self):
            return NotImplemented
        return self.dtype == (<Shape>other).dtype and self.lens == (<Shape>other).lens

    def __hash__(self):
        return hash((self.dtype, self.lens))

    def __reduce__(self):
        return _restore_shape, (type(self), self.dtype, self.lens), getattr(self, "__dict__", None) or None

    def __str__(self):
        return f"{get_dtype_name(self.dtype)}{format_dims(self.lens)}"

    def __repr__(self):
        return f"Shape({get_dtype_name(self.dtype)!r}, {self.lens!r})"


cdef Shape create_shape(dtype, lens):
    cdef Shape shape = Shape.__new__(Shape)
    shape.set_fields(dtype, lens)
    return shape


def get_shapes(layouts):
    """Return the list of the shapes of `layouts`."""
    cdef Layout layout
    return [create_shape(layout.dtype, layout.shape) for layout in layouts]


def check_result_memory(name, shape):
    """Raise LimitError if the result of operator `name`, of a static `shape` or a tuple of them, exceeds the memory."""
    cdef tuple results = shape if isinstance(shape, tuple) else (shape,)
    cdef Py_ssize_t size, result_bytes
    cdef double total_bytes = 0
    cdef Shape result
    for result in results:
        result_bytes = result.dtype.itemsize
        for size in result.get_static_lens():
            result_bytes = multiply_saturating(result_bytes, max(size, 1))
        total_bytes += result_bytes
    # NumPy also rejects an empty array if the product of its nonzero dimensions overflows.
    if total_bytes > MEMORY_BYTES and (total_bytes >= 2.0 ** 62 or all(results[0].lens)):
        byte_counts = [Shape(result.dtype, [max(size, 1) for size in result.lens]).nbytes for result in results]
        check_memory(f"{name}: the result, {results[0]},", sum(byte_counts))


def _restore_shape(shape_class, dtype, lens):
    """Unpickle a shape, without calling the constructor of a subclass."""
    shape = shape_class.__new__(shape_class)
    Shape.__init__(shape, dtype, lens)
    return shape


cdef class OpaqueShape(Shape):
    """The shape of a value that only ONNX Runtime reads, such as a sequence or a tensor of unknown rank."""

    def __str__(self):
        return "opaque"

    def __repr__(self):
        return "opaque"


OPAQUE = OpaqueShape("uint8", [None])


@cython.final
cdef class ShapeChecks:
    """Chainable checks on an operator's input shapes. Dynamic sizes pass, and are checked again at run time."""

    def __cinit__(self, op, inputs):
        self.op, self.inputs, self.names, self.symbolic_sizes = op, tuple(inputs), (), {}
        cdef Py_ssize_t index
        for index, shape in enumerate(self.inputs):
            if not isinstance(shape, Shape) or isinstance(shape, OpaqueShape):
                raise DTypeError(f"{op.name}: input {index}: expected one Shape, got {format_value(shape)}")

    def has(self, *names, Py_ssize_t optional=0):
        """Check the input count and name the inputs for later checks. The last `optional` inputs may be omitted."""
        cdef Py_ssize_t min_count = len(names) - optional
        if not min_count <= len(self.inputs) <= len(names):
            expected_count = f"{min_count} to {len(names)}" if optional else str(min_count)
            raise ShapeError(
                f"{self.op.name}: expected {expected_count} inputs ({', '.join(names)}), got {len(self.inputs)}"
            )
        self.names = names
        return self

    @cython.boundscheck(True)
    cdef Shape get_input(self, name):
        cdef Py_ssize_t index
        for index in range(len(self.names)):
            if self.names[index] is name:  # names are usually interned
                return self.inputs[index]
        return self.inputs[self.names.index(name)]

    def __getitem__(self, name):
        return self.get_input(name)

    def dtype(self, name, choices):
        """Check that the name of the dtype of input `name` is in `choices`."""
        actual = find_dtype_name(self.get_input(name).dtype)
        if actual not in choices:
            self.fail(name, f"type {' or '.join(choices)}", actual, DTypeError)
        return self

    def same_dtype(self, name, other):
        """Check that input `name` has the dtype of input `other`."""
        actual, expected = self.get_input(name).dtype, self.get_input(other).dtype
        if actual is not expected and actual != expected:
            self.fail(name, f"type {expected} to match {other}", actual, DTypeError)
        return self

    def lens(self, name, *pattern):
        """Check the sizes of input `name` against `pattern`.

        An integer must match exactly, a name must match the same size in every input, and None matches any size.
        """
        return self.check_pattern(name, pattern)

    def static_sizes(self, name, Shape expected not None):
        """Check that input `name` has the rank and the static sizes of `expected`."""
        return self.check_pattern(name, tuple([size if type(size) is int else None for size in expected.lens]))

    cdef check_pattern(self, name, tuple pattern):
        cdef tuple actual = self.get_input(name).lens
        cdef bint is_match = len(actual) == len(pattern)
        cdef Py_ssize_t axis
        for axis in range(min(len(actual), len(pattern))):
            size = self.symbolic_sizes.get(pattern[axis]) if isinstance(pattern[axis], str) else pattern[axis]
            if isinstance(size, int) and isinstance(actual[axis], int) and size != actual[axis]:
                is_match = False
        if not is_match:
            bindings = [f"{size} = {self.symbolic_sizes[size]}" for size in pattern if size in self.symbolic_sizes]
            suffix = f" with {', '.join(bindings)}" if bindings else ""
            self.fail(name, f"shape {format_dims(pattern)}{suffix}", format_dims(actual))
        for axis in range(len(actual)):
            if isinstance(pattern[axis], str) and isinstance(actual[axis], int):
                self.symbolic_sizes[pattern[axis]] = actual[axis]
        return self

    def plane_limit(self, name, Py_ssize_t max_count):
        """Check that the planes of input `name`, `(N, C, ...)`, have at most `max_count` rows and columns."""
        cdef tuple sizes = self.get_input(name).lens
        cdef Py_ssize_t axis, size, row_count = 1, column_count = 1
        for axis in range(2, len(sizes)):
            size = sizes[axis] if type(sizes[axis]) is int else 1
            row_count, column_count = multiply_saturating(row_count, column_count), size
        if max(row_count, column_count) > max_count:
            self.fail(name, f"at most {max_count} rows and columns", self.get_input(name), LimitError)
        return self

    def fail(self, name, expected, actual, error=ShapeError):
        """Raise `error` for input `name`, reporting the `expected` and `actual` values."""
        raise error(f"{self.op.name}: input {self.names.index(name)} ({name}): expected {expected}, got {actual}")


@cython.binding(True)
def check_shapes(op, inputs):
    """Start a chain of checks on the input shapes of `op`, for use in its `compute_shape`.

    For example: `check_shapes(op, inputs).has("x").dtype("x", ["float32"]).lens("x", "N", 4)`. A failed check raises
    ShapeError or DTypeError, naming the operator and the input.
    """
    return ShapeChecks(op, inputs)
