"""Whole models whose time is in point sampling or resizing, with and without migx. The weights are random."""

import argparse
import contextlib
import copy
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
import transformers

import migx.torch

# A model, and the function that gives its output for a batch of images.
Model = tuple[torch.nn.Module, Callable[[Any, torch.Tensor], torch.Tensor]]
MIN_ROUND_COUNT = 3


def create_deformable_detr() -> Model:
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    model = transformers.DeformableDetrModel(transformers.DeformableDetrConfig(backbone_config=backbone))
    return model, lambda model, x: model(x).last_hidden_state


def create_mask2former() -> Model:
    backbone = transformers.SwinConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    model = transformers.Mask2FormerModel(transformers.Mask2FormerConfig(backbone_config=backbone))
    return model, lambda model, x: model(x).pixel_decoder_last_hidden_state


def create_segformer() -> Model:
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
    return model, lambda model, x: F.interpolate(model(x).logits, x.shape[2:], mode="bilinear")


class ModulatedDeformConv(torch.nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.offset = torch.nn.Conv2d(channel_count, 27, 3, padding=1)
        self.convolution = torchvision.ops.DeformConv2d(channel_count, channel_count, 3, padding=1)

    def forward(self, x: torch.Tensor) -> Any:
        offset = self.offset(x)
        return self.convolution(x, offset[:, :18], offset[:, 18:].sigmoid())


def create_deformable_resnet() -> Model:
    model = torchvision.models.resnet18()
    for block in (*model.layer2, *model.layer3, *model.layer4):
        block.conv2 = ModulatedDeformConv(block.conv2.in_channels)
    return model, lambda model, x: model(x)


def create_raft() -> Model:
    return torchvision.models.optical_flow.raft_small(), lambda model, x: model(x, x.roll(3, -1))[-1]


# By name: the factory, the batch size and the side of the images.
MODELS = {
    "Deformable DETR": (create_deformable_detr, 1, 384),
    "Mask2Former": (create_mask2former, 1, 320),
    "SegFormer": (create_segformer, 2, 384),
    "Deformable ResNet-18": (create_deformable_resnet, 1, 384),
    "RAFT": (create_raft, 1, 288),
}


def measure_step(model: Any, forward: Any, x: torch.Tensor, is_training: bool) -> float:
    """Return milliseconds. The model stays in eval mode, so that dropout is off."""
    start = time.perf_counter()
    with torch.set_grad_enabled(is_training):
        y = forward(model, x.detach().requires_grad_(is_training))
    if is_training:
        model.zero_grad()
        y.backward(torch.ones_like(y))
    return 1e3 * (time.perf_counter() - start)


def compare_models(models: list[Any], seconds: float, *step: Any) -> str:
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 * MIN_ROUND_COUNT or time.perf_counter() < end:
        for model, create_context in zip(models, (contextlib.nullcontext, migx.torch.enabled), strict=True):
            with create_context():
                measure_step(model, *step)
                times.append(measure_step(model, *step))
    without, with_migx = statistics.median(times[::2]), statistics.median(times[1::2])
    return f"{without:.0f} | {with_migx:.0f} | {without / with_migx:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--compile", action="store_true", help="put both sides under torch.compile")
    args = parser.parse_args()
    print("| Model | Inference: PyTorch, ms | With migx | Speed-up | Training step, ms | With migx | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in filter(re.compile(args.only).search, MODELS):
        torch.manual_seed(0)
        create_model, batch_size, side = MODELS[name]
        model, forward = create_model()
        models, x = [model.eval(), copy.deepcopy(model)], torch.rand(batch_size, 3, side, side)
        migx.torch.replace_modules(models[1])
        models = [torch.compile(item) if args.compile else item for item in models]
        columns = [compare_models(models, args.seconds, forward, x, is_training) for is_training in (False, True)]
        print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
