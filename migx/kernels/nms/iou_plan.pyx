"""Partitions a matrix of rotated IoUs into blocks."""

from libc.math cimport fabs
from libc.string cimport memset

from migx.arithmetic cimport ceil_div
from migx.kernels.nms.plan cimport read_box_value
from migx.kernels.runtime.executor cimport KernelPlan, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport create_partitioner, set_part
from migx.kernels.runtime.tensor cimport Tensor

from migx.dtypes import FLOAT64
from migx.errors import ArgumentError
from migx.kernels.runtime.isa import load_function

cdef enum:
    MAX_BLOCK_COLUMNS = 1024  # so that their centers and radii stay in L1
    TASKS_PER_TILE = 2  # each converts its columns again


cdef class IouPlan(KernelPlan):
    cdef Py_ssize_t counts[2]
    cdef bint clockwise

    def __init__(self, Py_ssize_t row_count, Py_ssize_t column_count, bint clockwise, device):
        cdef double cycles = row_count * (100.0 + 2 * column_count)
        cdef Py_ssize_t i, tile_count = create_partitioner(cycles, device.tiles).tile_count
        cdef Py_ssize_t task_count = TASKS_PER_TILE * tile_count if tile_count > 1 else 1
        cdef Py_ssize_t strip_count = ceil_div(column_count, MAX_BLOCK_COLUMNS)
        cdef Py_ssize_t band_count = min(ceil_div(task_count, max(strip_count, 1)), row_count)
        cdef Vertex vertex
        self.counts[0], self.counts[1] = row_count, column_count
        self.clockwise, self.params = clockwise, &self.clockwise
        self.vertex_function = <VertexKernel><size_t>load_function("nms.greedy", "iou_matrix", FLOAT64)
        memset(&vertex, 0, sizeof(Vertex))
        vertex.scratch, vertex.input.end[1] = 8 * sizeof(double) * (MAX_BLOCK_COLUMNS + 16), 5
        for i in range(band_count * strip_count):
            set_part(&vertex.input, 0, row_count, i // strip_count, band_count)
            set_part(&vertex.output, 0, row_count, i // strip_count, band_count)
            set_part(&vertex.output, 1, column_count, i % strip_count, strip_count)
            vertex.tile, vertex.cost = i * tile_count // (band_count * strip_count), 1
            self.add_vertex(&vertex)

    def describe_kernel(self):
        return "iou_matrix"

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int thread_count):
        cdef Py_ssize_t i
        cdef int k
        for k in range(2):
            for i in range(5 * self.counts[k]):
                if not fabs(value := read_box_value(&tensors[k], i // 5, i % 5)) < 1e100:
                    raise ArgumentError(
                        f"box_iou_rotated: boxes{k + 1}, row {i // 5}: expected finite values below 1e100, got {value}")
        return self
