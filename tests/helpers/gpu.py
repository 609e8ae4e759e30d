"""Runs operators on the gpu target. Importing this module requires PyTorch and Triton."""

from tests.helpers.environment import import_optional, run_python

torch = import_optional("torch")
import_optional("triton")
from migx.gpu.runtime import DEVICE_TYPE, download, run_operator, upload  # noqa: E402


def to_gpu(array):
    """Return a tensor with the values of `array`, dense in its order of axes."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return upload(array.transpose(order), torch.device(DEVICE_TYPE)).permute(
        [order.index(axis) for axis in range(array.ndim)]
    )


def run_on_gpu(op, *args):
    """Return the result of `op` as an array, or a tuple of them."""
    result = run_operator(op, [*map(to_gpu, args)])
    return tuple(map(download, result)) if isinstance(result, tuple) else download(result)


def compile_kernels(calls):
    """Compile for sm_90 and gfx942 the kernels that `calls` launch, and return their names. Nothing runs.

    `calls` is one line of Python code for a list of `(op, *arrays)`.
    """
    code = f"""
        from unittest import mock
        import triton
        from triton.backends.compiler import GPUTarget
        from migx.gpu import runtime

        targets, driver = [GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)], mock.Mock()
        triton.runtime.driver.set_active(driver)
        run = triton.JITFunction.run

        def compile_kernel(kernel, *args, warmup, **options):
            for index, target in enumerate(targets):
                driver.get_current_device.return_value, driver.get_current_target.return_value = index, target
                assert run(kernel, *args, warmup=True, **options).asm[("cubin", "hsaco")[index]]
            print(kernel.__name__)

        triton.JITFunction.run, runtime.DEVICE_TYPE = compile_kernel, "cpu"
        for op, *arrays in {calls}:
            runtime.run_operator(op, arrays)
    """
    return set(run_python(code, timeout=600, TRITON_INTERPRET="0").split())
