from migx.constants cimport DTypeCode
from migx.kernels.separable.pipeline cimport Pipeline


cdef double select_kernel_and_stages(Pipeline* pipeline, DTypeCode input_dtype) except -1
