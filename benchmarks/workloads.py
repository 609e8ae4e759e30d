"""The calls that are timed, and their inputs."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

Case = dict[str, Any]
Data = dict[str, np.ndarray]


def load_workloads(only: str = "") -> list[Case]:
    cases = json.loads(Path(__file__).with_name("workloads.json").read_text())
    return [case for case in cases if re.search(only, case["name"])]


def jitter_sizes(case: Case, seed: int) -> Case:
    """Return `case` with each size changed by up to 30%."""
    rng = np.random.default_rng([seed, *case["name"].encode()])

    def jitter(sizes: list[int]) -> list[int]:
        return [n if n <= 4 else round(n * rng.uniform(0.7, 1.3)) for n in sizes]

    jittered = case | {key: jitter(case[key]) for key in ("shape", "size", "output_size", "adaptive") if key in case}
    if case.get("kernel") == case["shape"][2:]:
        jittered["kernel"] = jittered["shape"][2:]
    elif "kernel" in case:
        kernel_increment = int(rng.integers(0, 2))
        jittered["kernel"] = [k + kernel_increment for k in case["kernel"]]
    if case.get("mode") == "nearest":  # at other ratios, the peers' float32 selects other elements
        jittered["size"] = [2 * n for n in jittered["shape"][2:]]
    if "rois" in case:
        [jittered["rois"]] = jitter([case["rois"]])
    return jittered


def apply_layout(array: np.ndarray, case: Case) -> np.ndarray:
    if case.get("layout") != "nhwc":
        return array
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def make_random_array(shape: tuple[int, ...], case: Case) -> np.ndarray:
    """Return random values in the dtype and layout of `case`."""
    rng, dtype = np.random.default_rng(7), case.get("dtype", "float32")
    values = rng.integers(0, 256, shape) if dtype == "uint8" else rng.standard_normal(shape, np.float32)
    return apply_layout((np.abs(values) if case["op"] == "lp_pool" else values).astype(dtype, copy=False), case)


def make_inputs(case: Case) -> Data:
    rng, shape = np.random.default_rng(8), case["shape"]
    data = {} if case["op"] == "nms" else {"x": make_random_array(shape, case)}
    if "rois" in case:
        count, image = case["rois"], np.array([shape[3], shape[2]]) / case.get("spatial_scale", 1.0)
        sides = np.minimum(np.exp(rng.uniform(*np.log(case["box_side"]), (count, 2))), image - 1)
        corner = rng.uniform(0, 1, (count, 2)) * (image - sides)
        data["rois"] = np.hstack([corner, corner + sides]).astype(np.float32)
        data["batch"] = np.sort(rng.integers(0, shape[0], count))
        data["scores"] = ((rng.permutation(count) + 1) / count).astype(np.float32)
    return data


def get_resize_options(case: Case) -> dict[str, Any]:
    """Return the ONNX attributes that reproduce PyTorch's resizing."""
    antialias = case.get("antialias", False)
    coordinates = "align_corners" if case.get("align_corners") else "half_pixel"
    return {
        "mode": case["mode"],
        "nearest_mode": "floor",
        "coordinate_transformation_mode": "asymmetric" if case["mode"] == "nearest" else coordinates,
        "antialias": antialias,
        "exclude_outside": antialias,
        "cubic_coeff_a": -0.5 if antialias else -0.75,
    }
