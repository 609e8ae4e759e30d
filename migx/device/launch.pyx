"""An operator specialized for fixed input layouts. It is in Cython because it dominates the time of small calls."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.string cimport memcpy

from migx.arrays cimport Layout, create_layout, find_dtype_code
from migx.constants cimport MAX_RANK, DTypeCode
from migx.device.buffer_view cimport allocate_array, create_buffer_array
from migx.huge_pages cimport advise_huge_pages
from migx.kernels.runtime.buffer_pool cimport Buffer, acquire_buffer
from migx.kernels.runtime.executor cimport KernelPlan, Vertex
from migx.kernels.runtime.tensor cimport Tensor
from migx.kernels.runtime.throttle cimport limit_threads

from migx.device.launch_cache import add_table_bytes
from migx.errors import DTypeError, LimitError

cnp.import_array()

cdef enum:
    MAX_TENSORS = 24
    # Smaller results bypass the buffer pool, because NumPy's allocator already reuses their memory.
    MIN_POOLED_BYTES = 16384

cdef struct TensorShape:
    int rank
    Py_ssize_t nbytes  # 0 for an input
    Py_ssize_t shape[MAX_RANK]

cdef struct AddressRange:
    char* begin
    char* end


@cython.final
@cython.no_gc  # thousands are cached, and none is in a cycle
cdef class Launch:
    """A kernel plan with the layouts of its inputs and outputs. Threads may share it."""

    cdef readonly KernelPlan kernel_plan
    cdef tuple dtypes
    cdef public Py_ssize_t table_bytes
    cdef Tensor* tensors
    cdef TensorShape* shapes
    cdef int input_count, tensor_count, thread_count
    cdef int runs_until_precompute
    cdef bint throttles_threads
    cdef object device, storage_dtypes
    cdef str name, result_label, scratch_label

    def __init__(self, str name, KernelPlan kernel_plan, inputs, outputs, device, storage_dtypes=None):
        """`storage_dtypes` overrides the dtypes that the kernel sees."""
        cdef Layout layout
        cdef int i
        self.kernel_plan, self.name, self.device, self.storage_dtypes = kernel_plan, name, device, storage_dtypes
        self.thread_count, self.throttles_threads = device.threads, device.throttles_threads
        self.result_label, self.scratch_label = name + ": the result", name + ": the scratch memory"
        cdef list layouts = [*inputs, *outputs]
        self.input_count, self.tensor_count = len(inputs), len(layouts)
        self.dtypes = tuple([(<Layout?>item).dtype for item in layouts])
        if self.tensor_count > MAX_TENSORS:
            raise ValueError(f"{name}: a kernel takes at most {MAX_TENSORS} tensors")
        self.tensors = <Tensor*>PyMem_Calloc(self.tensor_count, sizeof(Tensor))
        self.shapes = <TensorShape*>PyMem_Calloc(self.tensor_count, sizeof(TensorShape))
        if not self.tensors or not self.shapes:
            raise MemoryError
        for i in range(self.tensor_count):
            layout = layouts[i]
            storage_dtype = storage_dtypes[i] if storage_dtypes else layout.dtype
            self.tensors[i].dtype = <DTypeCode>find_dtype_code(storage_dtype)
            self.tensors[i].itemsize, self.shapes[i].rank = layout.axes.itemsize, layout.axes.rank
            self.tensors[i].strides, self.shapes[i].shape = layout.axes.strides, layout.axes.shape
            self.shapes[i].nbytes = layout.count_bytes() if i >= self.input_count else 0
            if self.shapes[i].nbytes >> 62:
                raise LimitError(f"{self.result_label} would need over 2**62 bytes")
        # A small call allocates no tables unless its shape repeats. Each of many vertices would build them again.
        self.runs_until_precompute = 1 if kernel_plan.vertex_count > 2 else 2
        self.table_bytes = kernel_plan.count_table_bytes() + kernel_plan.capacity * sizeof(Vertex)

    def __dealloc__(self):
        PyMem_Free(self.tensors)
        PyMem_Free(self.shapes)

    @property
    def inputs(self):
        return self.create_layouts(0, self.input_count)

    @property
    def outputs(self):
        return self.create_layouts(self.input_count, self.tensor_count)

    def with_output_layouts(self, outputs):
        """Return a launch with other output strides. It takes over `kernel_plan`, so `self` must not be shared."""
        return Launch(self.name, self.kernel_plan, self.inputs, outputs, self.device, self.storage_dtypes)

    cpdef run(self, arrays, results=None, bint allows_partial_write=False):
        """Run on `arrays`, which must have the layouts of `inputs`, and write to `results` or to new arrays.

        An error leaves `results` unchanged, unless `allows_partial_write` is true.
        """
        cdef Tensor tensors[MAX_TENSORS + 1]
        cdef int i
        self.set_data_pointers(tensors, arrays)
        cdef KernelPlan kernel_plan = self.kernel_plan.get_plan_for_values(tensors, self.get_thread_count())
        if results is None:
            results = [self.allocate_result(i) for i in range(self.input_count, self.tensor_count)]
        elif not allows_partial_write:
            kernel_plan.validate_values(tensors, self.get_thread_count())
        for i in range(self.input_count, self.tensor_count):
            tensors[i].data = cnp.PyArray_BYTES(results[i - self.input_count])
        self.execute(kernel_plan, tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def can_write_to(self, arrays, tuple results):
        """Return whether `results` have the layouts of `outputs` and overlap neither `arrays` nor each other.

        The check is fast and conservative: it compares address ranges.
        """
        cdef AddressRange ranges[MAX_TENSORS]
        cdef cnp.ndarray array
        cdef int i, j
        if len(results) != self.tensor_count - self.input_count:
            return False
        for i in range(self.input_count):
            ranges[i] = get_address_range(arrays[i])
        for i in range(self.input_count, self.tensor_count):
            if type(results[i - self.input_count]) is not cnp.ndarray:
                return False
            array = results[i - self.input_count]
            if not (
                cnp.PyArray_ISBEHAVED(array) and array.dtype == self.dtypes[i]
                and cnp.PyArray_NDIM(array) == self.shapes[i].rank
            ):
                return False
            for j in range(self.shapes[i].rank):
                if cnp.PyArray_DIM(array, j) != self.shapes[i].shape[j] or (
                    cnp.PyArray_DIM(array, j) > 1 and cnp.PyArray_STRIDE(array, j) != self.tensors[i].strides[j]
                ):
                    return False
            ranges[i] = get_address_range(array)
            for j in range(i):
                if ranges[j].begin < ranges[i].end and ranges[i].begin < ranges[j].end:
                    return False
        return True

    def run_into(self, arrays, result):
        """Run into the temporary array `result`, which an error may leave partly written."""
        return self.run(arrays, (result,), allows_partial_write=True)

    def run_on_pointers(self, list addresses):
        """Run on another library's memory. `addresses` lists the inputs, then the results.

        The address of an input that is not read is None. Return whether an argmax reduction selected a NaN.
        """
        cdef Tensor tensors[MAX_TENSORS + 1]
        cdef char has_nan = False
        cdef int i
        self.copy_descriptors(tensors)
        for i in range(self.tensor_count):
            if addresses[i] is None:
                continue
            tensors[i].data = <char*><size_t>addresses[i]
            if not tensors[i].data and i < self.input_count and self.inputs[i].nbytes:
                raise DTypeError(f"{self.name}: input {i}: the tensor has no memory that holds its values")
            advise_huge_pages(tensors[i].data, self.shapes[i].nbytes)
        tensors[self.tensor_count].data = &has_nan
        self.execute(self.kernel_plan.get_plan_for_values(tensors, self.get_thread_count()), tensors)
        return has_nan != 0

    def get_plan_for_values(self, arrays):
        """Return the kernel plan that `run` would execute for the values in `arrays`."""
        cdef Tensor tensors[MAX_TENSORS + 1]
        self.set_data_pointers(tensors, arrays)
        return self.kernel_plan.get_plan_for_values(tensors, self.get_thread_count())

    def run_region(self, arrays, origin, output_shape, output_box=None):
        """Compute `output_box` of the results (all of them if None) into contiguous arrays of `output_shape`.

        `arrays[0]` is the region of the first input that starts at `origin`. It must be contiguous and contain every
        element that is read.
        """
        cdef Tensor tensors[MAX_TENSORS + 1]
        self.set_data_pointers(tensors, arrays)
        set_region_pointer(&tensors[0], arrays[0], origin)
        cdef KernelPlan kernel_plan = self.kernel_plan.get_plan_for_values(tensors, self.get_thread_count())
        results = []
        for i, layout in enumerate(self.outputs, self.input_count):
            results.append(allocate_array(layout.create_dense(layout.dtype, output_shape)))
            set_region_pointer(&tensors[i], results[len(results) - 1], [begin for begin, _ in output_box or ()])
        self.execute(kernel_plan if output_box is None else kernel_plan.restrict_to_region(output_box), tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def run_vertex(self, KernelPlan kernel_plan, Py_ssize_t index, arrays, origins, cnp.ndarray scratch):
        """Run vertex `index` on `arrays`: regions of the inputs and outputs that start at `origins`."""
        cdef Tensor tensors[MAX_TENSORS + 1]
        self.copy_descriptors(tensors)
        for i, (array, origin) in enumerate(zip(arrays, origins)):
            set_region_pointer(&tensors[i], array, origin)
        cdef KernelPlan vertex_plan = kernel_plan.restrict_to_vertex(index)
        with nogil:
            vertex_plan.execute(tensors, cnp.PyArray_BYTES(scratch), 1)

    cdef tuple create_layouts(self, int begin, int end):
        """A launch retains no `Layout`: cached Python objects take memory, and trigger garbage collections."""
        cdef int i
        return tuple([
            create_layout(self.dtypes[i], self.shapes[i].rank, self.shapes[i].shape, self.tensors[i].strides)
            for i in range(begin, end)])

    cdef int get_thread_count(self) noexcept:
        return limit_threads(self.thread_count) if self.throttles_threads else self.thread_count

    cdef void copy_descriptors(self, Tensor* tensors) noexcept:
        memcpy(tensors, self.tensors, self.tensor_count * sizeof(Tensor))
        tensors[self.tensor_count].data = NULL

    cdef int set_data_pointers(self, Tensor* tensors, arrays) except -1:
        cdef int i
        self.copy_descriptors(tensors)
        for i in range(self.input_count):
            tensors[i].data = cnp.PyArray_BYTES(<cnp.ndarray?>arrays[i])
        return 0

    cdef int count_run(self) except -1:
        cdef Py_ssize_t added_bytes
        self.runs_until_precompute -= 1
        if not self.runs_until_precompute and (added_bytes := self.kernel_plan.precompute_tables(self.tensors)):
            add_table_bytes(self, added_bytes)
        return 0

    cdef int execute(self, KernelPlan kernel_plan, const Tensor* tensors) except -1:
        if self.runs_until_precompute:
            self.count_run()
        cdef int thread_count = self.get_thread_count()
        cdef Py_ssize_t scratch_bytes = kernel_plan.count_used_threads(thread_count) * kernel_plan.peak_scratch_bytes
        cdef Buffer scratch = acquire_buffer(scratch_bytes, self.scratch_label)
        with nogil:
            kernel_plan.execute(tensors, scratch.data, thread_count)
        return kernel_plan.raise_deferred_errors()

    cdef allocate_result(self, int index):
        cdef TensorShape* extent = &self.shapes[index]
        cdef Buffer buffer = None
        if extent.nbytes >= MIN_POOLED_BYTES:
            buffer = acquire_buffer(extent.nbytes, self.result_label)
        return create_buffer_array(
            buffer, 0, self.dtypes[index], extent.rank, extent.shape, self.tensors[index].strides,
        )


cdef int set_region_pointer(Tensor* tensor, cnp.ndarray array, origin) except -1:
    """Point `tensor` at `array` so that the global coordinates `origin` address its first element."""
    tensor.data = cnp.PyArray_BYTES(array)
    for axis, start in enumerate(origin):
        if cnp.PyArray_DIM(array, axis) > 1:
            tensor.strides[axis] = cnp.PyArray_STRIDE(array, axis)
        tensor.data -= <Py_ssize_t>start * tensor.strides[axis]
    return 0


cdef AddressRange get_address_range(cnp.ndarray array) noexcept:
    """Return the half-open range of addresses that `array` spans."""
    cdef char* data = cnp.PyArray_BYTES(array)
    cdef AddressRange address_range = AddressRange(data, data + cnp.PyArray_ITEMSIZE(array))
    cdef Py_ssize_t span_bytes
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        span_bytes = max(cnp.PyArray_DIM(array, axis) - 1, 0) * cnp.PyArray_STRIDE(array, axis)
        address_range.begin += min(span_bytes, 0)
        address_range.end += max(span_bytes, 0)
    return address_range
