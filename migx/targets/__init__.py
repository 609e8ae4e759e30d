"""The built-in compilation targets."""

from migx.device import Device
from migx.errors import ArgumentError
from migx.ir import register_target
from migx.ir.target import Target
from migx.targets.cpu import CpuTarget


def _create_ref_target(device: Device | None) -> Target:
    from migx.targets.ref import RefTarget  # imported lazily: few programs use it, and it slows `import migx`

    return RefTarget(device)


def _create_gpu_target(device: Device | None) -> Target:
    if device is not None:
        raise ArgumentError("get_target: device: the gpu target takes none; it runs on the GPU of its feeds")
    from migx.gpu import GpuTarget  # imports PyTorch and Triton

    return GpuTarget()


register_target("gpu", _create_gpu_target)
register_target("cpu", CpuTarget)
register_target("ref", _create_ref_target)
