"""Whole torchvision models, with and without `migx.torch`, timed alternately. The weights are random."""

import argparse
import contextlib
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torchvision import models

import migx.torch

DETECTOR = "fasterrcnn_mobilenet_v3_large_320_fpn"
RUNS = [(DETECTOR, True), *((name, False) for name in (DETECTOR, "ssdlite320_mobilenet_v3_large"))]
RUNS += [(name, False) for name in ("maskrcnn_resnet50_fpn", "lraspp_mobilenet_v3_large", "googlenet", "squeezenet1_1")]


def create_model_and_images(
    name: str, training: bool, channels_last: bool = False, side: int = 0
) -> tuple[torch.nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    is_detector, is_classifier = "rcnn" in name or "ssd" in name, name in ("googlenet", "squeezenet1_1")
    options: dict[str, Any] = {"init_weights": True} if name == "googlenet" else {}
    if not is_classifier:
        options["weights_backbone"] = None
    if side and "rcnn" in name:
        options |= {"min_size": side, "max_size": side, "box_batch_size_per_image": 16, "rpn_post_nms_top_n_test": 20}
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    model = models.get_model(name, **options).train(training).to(memory_format=memory_format)
    size = (side, side) if side else (224, 224) if is_classifier else (480, 640) if is_detector else (520, 520)
    return model, torch.rand(1 + training, 3, *size).contiguous(memory_format=memory_format)


def make_step(
    name: str, training: bool, channels_last: bool = False, side: int = 0, calibrated: bool = False
) -> Callable[[], Any]:
    """Inference gives the outputs; a training step, the loss and the gradients. `side` makes the images smaller."""
    model, images = create_model_and_images(name, training, channels_last, side)
    is_detector, size = "rcnn" in name or "ssd" in name, images.shape[2:]
    boxes = torch.tensor([[0.1, 0.1, 0.6, 0.7], [0.4, 0.3, 0.9, 0.8]]) * min(size)
    target = {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": (torch.rand(2, *size) > 0.5).byte()}

    if calibrated and not training:
        calibrate(model, lambda: model(list(images) if is_detector else images))

    def infer() -> Any:
        with torch.inference_mode():
            return model(list(images) if is_detector else images)

    def train() -> Any:
        torch.manual_seed(1)
        model.zero_grad()
        outputs = model(list(images), [target] * 2) if is_detector else model(images)
        loss = sum(output.mean() for output in (outputs.values() if isinstance(outputs, dict) else outputs))
        loss.backward()
        return loss.detach(), [parameter.grad for parameter in model.parameters() if parameter.grad is not None]

    return train if training else infer


def calibrate(model: torch.nn.Module, run: Callable[[], Any]) -> None:
    """Give each batch norm its input's statistics. With the initial ones activations vanish, and all scores tie."""

    def copy_statistics(norm: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if inputs[0][:, 0].numel() > 1:
            norm.running_var[:], norm.running_mean[:] = torch.var_mean(inputs[0], (0, 2, 3))

    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(copy_statistics) for norm in norms]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()


def measure_with_and_without_migx(step: Callable[[], Any], seconds: float) -> list[float]:
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < end:
        for context, samples in zip((contextlib.nullcontext, migx.torch.enabled), times, strict=True):
            with context():
                round_end = time.perf_counter() + 0.1
                while (start := time.perf_counter()) < round_end:
                    step()
                    samples.append(time.perf_counter() - start)
    return [statistics.median(samples[1:]) * 1e3 for samples in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the models' names")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--calibrated", action="store_true", help="fit the batch norms to the image first")
    args = parser.parse_args()
    print("| Model | PyTorch, ms | With migx | Speed-up | Channels-last |\n|---|--:|--:|--:|--:|")
    for name, training in RUNS:
        if re.search(args.only, name):
            contiguous, channels_last = (
                measure_with_and_without_migx(
                    make_step(name, training, layout, calibrated=args.calibrated), args.seconds
                )
                for layout in (False, True)
            )
            gains = " | ".join(f"{without / with_migx:.2f}x" for without, with_migx in (contiguous, channels_last))
            figures = f"{contiguous[0]:.1f} | {contiguous[1]:.1f} | {gains}"
            print(f"| {name}{', training step' * training} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
