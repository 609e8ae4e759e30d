"""A two-step reduction, for too few outputs to parallelize: reduce parts of each window, then the partial results."""

from migx.arithmetic cimport round_up
from migx.constants cimport DTypeCode
from migx.kernels.runtime.executor cimport KernelPlan
from migx.kernels.runtime.tensor cimport CACHE_LINE, Tensor

import numpy as np

from migx.dtypes import get_dtype_code


cdef class GlobalSplitPlan(KernelPlan):
    """Its tensors are x and the output. The partial results are at the start of the scratch."""

    cdef KernelPlan first, second
    cdef Tensor partials
    cdef Py_ssize_t partial_bytes
    cdef object layout

    def __init__(self, KernelPlan first, KernelPlan second, layout):
        """`first` reduces x to partial results with `layout`, and `second` reduces those to the output."""
        self.first, self.second, self.layout = first, second, layout
        self.partials.dtype = <DTypeCode><int>get_dtype_code(layout.dtype)
        self.partials.itemsize = layout.dtype.itemsize
        for axis, stride in enumerate(layout.strides):
            self.partials.strides[axis] = stride
        self.partial_bytes = round_up(layout.nbytes, CACHE_LINE)
        self.peak_scratch_bytes = self.partial_bytes + max(first.peak_scratch_bytes, second.peak_scratch_bytes)

    cdef Py_ssize_t precompute_tables(self, const Tensor* tensors) except -1:
        cdef Tensor[3] operands = [tensors[0], self.partials, tensors[1]]
        return self.first.precompute_tables(&operands[0]) + self.second.precompute_tables(&operands[1])

    def count_table_bytes(self):
        return self.first.count_table_bytes() + self.second.count_table_bytes()

    cdef int count_used_threads(self, int threads) noexcept nogil:
        return max(self.first.count_used_threads(threads), self.second.count_used_threads(threads))

    cdef void execute(self, const Tensor* tensors, char* scratch, int threads) noexcept nogil:
        cdef Tensor[3] operands = [tensors[0], self.partials, tensors[1]]
        operands[1].data = scratch
        self.first.execute(&operands[0], scratch + self.partial_bytes, threads)
        self.second.execute(&operands[1], scratch + self.partial_bytes, threads)

    def describe_kernel(self):
        return f"global_split into {self.first.describe_kernel()}"

    def restrict_to_region(self, region):
        spans = [(<object>self.second).get_input_range(axis, *span) for axis, span in enumerate(region)]
        first, second = self.first.restrict_to_region(spans), self.second.restrict_to_region(region)
        return GlobalSplitPlan(first, second, self.layout)

    def restrict_to_vertex(self, Py_ssize_t index):
        """A vertex of the second step first computes the partial results that it reads."""
        if index < self.first.vertex_count:
            return GlobalSplitPlan(self.first.restrict_to_vertex(index), KernelPlan(), self.layout)
        region, rank = self.second.get_vertex_table()[index - self.first.vertex_count]["output"], len(self.layout.shape)
        return self.restrict_to_region(list(zip(region["begin"][:rank], region["end"][:rank])))

    def get_input_range(self, axis, begin, end):
        return (<object>self.first).get_input_range(axis, *(<object>self.second).get_input_range(axis, begin, end))

    def get_vertex_table(self):
        """The vertices of the first step write no output. Those of the second depend on whole planes of x."""
        first, second = self.first.get_vertex_table().copy(), self.second.get_vertex_table().copy()
        first["scratch"] = second["scratch"] = self.peak_scratch_bytes
        first["output"], inputs = 0, second["input"]
        for axis in range(2, len(self.layout.shape)):
            inputs["begin"][:, axis], inputs["end"][:, axis] = self.get_input_range(axis, 0, 1)
        return np.concatenate([first, second])
