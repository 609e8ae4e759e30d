"""Launches the point-sampling kernels on dense tensors, whose layouts `kernels.points` describes."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from migx.gpu.kernels.fixed_point import SUM_BITS, convert_sums, find_exponents
from migx.gpu.kernels.points import differentiate_points, sample_points, scatter_points

ELEMENT_BLOCK_SIZE = 2048
_OPTIONS = {"enable_fp_fusion": False}  # a tap's index and its fraction must come from the same rounded position
# By IS_PLANAR, the largest channel count of each block shape: items and channels.
_BLOCK_SHAPES: dict[bool, dict[float, tuple[int, int]]] = {
    True: {1: (128, 1), 4: (128, 4), math.inf: (128, 8)},
    False: {4: (128, 4), 16: (32, 16), 32: (16, 32), math.inf: (8, 64)},
}


class PointSizes(NamedTuple):
    """The run-time arguments that every kernel takes."""

    item_count: int
    group_count: int
    point_count: int
    channel_count: int
    pixel_count: int
    width: int = 1
    height: int = 1
    depth: int = 1


class PointSampler:
    """The launches for one set of sizes. `scales` is None if and only if `levels` is."""

    def __init__(
        self, inputs: list[Tensor], sizes: PointSizes, levels: Tensor | None = None, *, rank: int = 2,
        tap_count: int = 2, padding_mode: str = "zeros", align_corners: bool = False, is_planar: bool = False,
    ) -> None:  # fmt: skip
        self._image_count, self._sizes = len(inputs[0]), sizes
        self._is_empty = 0 in (self._image_count, *sizes)
        self._dtype = tl.float64 if any(x.dtype is torch.float64 for x in inputs) else tl.float32
        block_shape = next(shape for limit, shape in _BLOCK_SHAPES[is_planar].items() if sizes.channel_count <= limit)
        self._item_block_count = self._image_count * sizes.group_count * -(-sizes.item_count // block_shape[0])
        self._block_count = self._item_block_count * -(-sizes.channel_count // block_shape[1])
        rule = rank, tap_count, padding_mode, align_corners
        self._arguments = levels, *sizes, *rule, self._dtype, is_planar, *block_shape

    def sample(self, shape: list[int], x: Tensor, coordinates: Tensor, scales: Tensor | None = None) -> Tensor:
        """Return the samples, with `shape`."""
        if self._is_empty:
            return x.new_zeros(shape)
        samples = x.new_empty(shape)
        sample_points[(self._block_count,)](samples, x, coordinates, scales, *self._arguments, **_OPTIONS)
        return samples

    def compute_point_gradients(
        self, dy: Tensor, x: Tensor, coordinates: Tensor, scales: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """Return the gradients of `coordinates` and `scales`."""
        allocate = torch.zeros_like if self._is_empty else torch.empty_like
        gradients = allocate(coordinates), None if scales is None else allocate(scales)
        if not self._is_empty:
            differentiate_points[(self._item_block_count,)](
                *gradients, dy, x, coordinates, scales, *self._arguments, **_OPTIONS
            )
        return gradients

    def compute_input_gradient(
        self, shape: list[int], dy: Tensor, coordinates: Tensor, scales: Tensor | None = None
    ) -> Tensor:
        """Return the gradient of the sampled input, with `shape`."""
        if self._is_empty:
            return dy.new_zeros(shape)
        dx, count = dy.new_empty(shape), self._image_count
        word_count = dx.numel() * (2 if self._dtype == tl.float64 else 1)
        sums = dy.new_zeros(word_count + 2 * count, dtype=torch.int64)  # one fill also clears the exponents
        exponents = sums[word_count : word_count + count], None if scales is None else sums[word_count + count :]
        for factors, results in zip((dy, scales), exponents, strict=True):
            if factors is not None:
                image_size = factors.numel() // count
                find_exponents[self._get_grid(image_size)](
                    factors, results, image_size, self._dtype, ELEMENT_BLOCK_SIZE
                )
        # A point adds less than 16 to a pixel: 4 for `dy`, times 4 for its scale or for its cubic weights together.
        fraction_bits = SUM_BITS - (self._sizes.item_count * self._sizes.point_count).bit_length()
        scatter_points[(self._block_count,)](
            sums, *exponents, dx.numel(), fraction_bits, dy, coordinates, scales, *self._arguments, **_OPTIONS
        )
        image_size = dx.numel() // count
        convert_sums[self._get_grid(image_size)](
            sums, *exponents, dx, dx.numel(), image_size, fraction_bits, self._dtype, ELEMENT_BLOCK_SIZE
        )
        return dx

    def _get_grid(self, image_size: int) -> tuple[int]:
        return (self._image_count * -(-image_size // ELEMENT_BLOCK_SIZE),)
