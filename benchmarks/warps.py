"""`migx.opencv` and `migx.ndimage` beside the libraries that they replace. Each call runs on either module."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import numpy as np
from scipy import ndimage

import migx

ROUND_COUNT = 3
Workload = tuple[str, Any, Callable[[Any], Any]]  # a name, the library, and a call of the given module


def list_opencv_workloads(rng: np.random.Generator) -> Iterator[Workload]:
    height, width = (round(side * rng.uniform(0.8, 1.2)) for side in (900, 1400))
    photo = cv2.blur(rng.integers(0, 256, (height, width, 3), np.uint8), (3, 3))
    images = {"RGB": photo, "gray": photo[..., 0].copy(), "uint16": photo[..., 0].astype("u2") * 257}
    images |= {"float32": np.float32(photo[..., 0]), "float32 RGB": np.float32(photo)}
    matrix, size = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(10, 40), 1.1), (width, height)
    homography = np.vstack([matrix, [1e-4, -5e-5, 1]])
    intrinsics = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
    maps = cv2.initUndistortRectifyMap(intrinsics, np.array([-0.3, 0.1, 0, 0]), None, intrinsics, size, cv2.CV_32FC1)
    for name, image in images.items():
        yield f"warpAffine, {name}", cv2, lambda m, image=image: m.warpAffine(image, matrix, size)
    for name, image in ("RGB", photo), ("gray", images["gray"]):
        for mode in "NEAREST", "CUBIC":
            options = {"flags": getattr(cv2, f"INTER_{mode}")}
            yield (
                f"warpAffine, {name}, {mode.lower()}",
                cv2,
                lambda m, x=image, o=options: m.warpAffine(x, matrix, size, **o),
            )
    for border in "REPLICATE", "REFLECT_101":
        options = {"borderMode": getattr(cv2, f"BORDER_{border}")}
        yield f"warpAffine, RGB, {border.lower()}", cv2, lambda m, o=options: m.warpAffine(photo, matrix, size, **o)
    yield (
        "warpAffine, RGB, to 96x96",
        cv2,
        lambda m: m.warpAffine(photo, [[0.5, 0.1, -300], [-0.1, 0.5, -100]] * np.ones(1), (96, 96)),
    )
    yield "warpPerspective, RGB", cv2, lambda m: m.warpPerspective(photo, homography, size)
    yield "remap, RGB", cv2, lambda m: m.remap(photo, *maps, cv2.INTER_LINEAR)
    yield "remap, RGB, pairs", cv2, lambda m, pairs=np.dstack(maps): m.remap(photo, pairs, None, cv2.INTER_LINEAR)  # noqa: B008
    yield "resize, RGB", cv2, lambda m: m.resize(photo, (640, 400))


def list_scipy_workloads(rng: np.random.Generator) -> Iterator[Workload]:
    shape = [round(side * rng.uniform(0.8, 1.2)) for side in (60, 120, 120)]
    volume, image, small = rng.random(shape, "f4"), rng.random((600, 800)), rng.random((48, 48), "f4")
    scan, labels = np.int16(volume * 2000 - 1000), np.uint8(volume * 9)
    matrix = np.eye(3) + rng.normal(0, 0.1, (3, 3))
    coordinates = np.indices(shape, "f4") + np.float32(3 * np.sin(np.indices(shape)[::-1] / 9))
    for order in 1, 3:
        options = {"order": order}
        yield (
            f"affine_transform, volume, order {order}",
            ndimage,
            lambda m, o=options: m.affine_transform(volume, matrix, **o),
        )
        yield (
            f"map_coordinates, volume, order {order}",
            ndimage,
            lambda m, o=options: m.map_coordinates(volume, coordinates, **o),
        )
        yield f"zoom, int16 volume, order {order}", ndimage, lambda m, o=options: m.zoom(scan, (2, 0.8, 0.8), **o)
        yield f"rotate, float64 image, order {order}", ndimage, lambda m, o=options: m.rotate(image, 25, **o)
        yield f"rotate, 48x48, order {order}", ndimage, lambda m, o=options: m.rotate(small, 25, **o)
    yield "rotate, int16 volume, order 3", ndimage, lambda m: m.rotate(scan, 25, reshape=False)
    yield "shift, float64 image, order 3", ndimage, lambda m: m.shift(image, (3.3, -7.6), mode="reflect")
    yield "zoom, labels, order 0", ndimage, lambda m: m.zoom(labels, (2, 0.8, 0.8), order=0)
    yield "affine_transform, labels, order 0", ndimage, lambda m: m.affine_transform(labels, matrix, order=0)
    yield "spline_filter, volume", ndimage, lambda m: m.spline_filter(volume)


def measure_milliseconds(call: Callable[[Any], Any], module: Any, seconds: float) -> float:
    times: list[float] = []
    time.sleep(0.05)  # until the other library's threads stop spinning
    while sum(times) < seconds:
        start = time.perf_counter()
        call(module)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--seed", type=int, default=0, help="varies the sizes and the matrices")
    parser.add_argument("--seconds", type=float, default=0.05)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    print("| Workload | The library, ms | migx | Speed-up |\n|---|--:|--:|--:|")
    for name, library, call in [*list_opencv_workloads(rng), *list_scipy_workloads(rng)]:
        if not re.search(args.only, name):
            continue
        modules = library, migx.opencv if library is cv2 else migx.ndimage
        expected, actual = map(call, modules)
        tolerance = 1e-3 * np.ptp(expected.astype(float)) + (expected.dtype.kind in "iu")
        if np.mean(np.abs(actual.astype(float) - expected) <= tolerance) < 0.99:
            raise AssertionError(f"{name}: the results differ")
        rounds = [[measure_milliseconds(call, module, args.seconds) for module in modules] for _ in range(ROUND_COUNT)]
        library_ms, migx_ms = np.min(rounds, 0)
        print(f"| {name} | {library_ms:.3g} | {migx_ms:.3g} | {library_ms / migx_ms:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
