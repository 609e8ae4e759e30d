"""Reference preprocessing: the reference resize, then one NumPy step at a time."""

from typing import Any

import numpy as np

from migx.dtypes import Array
from migx.ops import Preprocess, Resize
from migx.shape import Shape
from migx.targets.ref.resize import resize
from migx.targets.ref.target import register_reference


def _fit_axis(image: Array, axis: int, size: int, offset: int, pad_value: Array) -> Array:
    """Return `size` pixels along `axis`, with the first pixel of `image` at `offset` and padding around it."""
    indices = np.arange(size) - offset
    is_inside = (indices >= 0) & (indices < image.shape[axis])
    return np.where(is_inside.reshape(-1, *[1] * (2 - axis)), image.take(indices, axis, mode="clip"), pad_value)


@register_reference(Preprocess)
def preprocess(op: Preprocess, *inputs: Array) -> Array:
    results, antialias = [], op.antialias and op.mode != "nearest"
    options: Any = {"antialias": antialias, "exclude_outside": antialias, "cubic_coeff_a": -0.5 if antialias else -0.75}
    options["coordinate_transformation_mode"] = "half_pixel_accumulated" if op.mode == "nearest" else "half_pixel"
    for image, (x1, y1, x2, y2), is_flipped in op.list_images(inputs):
        placements = op.compute_placements(y2 - y1, x2 - x1)
        sizes = tuple(size for size, _ in placements)
        resize_op = Resize(sizes=sizes, axes=(0, 1), mode=op.mode, nearest_mode="round_prefer_ceil", **options)
        y = resize(resize_op, image[y1:y2, x1:x2]).astype(np.float64)
        if image.dtype.kind in "iu":
            y = y.clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
        y = y[:, ::-1] if is_flipped else y
        for axis, (_, offset) in enumerate(placements):
            y = _fit_axis(y, axis, op.size[axis], offset, np.array(op.pad_value))
        y = y[..., [2, 1, 0, 3][: y.shape[2]]] if op.swap_rb else y
        results.append(((y * op.scale - op.mean) / op.std).transpose(2, 0, 1))
    return np.reshape(results, op.compute_shape([*map(Shape.of, inputs)]).static_lens)
