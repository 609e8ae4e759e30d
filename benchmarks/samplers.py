"""Random calls of the samplers, the warps and the detection operators, with the same call in other libraries."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.runner import Call
from benchmarks.workloads import Case, Data, make_inputs, make_random_array

OPERATORS = (
    "grid_sample", "deformable_attention", "preprocess", "interpolate_argmax", "warp", "remap", "roi_pool",
    "ps_roi_align", "roi_align_rotated", "paste_masks", "box_iou_rotated", "nms_rotated",
)  # fmt: skip
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def draw_sampler_case(op: str, elements: float, rng: np.random.Generator) -> Case:
    is_image = op in ("preprocess", "warp", "remap")
    channels = int(rng.choice([3] if op == "preprocess" else [1, 3, 3, 4] if is_image else [3, 16, 21, 64, 256]))
    channels = {"ps_roi_align": 49 * (channels // 16 + 1), "deformable_attention": 256, "paste_masks": 8}.get(
        op, channels
    )
    sides = [max(7, round((elements / channels) ** 0.5 * rng.uniform(0.7, 1.4))) for _ in range(2)]
    case: Case = {"op": op, "shape": [1, channels, *sides], "size": [round(n * rng.uniform(0.4, 1.2)) for n in sides]}
    if is_image:
        return case | {"layout": "nhwc", "dtype": "float32" if op != "preprocess" and rng.random() < 0.3 else "uint8"}
    count = {"paste_masks": channels, "box_iou_rotated": elements**0.5, "nms_rotated": elements**0.55}.get(op)
    return case | {"rois": int(count or np.clip(elements / channels / 49, 1, 2000)), "box_side": [3, min(sides)]}


def make_sampler_inputs(case: Case) -> Data:
    rng, data, (height, width), size = np.random.default_rng(9), make_inputs(case), case["shape"][2:], case["size"]
    matrix = np.array([[0.9, 0.3, -0.1 * width], [-0.3, 0.9, 0.2 * height]])
    maps = np.float32(np.tensordot(matrix, [*np.indices(size)[::-1], np.ones(size)], 1))
    data |= {
        "matrix": matrix,
        "maps": maps,
        "grid": np.dstack(2 * maps / np.float32([[[width]], [[height]]]) - 1)[None],
    }
    if case["op"] == "deformable_attention":
        data["value"] = make_random_array((1, height * width, 8, 32), case)
        data["locations"] = rng.random((1, size[0] * size[1], 8, 1, 4, 2), np.float32)
        data["weights"] = rng.random(data["locations"].shape[:-1], np.float32)
    if "rois" in data:
        starts, ends = data["rois"][:, :2], data["rois"][:, 2:]
        data["rotated"] = np.float32(
            np.column_stack([(starts + ends) / 2, ends - starts, rng.uniform(-90, 90, len(ends))])
        )
        data["rotated"][:, :2] *= (
            max(1, len(ends) ** 0.5 / 8) if case["op"].endswith(("iou_rotated", "nms_rotated")) else 1
        )
        data["masks"], data["corners"] = rng.random((len(ends), 28, 28), np.float32), np.floor(data["rois"])
    return data


def _get_image(data: Data) -> np.ndarray:
    return np.moveaxis(data["x"][0], 0, -1)


def _make_migx_call(case: Case, data: Data) -> Call:
    import migx

    op, x, size, boxes = case["op"], data["x"], case["size"], (data.get("rois"), data.get("batch"))
    makers: dict[str, Any] = {
        "grid_sample": lambda f: partial(f, x, data["grid"]),
        "deformable_attention": lambda f: partial(f, data["value"], [x.shape[2:]], data["locations"], data["weights"]),
        "preprocess": lambda f: partial(f, _get_image(data), size, antialias=False, mean=MEAN, std=STD),
        "interpolate_argmax": lambda f: partial(f, x, size, axes=(2, 3)),
        "warp": lambda f: partial(f, _get_image(data), data["matrix"], size[::-1], axes=(1, 0)),
        "remap": lambda f: partial(f, _get_image(data), data["maps"][::-1], axes=(0, 1)),
        "roi_pool": lambda f: partial(f, x, *boxes, 7, 1.0),
        "ps_roi_align": lambda f: partial(f, x, *boxes, 7, 1.0, 2),
        "roi_align_rotated": lambda f: partial(f, x, data["rotated"], data["batch"], 7, 1.0, 2),
        "paste_masks": lambda f: partial(f, data["masks"], data["corners"], x.shape[2:]),
        "box_iou_rotated": lambda f: partial(f, data["rotated"], data["rotated"]),
        "nms_rotated": lambda f: partial(f, data["rotated"], data["scores"], 0.5, clockwise=True),
    }
    return makers[op](getattr(migx, op))


def _make_torch_call(case: Case, data: Data, threads: int) -> Call:
    import torch
    import torch.nn.functional as F
    from torchvision import ops

    torch.set_num_threads(threads)
    tensors = {name: torch.from_numpy(array) for name, array in data.items()}
    op, x = case["op"], tensors["x"]
    if op == "grid_sample":
        return partial(F.grid_sample, x, tensors["grid"], align_corners=False)
    if op == "interpolate_argmax":
        return lambda: F.interpolate(x, case["size"], mode="bilinear").max(1).indices
    if op == "box_iou_rotated":
        return partial(ops.box_iou, tensors["rotated"], tensors["rotated"], "cxcywhr")
    if op in ("roi_pool", "ps_roi_align"):
        return partial(getattr(ops, op), x, [tensors["rois"]], 7, 1.0, *[2] * (op == "ps_roi_align"))
    if op == "deformable_attention":

        def attend() -> Any:
            heads = tensors["value"][0].permute(1, 2, 0).reshape(8, 32, *x.shape[2:])
            samples = F.grid_sample(
                heads, 2 * tensors["locations"][0, :, :, 0].transpose(0, 1) - 1, align_corners=False
            )
            return (samples * tensors["weights"][0].permute(1, 2, 0, 3)).sum(-1).view(256, -1).T.contiguous()

        return attend
    raise NotImplementedError


def _make_opencv_call(case: Case, data: Data, threads: int) -> Call:
    import cv2

    cv2.setNumThreads(threads)
    op, image, size = case["op"], _get_image(data), case["size"][::-1]
    if op == "warp":
        return partial(cv2.warpAffine, image, data["matrix"], size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    if op == "remap":
        return partial(cv2.remap, image, *data["maps"], cv2.INTER_LINEAR)
    if op == "preprocess":
        scale, offset = (
            np.float32(values)[:, None, None] for values in (1 / 255 / np.array(STD), np.divide(MEAN, STD))
        )
        return lambda: np.ascontiguousarray(cv2.resize(image, size).transpose(2, 0, 1)) * scale - offset
    if op == "nms_rotated":
        rectangles = [((x, y), (width, height), angle) for x, y, width, height, angle in data["rotated"].tolist()]
        return partial(cv2.dnn.NMSBoxesRotated, rectangles, data["scores"].tolist(), 0.0, 0.5)
    if op == "paste_masks":

        def paste_masks() -> np.ndarray:
            result = np.zeros((len(data["masks"]), *image.shape[:2]), np.float32)
            for plane, mask, (x1, y1, x2, y2) in zip(result, data["masks"], data["corners"].astype(int), strict=True):
                plane[y1:y2, x1:x2] = cv2.resize(mask, (x2 - x1, y2 - y1))
            return result

        return paste_masks
    raise NotImplementedError


def make_sampler_call(engine: str, case: Case, threads: int) -> Call:
    """Return the call of `engine`, which is named as in `benchmarks.engines`."""
    if engine not in ("migx", "torch", "opencv"):
        raise NotImplementedError
    data = make_sampler_inputs(case)
    if engine == "migx":
        return _make_migx_call(case, data)
    return (_make_torch_call if engine == "torch" else _make_opencv_call)(case, data, threads)
