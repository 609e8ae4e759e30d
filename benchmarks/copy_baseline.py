"""The time of a memory copy, which is about the lower bound for any kernel."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable

import numpy as np

SOURCE = """
long copy(const long *in, long reads, long *out, long writes) {
    long checksum = 0;
    #pragma omp parallel reduction(^:checksum) if(reads + writes > 32768)
    {
        #pragma omp for nowait
        for (long i = 0; i < reads; i++) checksum ^= in[i];
        #pragma omp for nowait
        for (long i = 0; i < writes; i++) out[i] = reads;
    }
    return checksum;
}
"""


@functools.cache
def _compile_copy() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as directory:
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-"]
        subprocess.run(["cc", *flags, "-o", f"{directory}/copy.so"], input=SOURCE, text=True, check=True)
        copy = ctypes.CDLL(f"{directory}/copy.so").copy
    copy.argtypes = [ctypes.c_void_p, ctypes.c_long] * 2
    return copy


def make_copy_call(read_bytes: int, write_bytes: int) -> Callable[[], np.ndarray]:
    """Return a call that reads `read_bytes` and writes `write_bytes`."""
    copy, input_buffer, output_buffer = (
        _compile_copy(),
        np.ones(read_bytes // 8 + 1, np.int64),
        np.ones(write_bytes // 8 + 1, np.int64),
    )
    arguments = input_buffer.ctypes.data, input_buffer.size, output_buffer.ctypes.data, output_buffer.size
    return lambda: (copy(*arguments), input_buffer, output_buffer)[2]
