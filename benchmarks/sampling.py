"""Point sampling beside PyTorch and torchvision, forward and with all gradients, through `migx.torch`."""

import argparse
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision

import migx.torch
from benchmarks.runner import Call, EngineRunner

# A function of tensors, and those tensors. The flag selects migx's own function where `enable()` cannot reach the call.
Problem = tuple[Callable[..., torch.Tensor], list[torch.Tensor]]


def create_flow_warp(shape: tuple[int, ...], uses_migx: bool) -> Problem:
    """Warp by a smooth displacement of a few percent of each side."""
    rank = len(shape) - 2
    identity = F.affine_grid(torch.eye(rank, rank + 1).expand(shape[0], -1, -1), list(shape), align_corners=False)
    coarse = 0.03 * torch.randn(shape[0], rank, *[6] * rank)
    flow = F.interpolate(coarse, shape[2:], mode=("bilinear", "trilinear")[rank - 2]).movedim(1, -1)
    return functools.partial(F.grid_sample, align_corners=False), [torch.randn(shape), identity + flow]


def create_point_lookup(shape: tuple[int, ...], uses_migx: bool) -> Problem:
    grid = 2 * torch.rand(shape[0], 112, 112, 2) - 1
    return functools.partial(F.grid_sample, align_corners=False), [torch.randn(shape), grid]


def create_attention(level_sizes: list[tuple[int, int]], query_count: int | None, uses_migx: bool) -> Problem:
    """Without `query_count`, each pixel is a query that samples near itself, as in an encoder."""
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    centers = torch.cat(
        [F.affine_grid(torch.eye(2, 3)[None], [1, 1, *size], False).view(-1, 2) for size in level_sizes]
    )
    value = torch.randn(1, len(centers), 8, 32)
    centers = torch.rand(query_count, 2) if query_count else (centers + 1) / 2
    offsets = 3 * torch.randn(1, len(centers), 8, len(level_sizes), 4, 2) / torch.tensor(level_sizes).flip(1)[:, None]
    original = MultiScaleDeformableAttention()

    def attend(value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if uses_migx:
            return migx.torch.deformable_attention(value, level_sizes, locations, weights)
        return original(value, None, level_sizes, None, locations, weights, 64)

    return attend, [value, centers[:, None, None, None] + offsets, torch.rand(offsets.shape[:-1])]


def create_convolution(shape: tuple[int, ...], offset_groups: int, uses_migx: bool) -> Problem:
    def convolve(x: torch.Tensor, offset: torch.Tensor, weight: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return torchvision.ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)

    batch_size, channel_count, *size = shape
    offset, mask = torch.randn(batch_size, 18 * offset_groups, *size), torch.rand(batch_size, 9 * offset_groups, *size)
    return convolve, [torch.randn(shape), offset, torch.randn(channel_count, channel_count, 3, 3) / 48, mask]


WORKLOADS = {
    "attention, encoder, 5,440 queries": functools.partial(
        create_attention, [(64, 64), (32, 32), (16, 16), (8, 8)], None
    ),
    "attention, decoder, 300 queries": functools.partial(create_attention, [(80, 80), (40, 40), (20, 20)], 300),
    "grid_sample, flow, 3x720x1280": functools.partial(create_flow_warp, (1, 3, 720, 1280)),
    "grid_sample, flow, 64x180x320": functools.partial(create_flow_warp, (1, 64, 180, 320)),
    "grid_sample, flow, 128x160x160 volume": functools.partial(create_flow_warp, (1, 1, 128, 160, 160)),
    "grid_sample, random points, 20 of 256x256": functools.partial(create_point_lookup, (20, 1, 256, 256)),
    "deform_conv2d, 256x50x76": functools.partial(create_convolution, (1, 256, 50, 76), 1),
    "deform_conv2d, 64x128x128, 8 offset groups": functools.partial(create_convolution, (1, 64, 128, 128), 8),
}


def prepare_call(engine: str, workload: tuple[str, bool], threads: int) -> tuple[Call, Any]:
    name, is_backward = workload
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    if engine == "migx":
        migx.torch.enable()
    function, tensors = WORKLOADS[name](engine == "migx")
    y = function(*(tensor.requires_grad_(is_backward) for tensor in tensors))
    dy = torch.randn(y.shape)

    def call() -> torch.Tensor:
        return torch.autograd.grad(y, tensors, dy, retain_graph=True)[0] if is_backward else function(*tensors)

    return call, call().flatten()[::101].numpy()


def results_agree(engine: str, peer_result: np.ndarray, migx_result: np.ndarray) -> bool:
    return np.allclose(peer_result, migx_result, atol=1e-3 * np.abs(peer_result).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    print("| Workload | PyTorch, ms | migx | Speed-up | Backward: PyTorch, ms | migx | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with EngineRunner(["migx", "PyTorch"], prepare_call, args.threads) as engines:
        for name in filter(re.compile(args.only).search, WORKLOADS):
            passes = [engines.measure_milliseconds((name, flag), results_agree, 3, 0.1) for flag in (False, True)]
            columns = [f"{t['PyTorch']:.4g} | {t['migx']:.3g} | {t['PyTorch'] / t['migx']:.1f}x" for t in passes]
            print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
