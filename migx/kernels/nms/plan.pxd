from migx.geometry.angles cimport compute_rotation
from migx.kernels.runtime.sort cimport SortEntry
from migx.kernels.runtime.tensor cimport Tensor

cdef enum:
    LEAF_SIZE = 64  # candidates
    FANOUT = 16
    MIN_INDEXED_BOXES = 768  # fewer kept boxes are all tested
    BOUND_FIELD_COUNT = 5  # left, top, right, bottom and the area
    ROTATED_FIELD_COUNT = 6  # the center's x and y, half the width and the height, the cosine and the sine

cdef enum BoxFormat:
    CORNERS
    CENTER
    ROTATED  # in float64

# A list of boxes that suppress each other. The kernel moves the kept entries to the front, and updates `count`.
cdef struct Candidates:
    const char* boxes  # rows of coordinates, in the compute dtype; rotated ones have an angle counter-clockwise
    SortEntry* entries  # by descending score
    Py_ssize_t count, max_output
    double iou_threshold
    BoxFormat box_format


cdef inline double read_box_value(const Tensor* boxes, Py_ssize_t row, int column) noexcept nogil:
    cdef const char* address = boxes.data + row * boxes.strides[0] + column * boxes.strides[1]
    return (<const float*>address)[0] if boxes.itemsize == 4 else (<const double*>address)[0]


cdef inline void read_rotated_box(const double* row, double* fields) noexcept nogil:
    """Write the ROTATED_FIELD_COUNT `fields`. A negative side counts as its magnitude."""
    fields[0], fields[1] = row[0], row[1]
    fields[2], fields[3] = max(row[2], -row[2]) / 2, max(row[3], -row[3]) / 2
    fields[4], fields[5] = compute_rotation(-row[4])  # y points down
