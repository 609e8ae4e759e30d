"""The preprocessing of images for a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from migx.arrays import as_array
from migx.device.cache_key import get_or_create_operator
from migx.dtypes import INT32_MAX, INT64, Array, as_dtype, get_dtype_name
from migx.errors import ArgumentError, DTypeError, ShapeError, format_value
from migx.functional.dispatch import Operand, add_to_module, as_operand, get_rank, get_shape
from migx.functional.resize import is_likely_channels_last
from migx.functional.spellings import check_mode
from migx.ir import Instruction
from migx.ops import Preprocess
from migx.ops.attributes import flag, is_sequence

NO_CROPS = np.zeros((0, 4), INT64)
FLIPS = {False: np.array([False]), True: np.array([True])}
PALETTE_MODES = ("P", "PA", "1")  # of Pillow images whose arrays are not intensities


def preprocess(
    images: Any, size: int | Sequence[int], *, crop: Any = None, flip: Any = False, fit: str = "stretch",
    pad_value: Any = 0, mode: str = "linear", antialias: bool = True, scale: Any = 1 / 255, mean: Any = 0, std: Any = 1,
    swap_rb: bool = False, dtype: Any = "float32", channels_last: bool = False, return_transform: bool = False,
    out: Any = None,
) -> Any:  # fmt: skip
    """Crop, resize, flip, pad, normalize and transpose `images` in one pass: `(resized * scale - mean) / std`.

    Args:
        images: One `(H, W, C)` or `(H, W)` image, which gives `(C, h, w)`; or an `(N, H, W, C)` array or a list of
            images of any sizes, which give `(N, C, h, w)`. An image is an array, a tensor or a Pillow image.
        size: `(h, w)`, or the side of a square.
        crop: `(x1, y1, x2, y2)` in whole pixels, or one such box for each image. Filters do not read beyond it.
        flip: Whether to flip horizontally, or one flag for each image.
        fit: "stretch" ignores the aspect ratio. "letterbox" fits the whole image and pads it; "center_crop" fills the
            result and drops the excess. Both center the image.
        pad_value: The letterbox's padding in the units and channel order of `images`: a number, or one per channel.
        mode: The filter: "nearest", "linear", "cubic", "lanczos" or "area".
        antialias: When downsampling, widen the filter so that it covers every pixel, as Pillow does.
        scale: A number, or one for each channel of the result. So are `mean` and `std`.
        swap_rb: Swap the first and the third channel, as from OpenCV's BGR to RGB.
        dtype: The result's type. Integers are rounded and saturated.
        channels_last: Store the result with its channels innermost. Its shape is the same.
        return_transform: Return `(result, scales, offsets)`. The position `(x, y)` in a result is at
            `(x, y) * scales + offsets` in its image; both arrays are `(2,)`, or `(N, 2)` for a batch.
        out: The array to write to.
    """
    operands, is_batch = _list_images(images)
    options = size, fit, pad_value, mode, antialias, scale, mean, std, swap_rb, dtype, channels_last, is_batch
    op = get_or_create_operator(_create_preprocess, *options)
    operands += _as_crops(crop), _as_flips(flip)
    returns_transform = return_transform is not False and flag("preprocess: return_transform", return_transform)
    if Instruction in map(type, operands):
        if out is not None or returns_transform:
            raise ArgumentError("preprocess: out and return_transform are supported only for array inputs")
        return add_to_module(op, operands)
    arrays: Any = operands
    result = op.run(arrays, out)
    return (result, *op.compute_transforms(arrays)) if returns_transform else result


def _create_preprocess(
    size: Any, fit: Any, pad_value: Any, mode: Any, antialias: Any, scale: Any, mean: Any, std: Any, swap_rb: Any,
    dtype: Any, channels_last: Any, is_batch: bool,
) -> Preprocess:  # fmt: skip
    check_mode("preprocess", mode, has_presets=False)
    per_channel = {"pad_value": pad_value, "scale": scale, "mean": mean, "std": std}
    sequences: Any = {name: value if is_sequence(value) else (value,) for name, value in per_channel.items()}
    return Preprocess(
        size=size if is_sequence(size) else (size, size), fit=fit, mode=mode, antialias=antialias, swap_rb=swap_rb,
        dtype=get_dtype_name(as_dtype(dtype, "preprocess: dtype")), channels_last=channels_last, is_batch=is_batch,
        **sequences,
    )  # fmt: skip


def _list_images(images: Any) -> tuple[list[Operand], bool]:
    """Return the operator's image inputs, and whether the result has a batch axis."""
    if not isinstance(images, list | tuple):
        operand = _as_image(images, "preprocess: images")
        return [operand], get_rank(operand) == 4
    if not images:
        raise ArgumentError("preprocess: images: expected at least one image, got an empty list")
    if all(isinstance(image, list | tuple) for image in images):
        raise DTypeError(
            "preprocess: images: nested lists may be one image or a batch; pass an array, or a list of arrays"
        )
    operands = [_as_image(image, f"preprocess: image {index}") for index, image in enumerate(images)]
    if len(operands) == 1 and (shape := get_shape(operands[0])).ndim == 4:
        raise ArgumentError(f"preprocess: image 0: expected (H, W) or (H, W, C), got {shape}")
    return operands, True


def _as_image(image: Any, label: str) -> Operand:
    if type(image) is not np.ndarray and hasattr(image, "getpalette"):
        if image.mode in PALETTE_MODES:
            raise DTypeError(f"{label}: got a Pillow image of mode {image.mode!r}; call convert('RGB') first")
        try:
            image = np.asarray(image)
        except (OSError, ValueError, AssertionError) as error:  # Pillow decodes lazily, even after its file is closed
            raise ArgumentError(f"{label}: cannot decode the Pillow image, or its file is closed: {error!r}") from error
    operand = as_operand(image, label)
    shape = operand.shape if isinstance(operand, np.ndarray) else operand.tensor_shape.lens
    if len(shape) >= 3 and is_likely_channels_last(shape[:-4:-1], 2):
        raise ShapeError(
            f"{label}: expected (H, W, C), got {shape}, which has its channels first; use moveaxis(image, -3, -1)"
        )
    return operand


def _as_crops(crop: Any) -> Operand:
    if crop is None or isinstance(crop, Instruction):
        return NO_CROPS if crop is None else crop
    if type(crop) is tuple and [*map(type, crop)] == [int] * 4 and 0 <= min(crop) <= max(crop) <= INT32_MAX:
        return np.array([crop], INT64)  # a loader's usual argument; the checks below take 5 microseconds
    for index, box in enumerate(crop if isinstance(crop, list | tuple) and any(map(is_sequence, crop)) else ()):
        if not (is_sequence(box) and len(box) == 4):
            raise ArgumentError(f"preprocess: image {index}: crop: expected (x1, y1, x2, y2), got {format_value(box)}")
    crops = as_array(crop, "preprocess: crop")
    if crops.dtype.kind == "f" and np.array_equal(crops, np.rint(np.clip(crops, -(2.0**62), 2.0**62))):
        crops = crops.astype(INT64)
    if crops.dtype.kind not in "iu" or crops.ndim not in (1, 2) or crops.shape[-1] != 4 or not crops.size:
        raise ArgumentError(
            f"preprocess: crop: expected (x1, y1, x2, y2) in whole pixels, or one such box for each image, "
            f"got {format_value(crop)}"
        )
    return crops.reshape(-1, 4)


def _as_flips(flip: Any) -> Operand:
    if type(flip) is bool or isinstance(flip, Instruction):
        return FLIPS[flip] if type(flip) is bool else flip
    flips: Array = as_array(flip, "preprocess: flip")
    if flips.ndim > 1 or not flips.size or flips.dtype.kind == "f" or not np.array_equal(flips, flips != 0):
        raise ArgumentError(
            f"preprocess: flip: expected True or False, or one for each image, got {format_value(flip)}"
        )
    return (flips != 0).reshape(-1)
