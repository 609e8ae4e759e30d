"""Partitions the pasting of masks by masks and, if they are few, by rows."""

from libc.math cimport fabs
from libc.string cimport memset

from migx.arithmetic cimport ceil_div
from migx.arrays cimport Layout
from migx.kernels.regions.params cimport PasteParams
from migx.kernels.runtime.executor cimport KernelPlan, Vertex, VertexKernel
from migx.kernels.runtime.partition cimport compute_task_cycles, create_partitioner, set_part
from migx.kernels.runtime.tensor cimport Tensor

from migx.dtypes import get_accumulator_dtype
from migx.errors import ArgumentError
from migx.kernels.runtime.isa import load_function


cdef class PastePlan(KernelPlan):
    cdef PasteParams paste_params
    cdef Py_ssize_t mask_count

    def __init__(self, Layout masks, Layout output, threshold, device):
        cdef Py_ssize_t i, count = output.axes.shape[0], height = output.axes.shape[1], width = output.axes.shape[2]
        cdef double cycles = output.count_bytes() / 4.0
        cdef Vertex vertex
        self.mask_count, self.params = count, &self.paste_params
        self.paste_params = PasteParams(masks.shape[1], masks.shape[2], width, threshold is not None, threshold or 0)
        compute_dtype = get_accumulator_dtype(masks.dtype)
        self.vertex_function = <VertexKernel><size_t>load_function("regions.box", "paste", compute_dtype)
        if not cycles:
            return
        cdef Py_ssize_t tile_count = create_partitioner(cycles, device.tiles).tile_count
        cdef Py_ssize_t task_count = <Py_ssize_t>max(cycles / compute_task_cycles(cycles, tile_count), tile_count)
        cdef Py_ssize_t run_count = min(task_count, count), band_count = min(ceil_div(task_count, run_count), height)
        memset(&vertex, 0, sizeof(Vertex))
        vertex.input.end, vertex.output.end = masks.axes.shape, output.axes.shape
        vertex.scratch = (4 * width + masks.shape[2] + 96) * compute_dtype.itemsize
        for i in range(run_count * band_count):
            set_part(&vertex.input, 0, count, i // band_count, run_count)
            set_part(&vertex.output, 0, count, i // band_count, run_count)
            set_part(&vertex.output, 1, height, i % band_count, band_count)
            vertex.tile = i * tile_count // (run_count * band_count)
            vertex.cost = vertex.output.end[0] - vertex.output.begin[0]
            vertex.cost *= vertex.output.end[1] - vertex.output.begin[1]
            self.add_vertex(&vertex)

    def describe_kernel(self):
        return "paste"

    cdef KernelPlan get_plan_for_values(self, const Tensor* tensors, int thread_count):
        cdef const double* values = <const double*>tensors[1].data
        cdef Py_ssize_t i
        for i in range(4 * self.mask_count):
            if not fabs(values[i]) < 1e300:
                raise ArgumentError(
                    f"paste_masks: boxes, row {i // 4}: expected finite values below 1e300, got {values[i]}")
        return self
