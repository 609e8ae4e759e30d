"""uint8 photos: `interpolate` and `preprocess` beside OpenCV, Pillow and PyTorch, on repeated and on new shapes."""

import argparse
import functools
import itertools
import os
import re
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import migx
from benchmarks.runner import Call, EngineRunner

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Resize = Callable[[np.ndarray], Any]


class Workload(NamedTuple):
    shape: tuple[int, int, int]
    size: tuple[int, int]
    mode: str
    antialias: bool
    normalizes: bool = False
    has_new_shapes: bool = False

    def __str__(self) -> str:
        function = "preprocess" if self.normalizes else "interpolate"
        shape, size = ("x".join(map(str, sizes)) for sizes in (self.shape, self.size))
        return f"{function}, {shape} to {size}, {self.mode}{', antialias' * self.antialias}"


WORKLOADS = [
    *(
        Workload(shape, size, mode, antialias)
        for shape, size in [
            ((375, 500, 3), (224, 224)),
            ((1080, 1920, 1), (600, 1066)),
            ((1080, 1920, 3), (600, 1066)),
            ((1080, 1920, 4), (600, 1066)),
            ((540, 960, 3), (1080, 1920)),
        ]
        for mode, antialias in [("linear", False), ("cubic", False), ("linear", True), ("cubic", True)]
    ),
    *(Workload((3024, 4032, 3), (768, 1024), mode, True) for mode in ("linear", "lanczos", "area")),
    *(
        Workload(shape, (224, 224), "linear", antialias, normalizes=True)
        for shape in [(375, 500, 3), (1080, 1920, 3)]
        for antialias in (False, True)
    ),
]


def make_migx_resize(workload: Workload, threads: int) -> Resize:
    options = {"size": workload.size, "mode": workload.mode, "antialias": workload.antialias}
    if workload.normalizes:
        return functools.partial(migx.preprocess, mean=MEAN, std=STD, **options)
    preset = None if workload.mode == "area" else "pytorch"
    return functools.partial(migx.interpolate, axes=(0, 1), preset=preset, **options)


def make_opencv_resize(workload: Workload, threads: int) -> Resize:
    import cv2

    cv2.setNumThreads(threads)
    if workload.antialias != (workload.mode == "area"):
        raise NotImplementedError
    flag = getattr(cv2, f"INTER_{workload.mode.upper()}")
    return lambda image: cv2.resize(image, workload.size[::-1], interpolation=flag)


def make_pillow_resize(workload: Workload, threads: int) -> Resize:
    """The time includes the conversions from and to an array."""
    from PIL import Image

    if not workload.antialias or workload.shape[2] != 3:
        raise NotImplementedError
    resample = Image.Resampling[{"linear": "BILINEAR", "cubic": "BICUBIC", "lanczos": "LANCZOS"}[workload.mode]]
    return lambda image: np.asarray(Image.fromarray(image).resize(workload.size[::-1], resample))


def make_pytorch_resize(workload: Workload, threads: int) -> Resize:
    import torch

    torch.set_num_threads(threads)
    mode = {"linear": "bilinear", "cubic": "bicubic", "lanczos": "lanczos"}[workload.mode]
    resize = functools.partial(
        torch.nn.functional.interpolate, size=workload.size, mode=mode, antialias=workload.antialias
    )
    return lambda image: resize(torch.from_numpy(image)[None].permute(0, 3, 1, 2))[0].permute(1, 2, 0).numpy()


ENGINES = {
    "migx": make_migx_resize,
    "OpenCV": make_opencv_resize,
    "Pillow": make_pillow_resize,
    "PyTorch": make_pytorch_resize,
}


def normalize_image(image: np.ndarray) -> np.ndarray:
    result = image.transpose(2, 0, 1).astype(np.float32, order="C")
    result *= 1 / (255 * np.float32(STD))[:, None, None]
    result -= (np.float32(MEAN) / np.float32(STD))[:, None, None]
    return result


def prepare_call(engine: str, workload: Workload, threads: int) -> tuple[Call, Any]:
    """New shapes drop up to a fifth of each side, in a cycle that is longer than the launch cache."""
    rng, (height, width, channel_count) = np.random.default_rng(0), workload.shape
    coarse = rng.integers(0, 256, (height // 8, width // 8, channel_count), np.uint8)
    image = migx.interpolate(coarse, size=(height, width), axes=(0, 1), mode="linear")
    sizes = rng.permutation(np.mgrid[height * 4 // 5 : height, width * 4 // 5 : width].reshape(2, -1).T)
    sizes = itertools.cycle(sizes[:20_000].tolist() if workload.has_new_shapes else [[height, width]])
    resize = ENGINES[engine](workload, threads)

    def call() -> Any:
        crop_height, crop_width = next(sizes)
        result = resize(image[:crop_height, :crop_width])
        return normalize_image(result) if workload.normalizes and engine != "migx" else result

    return call, call().ravel()[::101] * np.float32(255 * STD[0] if workload.normalizes else 1)


def results_agree(engine: str, peer_result: np.ndarray, migx_result: np.ndarray) -> bool:
    return np.mean(np.abs(peer_result - migx_result) <= 2) >= 0.99


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args, speed_ups = parser.parse_args(), []
    print("| Workload | migx, ms | Fastest other | Its ms | Speed-up | First call: migx, ms | Speed-up |")
    print("|---|--:|---|--:|--:|--:|--:|")
    with EngineRunner(list(ENGINES), prepare_call, args.threads) as engines:
        for workload in (workload for workload in WORKLOADS if re.search(args.only, str(workload))):
            times, first_times = (
                engines.measure_milliseconds(workload._replace(has_new_shapes=flag), results_agree, args.rounds, 0.05)
                for flag in (False, True)
            )
            time, first_time = times.pop("migx"), first_times.pop("migx")
            peer = min(times, key=times.__getitem__)
            speed_ups.append(ratios := (times[peer] / time, min(first_times.values()) / first_time))
            columns = (
                f"{time:.3g} | {peer} | {times[peer]:.3g} | {ratios[0]:.1f}x | {first_time:.3g} | {ratios[1]:.1f}x"
            )
            print(f"| {workload} | {columns} |", flush=True)
    mean, first_mean = map(statistics.geometric_mean, zip(*speed_ups, strict=True))
    print(f"| Geometric mean | | | | {mean:.1f}x | | {first_mean:.1f}x |")


if __name__ == "__main__":
    main()
