"""`interpolate_argmax` and `interpolate_labels`, beside migx's general functions and PyTorch."""

import argparse
import functools
import os
import re
from typing import Any, NamedTuple

import numpy as np

import migx
from benchmarks.runner import Call, EngineRunner


class Workload(NamedTuple):
    function: str  # "argmax" or "labels"
    class_count: int
    shape: tuple[int, ...]
    size: tuple[int, ...]
    dtype: str
    feature_size: int = 16  # the approximate width of a region of one class, in inputs
    antialias: bool = False


WORKLOADS = {
    "argmax, 21x65x65 to 520x520": Workload("argmax", 21, (65, 65), (520, 520), "float32"),
    "argmax, 150x128x128 to 512x512": Workload("argmax", 150, (128, 128), (512, 512), "float32"),
    "argmax, 150x128x128 to 512x512, float16": Workload("argmax", 150, (128, 128), (512, 512), "float16"),
    "argmax, 19x256x512 to 1024x2048": Workload("argmax", 19, (256, 512), (1024, 2048), "float32"),
    "labels, 19 in 256x512 to 1024x2048, int64": Workload("labels", 19, (256, 512), (1024, 2048), "int64"),
    "labels, 19 in 1024x2048 by 1/4, antialias": Workload("labels", 19, (1024, 2048), (256, 512), "uint8", 128, True),
    "labels, 14 in 96x96x96 to 192x192x192": Workload("labels", 14, (96,) * 3, (192,) * 3, "uint8", 32),
    "labels, 14 in 96x96x96 to 192x192x192, noise": Workload("labels", 14, (96,) * 3, (192,) * 3, "uint8", 1),
}  # fmt: skip


def create_input(workload: Workload) -> np.ndarray:
    """Return smooth random scores of shape (1, C, ...), or their labels."""
    coarse_shape = [size // workload.feature_size for size in workload.shape]
    coarse = np.random.default_rng(0).standard_normal((1, workload.class_count, *coarse_shape), np.float32)
    scores = migx.interpolate(coarse, size=workload.shape, mode="linear")
    return (scores if workload.function == "argmax" else scores[0].argmax(0)).astype(workload.dtype)


def make_migx_call(workload: Workload, x: np.ndarray, options: dict[str, Any]) -> Call:
    return functools.partial(getattr(migx, f"interpolate_{workload.function}"), x, **options)


def make_general_call(workload: Workload, x: np.ndarray, options: dict[str, Any]) -> Call:
    """Scores take `interpolate` and NumPy's argmax; labels take a one-hot encoding and `interpolate_argmax`."""
    if workload.function == "argmax":
        return lambda: migx.interpolate(x, mode="linear", **options).argmax(1)
    classes = np.arange(workload.class_count, dtype=x.dtype).reshape(1, -1, *[1] * x.ndim)
    return lambda: migx.interpolate_argmax((x == classes).astype(np.float32), **options)


def make_pytorch_call(workload: Workload, x: np.ndarray, options: dict[str, Any]) -> Call:
    import torch
    from torch.nn import functional

    tensor, mode = torch.from_numpy(x), "bilinear" if len(workload.size) == 2 else "trilinear"

    def call() -> Any:
        scores = tensor
        if workload.function == "labels":
            scores = functional.one_hot(tensor[None].long(), workload.class_count).movedim(-1, 1).float()
        return functional.interpolate(scores, workload.size, mode=mode, antialias=workload.antialias).argmax(1)

    return call


ENGINES = {"migx": make_migx_call, "migx general": make_general_call, "pytorch": make_pytorch_call}


def prepare_call(engine: str, workload: Workload, threads: int) -> tuple[Call, Any]:
    options = {"size": workload.size, "antialias": workload.antialias, "exclude_outside": workload.antialias}
    call = ENGINES[engine](workload, create_input(workload), options)
    return call, np.asarray(call()).ravel()[::101].copy()


def results_agree(engine: str, peer_result: np.ndarray, migx_result: np.ndarray) -> bool:
    """Rounding errors decide the other engines' ties."""
    return peer_result.shape == migx_result.shape and np.mean(peer_result != migx_result) <= 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    print("| Workload | migx, ms | migx's general functions | PyTorch |\n|---|--:|--:|--:|")
    with EngineRunner(list(ENGINES), prepare_call, args.threads) as engines:
        for name in filter(re.compile(args.only).search, WORKLOADS):
            times = engines.measure_milliseconds(WORKLOADS[name], results_agree, args.rounds, 0.15)
            columns = [f"{times[engine]:.4g}" if engine in times else "" for engine in ENGINES]
            print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
