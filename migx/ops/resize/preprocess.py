"""The preprocessing of images for a model: crop, resize, flip, pad, normalize and transpose in one pass."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from migx.arrays import Layout
from migx.device import Device
from migx.device.cache_key import make_cache_key
from migx.device.launch import Launch
from migx.device.launch_cache import get_cache_entry, put_cache_entry
from migx.dtypes import AVERAGED_DTYPES, FLOAT32, INT32_MAX, INTEGER_DTYPES, Array, DType, as_dtype
from migx.errors import ArgumentError, ShapeError
from migx.kernels.image.plan import PreprocessPlan
from migx.kernels.image.taps import RESULT_UNIT
from migx.ops.attributes import attribute, choice, flag, integer, number, sequence_of
from migx.ops.operation import SpecializedCall
from migx.ops.resize import preprocess_images
from migx.ops.resize.resize import MODES
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, check_shapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocess(TiledOperation):
    """Computes `(resized * scale - mean) / std` with the channels first. See `migx.preprocess` for the attributes.

    Inputs: one or more images, each `(H, W)` or `(H, W, C)`, or one `(N, H, W, C)` array; then crops, `(M, 4)`
    integers; and flips, `(M,)` booleans. M is 0 for none, 1 for the same on all images, or the image count. The result
    is `(N, C, h, w)`, or without `is_batch` `(C, h, w)`.
    """

    name: ClassVar[str] = "preprocess"
    has_data_dependent_plan: ClassVar[bool] = True

    size: tuple[int, ...] = attribute((224, 224), sequence_of(integer(1, INT32_MAX)))
    fit: str = attribute("stretch", choice("stretch", "letterbox", "center_crop"))
    pad_value: tuple[float, ...] = attribute((0.0,), sequence_of(number()))
    mode: str = attribute("linear", choice(*MODES))
    antialias: bool = attribute(True, flag)
    scale: tuple[float, ...] = attribute((1 / 255,), sequence_of(number()))
    mean: tuple[float, ...] = attribute((0.0,), sequence_of(number()))
    std: tuple[float, ...] = attribute((1.0,), sequence_of(number()))
    swap_rb: bool = attribute(False, flag)
    dtype: str = attribute("float32", choice(*AVERAGED_DTYPES))
    channels_last: bool = attribute(False, flag)
    is_batch: bool = attribute(True, flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.size) != 2:
            raise ArgumentError(f"{self.name}: size: expected (height, width), got {self.size}")
        if 0 in self.std:
            raise ArgumentError(f"{self.name}: std: expected nonzero values, got {self.std}")

    @functools.cached_property
    def filter_options(self) -> tuple[str, bool, float]:
        """The filter, whether to antialias and drop outside taps, and the cubic coefficient: all as in PyTorch."""
        antialias = self.antialias and self.mode != "nearest"
        return "round_prefer_ceil" if self.mode == "nearest" else self.mode, antialias, -0.5 if antialias else -0.75

    @functools.cached_property
    def _result_dtype(self) -> DType:
        return as_dtype(self.dtype)

    check_images = preprocess_images.check_images
    compute_placements = preprocess_images.compute_placements
    list_images = preprocess_images.list_images
    create_launch = preprocess_images.create_launch

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        if len(inputs) < 3:
            raise ShapeError(f"{self.name}: expected at least 3 inputs (images, crops, flips), got {len(inputs)}")
        check = check_shapes(self, inputs[-2:]).has("crops", "flips")
        check.lens("crops", None, 4).dtype("crops", INTEGER_DTYPES).lens("flips", None).dtype("flips", ("bool",))
        images = inputs[:-2]
        is_stacked = len(images) == 1 and images[0].ndim == 4 and self.is_batch
        image_count = images[0].lens[0] if is_stacked else len(images)
        if not self.is_batch and image_count != 1:
            raise ShapeError(f"{self.name}: expected one image with is_batch=False, got {image_count}")
        for name, count in ("crop", inputs[-2].lens[0]), ("flip", inputs[-1].lens[0]):
            if count not in (0, 1, image_count) and isinstance(count, int) and isinstance(image_count, int):
                raise ArgumentError(f"{self.name}: {name}: expected one for each of {image_count} images, got {count}")
        if isinstance(channel_count := self.check_images(images, is_stacked), int):
            self.get_coefficients(channel_count)
        dims = (channel_count, *self.size)
        return Shape(self._result_dtype, (image_count, *dims) if self.is_batch else dims)

    @functools.cached_property
    def _coefficients(self) -> dict[int, Array]:
        return {}

    def get_coefficients(self, channel_count: int) -> Array:
        """Validate the per-channel attributes, and return the `coefficients` of a `PreprocessPlan`."""
        if (coefficients := self._coefficients.get(channel_count)) is not None:
            return coefficients
        if self.swap_rb and channel_count not in (3, 4):
            raise ArgumentError(f"{self.name}: swap_rb: expected images of 3 or 4 channels, got {channel_count}")
        names = "scale", "mean", "std", "pad_value"
        for name in names:
            if len(values := getattr(self, name)) not in (1, channel_count):
                raise ArgumentError(
                    f"{self.name}: {name}: expected one value, or one for each of the {channel_count} channels "
                    f"of (H, W, C) images, got {values}"
                )
        scale, mean, std, pad_value = (np.broadcast_to(getattr(self, name), channel_count) for name in names)
        pad_value = pad_value[[2, 1, 0, 3][:channel_count]] if self.swap_rb else pad_value
        rows = [scale / std, scale / std / RESULT_UNIT, -mean / std, (pad_value * scale - mean) / std]
        return self._coefficients.setdefault(channel_count, np.array(rows, FLOAT32))

    def compute_transforms(self, arrays: Sequence[Array]) -> tuple[Array, Array]:
        """Return the scales and the offsets, as (x, y), that map positions in each result to positions in its image."""
        rows = []
        for _, (x1, y1, x2, y2), is_flipped in self.list_images(arrays):
            (height, top), (width, left) = self.compute_placements(y2 - y1, x2 - x1)
            x_scale, y_scale = (x2 - x1) / width * (-1 if is_flipped else 1), (y2 - y1) / height
            rows.append((x_scale, y_scale, (x2 if is_flipped else x1) - left * x_scale, y1 - top * y_scale))
        transforms = np.array(rows, np.float64).reshape((-1, 4) if self.is_batch else 4)
        return transforms[..., :2].copy(), transforms[..., 2:].copy()

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """`create_launch` copies an image if it must, after cropping it."""
        return inputs

    def get_or_create_launch(
        self, args: Sequence[Any], device: Device, function_key: Hashable = None
    ) -> tuple[Sequence[Array], Launch]:
        """Cache only the launch of one whole array: crops, and the sizes in a list, rarely repeat."""
        arrays, key = self.as_arrays(args), None
        if len(arrays) == 3 and not arrays[1].size and arrays[2].size <= 1:
            key = make_cache_key(self._cache_key, device.key, arrays, (arrays[2].tolist(),))
        if (launch := get_cache_entry(key)) is None:
            launch = self.create_launch(arrays, self._validate_shapes(Layout.from_arrays(arrays)), device)
            if cast(PreprocessPlan, launch.kernel_plan).has_relative_addresses:
                put_cache_entry(key, launch)
        return arrays, launch

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        return lambda args, _: self.run(args)
