"""The `gpu` target: Triton kernels on PyTorch's CUDA tensors, allocator and streams. Requires the `gpu` extra."""

from migx.extras import import_extra

import_extra("torch", "gpu")
import_extra("triton", "gpu")

# Importing a module registers its operators.
from migx.gpu import nms, pooling, resize, roi_align, sampling, tensor_ops  # noqa: E402, F401
from migx.gpu.functions import call_function  # noqa: E402
from migx.gpu.runtime import run_operator  # noqa: E402
from migx.gpu.target import GpuTarget  # noqa: E402

__all__ = ["GpuTarget", "call_function", "run_operator"]
