"""Dispatch rules for torchvision's deformable convolution: migx samples blocks of columns, and PyTorch multiplies.

The products run as convolutions, which cover groups without a copy of the columns. On AMD CPUs with AVX-512 they are
also about twice as fast as `mm`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from migx import ops
from migx.arrays import Layout
from migx.device.device import get_active_device
from migx.device.launch import Launch
from migx.torch.decisions import DispatchDecision, DispatchRule
from migx.torch.fallback import (
    EMPTY,
    FULL_PRECISION_DTYPES,
    INVALID,
    require_batch,
    require_supported,
    run_finite,
)
from migx.torch.tensor_launch import BatchInput, TensorLayout, copy_to_format, create_allocator, create_dense_layout

# A block's columns stay in the cache, unless they must be larger to amortize each product's packing of the weight.
BLOCK_BYTES, BLOCK_TO_WEIGHT_RATIO = 4 << 20, 4
_PRODUCT_OPTIONS = (1, 1), (0, 0), (1, 1), False, (0, 0)  # stride, padding, dilation, transposed, output_padding


class _Block(NamedTuple):
    """Whole images, rows of one image, or a part of one row."""

    slices: tuple[slice, ...]  # of an (N, channels, H, W) tensor of the output's size
    shape: tuple[int, ...]  # images, rows and columns
    launches: list[Launch]  # for the columns, then for their gradient if it is needed


def _split_output(shape: Sequence[int], max_pixel_count: int) -> list[tuple[slice, ...]]:
    """Return the slices of about equal blocks of `shape`, (N, H, W), with at most `max_pixel_count` pixels each."""
    axis_slices = []
    for axis, size in enumerate(shape):
        part_count = -(-size // max(1, max_pixel_count // math.prod(shape[axis + 1 :])))
        step = -(-size // part_count)
        axis_slices.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
    return list(itertools.product(*axis_slices))


def _slice_layout(layout: Layout, batch_size: int, *sizes: int) -> Layout:
    """Return the layout of `batch_size` images of `layout`, cropped to `sizes` if they are given."""
    return Layout(layout.dtype, (batch_size, layout.shape[1], *(sizes or layout.shape[2:])), layout.strides)


class DeformConvolution:
    """The blocks and launches for one set of layouts and options. Blocks do not depend on the thread count."""

    def __init__(
        self, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any, is_gradient: bool
    ) -> None:
        strides, padding, dilations = options[:2], options[2:4], options[4:6]
        self.groups, offset_groups, use_mask = options[6:]
        require_supported(weight.ndim == offset.ndim == 4 and mask.ndim, INVALID)
        kernel_shape, (batch_size, _, *output_sizes) = weight.shape[2:], offset.shape
        self.output_shape = batch_size, weight.shape[0], *output_sizes
        self.tap_count = math.prod(kernel_shape)
        # torchvision computes the positions of 16-bit offsets in 16 bits.
        require_batch(TensorLayout(x), 2, FULL_PRECISION_DTYPES)
        require_supported(weight.numel() and offset.numel(), EMPTY)
        require_supported(x.dtype == weight.dtype == offset.dtype == mask.dtype == bias.dtype, INVALID)
        require_supported(min(*strides, *dilations, self.groups) > 0 <= min(padding), INVALID)
        expected_sizes = [
            (size + 2 * pad - dilation * (kernel_size - 1) - 1) // stride + 1
            for size, pad, dilation, kernel_size, stride in zip(
                x.shape[2:], padding, dilations, kernel_shape, strides, strict=True
            )
        ]
        require_supported(
            output_sizes == expected_sizes
            and x.shape[:2] == (batch_size, weight.shape[1] * self.groups)
            and bias.shape == weight.shape[:1]
            and weight.shape[0] % self.groups == 0
            and mask.shape[0] == batch_size
            and (not use_mask or mask.shape[2:] == offset.shape[2:]),
            INVALID,
        )
        self.inputs = [BatchInput(x, is_channels_last=True), *map(BatchInput, (offset, mask)[: 1 + use_mask])]
        self.weight_input = BatchInput(weight, is_channels_last=True)
        self.attributes = {
            "kernel_shape": tuple(kernel_shape), "strides": strides, "dilations": dilations,
            "offset_groups": offset_groups,
        }  # fmt: skip
        dtype, self.column_size = self.inputs[0].layout.dtype, self.tap_count * x.shape[1]
        self.gradient_layouts = [
            create_dense_layout(dtype, item.layout.shape, item.memory_format) for item in self.inputs if is_gradient
        ]
        self.gradient_allocators = [*map(create_allocator, self.gradient_layouts)]
        self.allocate_output = create_allocator(Layout.create_dense(dtype, self.output_shape))
        self.blocks, create_launches = [], functools.cache(self._create_launches)
        max_pixel_count = max(BLOCK_BYTES, BLOCK_TO_WEIGHT_RATIO * weight.nbytes) // (self.column_size * dtype.itemsize)
        for images, *window in _split_output((batch_size, *output_sizes), max_pixel_count):
            shape = tuple(part.stop - part.start for part in (images, *window))
            origin = tuple(
                part.start * stride - pad for part, stride, pad in zip(window, strides, padding, strict=True)
            )
            self.blocks.append(_Block((images, slice(None), *window), shape, create_launches(origin, shape)))
        buffer_size = math.prod(self.blocks[0].shape) * self.column_size
        self.allocate_buffer = create_allocator(Layout.create_dense(dtype, (buffer_size,)))

    def _create_launches(self, origin: tuple[int, ...], shape: tuple[int, ...]) -> list[Launch]:
        def slice_layouts(image: Layout, *points: Layout) -> list[Layout]:
            return [_slice_layout(image, shape[0]), *(_slice_layout(layout, *shape) for layout in points)]

        attributes: Any = self.attributes | {"origin": origin}
        inputs, device = slice_layouts(*(item.layout for item in self.inputs)), get_active_device()
        launch = ops.DeformColumns(**attributes).validate_and_create_launch(inputs, device)
        if not self.gradient_layouts:
            return [launch]
        results = slice_layouts(*self.gradient_layouts)
        op = ops.DeformColumnsGrad(**attributes)
        return [launch, op.create_strided_launch([*launch.outputs, results[0], *inputs], results, device)]

    def _convert_inputs(self, *tensors: Tensor) -> list[Tensor]:
        return [item.convert(tensor) for item, tensor in zip(self.inputs, tensors, strict=False)]

    def _slice_tensors(self, block: _Block, image: Tensor, *points: Tensor) -> list[Tensor]:
        if len(self.blocks) == 1:
            return [image, *points]
        return [image[block.slices[0]], *(tensor[block.slices] for tensor in points)]

    def _view_as_operand(self, tensor: Tensor, batch_size: int, pixel_count: int, tap_count: int) -> Tensor:
        """View (batch, pixels, taps, channels) as channels-last images. Without groups, the taps join the channels."""
        sizes = (1, pixel_count) if self.groups == 1 else (pixel_count, tap_count)
        return tensor.view(batch_size, *sizes, -1).permute(0, 3, 1, 2)

    def _convert_weight(self, weight: Tensor) -> Tensor:
        converted = self.weight_input.convert(weight).permute(0, 2, 3, 1).contiguous()
        return self._view_as_operand(converted, len(weight), 1, self.tap_count)

    def _sample_columns(self, block: _Block, inputs: Sequence[Tensor], buffer: Tensor) -> Tensor:
        run_finite(block.launches[0], *inputs, buffer)
        pixel_count = math.prod(block.shape)
        return self._view_as_operand(buffer[: pixel_count * self.column_size], 1, pixel_count, self.tap_count)

    def run_forward(self, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *_: Any) -> Tensor:
        inputs, weight = self._convert_inputs(x, offset, mask), self._convert_weight(weight)
        y, buffer = self.allocate_output(), self.allocate_buffer()
        with torch._C._DisableAutocast():
            for block in self.blocks:
                columns = self._sample_columns(block, self._slice_tensors(block, *inputs), buffer)
                product = torch.convolution(columns, weight, bias, *_PRODUCT_OPTIONS, self.groups)
                images = product.view(-1, *block.shape).transpose(0, 1)
                y[block.slices] = copy_to_format(images, torch.contiguous_format)
        return y

    def run_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, *_: Any
    ) -> tuple[Tensor, ...]:
        inputs, converted_weight = self._convert_inputs(x, offset, mask), self._convert_weight(weight)
        gradients = [allocate() for allocate in self.gradient_allocators]
        gradients[0].zero_()
        dbias = dy.sum((0, 2, 3))
        buffer, dy = self.allocate_buffer(), copy_to_format(dy, torch.channels_last)
        dweight: Any = None
        for block in self.blocks:
            block_inputs, results = self._slice_tensors(block, *inputs), self._slice_tensors(block, *gradients)
            columns = self._sample_columns(block, block_inputs, buffer)
            block_dy = self._view_as_operand(dy[block.slices].permute(0, 2, 3, 1), 1, math.prod(block.shape), 1)
            dcolumns, block_dweight, _ = torch.ops.aten.convolution_backward.default(
                block_dy, columns, converted_weight, None, *_PRODUCT_OPTIONS, self.groups, (True, True, False)
            )
            dweight = block_dweight if dweight is None else dweight.add_(block_dweight)
            dcolumns = dcolumns.contiguous(memory_format=torch.channels_last)
            run_finite(block.launches[1], dcolumns, results[0], *block_inputs, *results)
        dx, doffset, *dmask = gradients
        dweight = dweight.permute(0, 2, 3, 1).reshape(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
        dx, dweight = (copy_to_format(t, torch.contiguous_format) for t in (dx, dweight))
        return dx, dweight, doffset, dmask[0] if dmask else mask.new_zeros(mask.shape), dbias


def decide_forward(*args: Any) -> DispatchDecision:
    return DispatchDecision(DeformConvolution(*args, is_gradient=False).run_forward)


def decide_backward(dy: Tensor, x: Tensor, *args: Any) -> DispatchDecision:
    convolution = DeformConvolution(x, *args, is_gradient=True)
    require_supported(dy.shape == convolution.output_shape and dy.dtype == x.dtype, INVALID)
    return DispatchDecision(convolution.run_backward)


DISPATCH_RULES: dict[str, DispatchRule] = {"deform_conv2d": decide_forward, "_deform_conv2d_backward": decide_backward}
