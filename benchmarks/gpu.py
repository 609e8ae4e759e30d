"""The functions of `migx.torch` beside PyTorch's eager kernels on a GPU, forward and backward."""

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch.utils.benchmark import Timer

import migx.torch
from benchmarks.sampling import Problem, create_attention, create_flow_warp


def create_resize(shape: tuple[int, ...], size: int, memory_format: torch.memory_format, uses_migx: bool) -> Problem:
    resize = migx.torch.interpolate if uses_migx else F.interpolate
    x = torch.randn(shape).contiguous(memory_format=memory_format)
    return functools.partial(resize, size=(size, size), mode="linear" if uses_migx else "bilinear"), [x]


def create_pool(shape: tuple[int, ...], is_max: bool, stride: int, uses_migx: bool) -> Problem:
    if is_max:
        pool = migx.torch.max_pool if uses_migx else F.max_pool2d
    else:
        pool = functools.partial(migx.torch.average_pool if uses_migx else F.avg_pool2d, count_include_pad=False)
    return functools.partial(pool, kernel_size=3, stride=stride, padding=1), [torch.randn(shape)]


def create_roi_align(uses_migx: bool) -> Problem:
    corners, indices = 180 * torch.rand(1024, 2), torch.arange(1024) // 512
    boxes = torch.cat([corners, corners + 4 + 16 * torch.rand(1024, 2)], 1)
    if uses_migx:
        roi_align = functools.partial(migx.torch.roi_align, rois=boxes, batch_index=indices)
    else:
        roi_align = functools.partial(torchvision.ops.roi_align, boxes=torch.cat([indices[:, None], boxes], 1))
    options = {"output_size": 7, "spatial_scale": 1.0, "sampling_ratio": 2, "aligned": True}
    return functools.partial(roi_align, **options), [torch.randn(2, 256, 200, 304)]


def create_grid_sample(uses_migx: bool) -> Problem:
    function, tensors = create_flow_warp((8, 64, 180, 320), uses_migx)
    return migx.torch.grid_sample if uses_migx else function, tensors


WORKLOADS: dict[str, Callable[[bool], Problem]] = {
    "resize, 4x150x128x128 by 4": functools.partial(create_resize, (4, 150, 128, 128), 512, torch.contiguous_format),
    "resize, 16x256x64x64 by 2, NHWC": functools.partial(create_resize, (16, 256, 64, 64), 128, torch.channels_last),
    "average 3x3, 64x288x35x35": functools.partial(create_pool, (64, 288, 35, 35), False, 1),
    "max 3x3, stride 2, 64x64x112x112": functools.partial(create_pool, (64, 64, 112, 112), True, 2),
    "roi_align, 1024 boxes": create_roi_align,
    "grid_sample, flow, 8x64x180x320": create_grid_sample,
    "attention, encoder": functools.partial(create_attention, [(100, 152), (50, 76), (25, 38), (13, 19)], None),
}


def measure_milliseconds(call: Callable[[], Any]) -> float:
    call()
    return 1e3 * Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads()).blocked_autorange().median


def measure_passes(name: str, uses_migx: bool, device: str) -> tuple[torch.Tensor, float, float]:
    """Return the result, and the milliseconds of the forward and of the backward pass."""
    torch.manual_seed(0)
    with torch.device(device):
        function, tensors = WORKLOADS[name](uses_migx)
    forward_ms = measure_milliseconds(lambda: function(*tensors))
    y = function(*(tensor.requires_grad_() for tensor in tensors))
    dy = torch.randn_like(y)
    return y, forward_ms, measure_milliseconds(lambda: torch.autograd.grad(y, tensors, dy, retain_graph=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    print("| Workload | PyTorch, ms | migx | Speed-up | Backward: PyTorch, ms | migx | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in filter(re.compile(args.only).search, WORKLOADS):
        (expected, *peer_times), (actual, *times) = (measure_passes(name, flag, args.device) for flag in (False, True))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
        columns = [
            f"{peer:.3g} | {time:.3g} | {peer / time:.1f}x" for peer, time in zip(peer_times, times, strict=True)
        ]
        print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
