"""Plans max pooling with indices, and the gradient of max pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from migx.arrays import get_axis_order
from migx.errors import ProgramError
from migx.geometry.axis_table import AxisTable, build_adaptive_table
from migx.gpu.kernels.blocks import MAX_INT32_PIXELS, count_blocks, select_block_shape
from migx.gpu.kernels.max_pooling import find_maxima, gather_max_gradient
from migx.gpu.runtime import GpuPlan, get_layout, get_torch_dtype, upload
from migx.gpu.tables import ZERO_FILL
from migx.ops.pooling.base import PoolBase
from migx.ops.separable import transpose_tables

MAX_RANK = 3
MIN_SHARED_TAPS = 16  # planar windows of at least this width are read by several threads each
_SHARED_BLOCK_SHAPE, _SHARED_BLOCK_TAPS = (1, 4, 1), 32


class _Windows:
    """The tables from one shape to another on a GPU, with the grid and the kernel arguments that they determine."""

    def __init__(
        self, x: Tensor, tables: Sequence[AxisTable | None], input_shape: Sequence[int], output_shape: Sequence[int]
    ) -> None:
        """`x` is the input of the forward operator. It gives the device and the order of the axes in memory."""
        self.axis_order, self.rank = get_axis_order(get_layout(x)), x.ndim - 2
        self.inverse_order = np.argsort(self.axis_order).tolist()
        self.dense_shape = [output_shape[axis] for axis in self.axis_order]
        self.channel_count = x.shape[1] if self.axis_order[-1] == 1 else 1
        self.plane_count = x.shape[0] * x.shape[1] // self.channel_count
        self.pixel_count = math.prod(output_shape[2:])
        max_pixel_count = max(self.pixel_count, math.prod(input_shape[2:]))
        pixel_dtype = np.dtype(np.int32 if max_pixel_count <= MAX_INT32_PIXELS else np.int64)
        self.pixel_dtype, self.table_bytes = get_torch_dtype(pixel_dtype), 0
        self.block_shape = select_block_shape(self.channel_count)
        self.axis_arguments: list[Any] = [None, 1, 1, 1, 1] * (MAX_RANK - self.rank)
        for axis in range(2, x.ndim):
            table = tables[axis] or build_adaptive_table(input_shape[axis], input_shape[axis])
            first_indices, tap_counts, _, fills = table.to_arrays()
            entries = np.stack([first_indices, np.where(fills == ZERO_FILL, -1, tap_counts)], 1).astype(pixel_dtype)
            self.column_tap_count = int(tap_counts.max())  # the last axis's value remains
            tap_step = table.tap_step if self.column_tap_count > 1 else 1  # an unused step may exceed `pixel_dtype`
            sizes = input_shape[axis], output_shape[axis], self.column_tap_count, tap_step
            self.axis_arguments += [upload(entries, x.device), *sizes]
            self.table_bytes += entries.nbytes

    def allocate_output(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        return source.new_empty(self.dense_shape, dtype=dtype).permute(self.inverse_order)

    def launch_kernel(
        self, kernel: Any, source: Tensor, result: Tensor | None, indices: Tensor, index_plane_stride: int,
        block_shape: tuple[int, int, int], *constants: int,
    ) -> None:  # fmt: skip
        """`source` and `indices` are copied unless they are dense in `axis_order`, as allocated outputs are."""
        source, indices = (tensor.permute(*self.axis_order).contiguous() for tensor in (source, indices))
        block_count, group_stride = count_blocks(self.plane_count, self.pixel_count, self.channel_count, block_shape)
        kernel[(block_count,)](
            source, result, indices, self.plane_count, group_stride, self.channel_count, index_plane_stride,
            *self.axis_arguments, self.rank, *block_shape, *constants,
        )  # fmt: skip

    def find_maxima(
        self, x: Tensor, y: Tensor | None, indices: Tensor, index_plane_stride: int, is_column_order: bool
    ) -> None:
        is_shared = self.channel_count == 1 and self.column_tap_count >= MIN_SHARED_TAPS
        block_shape, block_taps = (_SHARED_BLOCK_SHAPE, _SHARED_BLOCK_TAPS) if is_shared else (self.block_shape, 1)
        self.launch_kernel(find_maxima, x, y, indices, index_plane_stride, block_shape, block_taps, is_column_order)


def _build_tables(op: PoolBase, x: Tensor) -> list[AxisTable | None]:
    if x.ndim - 2 > MAX_RANK:
        raise ProgramError(f"{op} has no GPU kernel for more than {MAX_RANK} spatial axes; run it on the CPU")
    return op.build_axis_tables(x.shape)


def _compute_index_plane_stride(op: PoolBase, x: Tensor) -> int:
    return 0 if op.has_plane_relative_indices else math.prod(x.shape[2:])


def plan_max_pooling(op: PoolBase, output_shape: Sequence[int], x: Tensor) -> GpuPlan:
    """Return the plan for the maxima and their indices."""
    if 0 in output_shape:
        return GpuPlan(lambda x: (x.new_empty(output_shape), x.new_empty(output_shape, dtype=torch.int64)))
    windows, plane_stride = _Windows(x, _build_tables(op, x), x.shape, output_shape), _compute_index_plane_stride(op, x)
    kernel_dtype = torch.uint8 if x.dtype is torch.bool else x.dtype

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        y, indices = windows.allocate_output(x, kernel_dtype), windows.allocate_output(x, torch.int64)
        windows.find_maxima(x.view(kernel_dtype), y, indices, plane_stride, op.storage_order == "column")
        return y.view(x.dtype), indices

    return GpuPlan(run, windows.table_bytes)


def plan_max_pooling_grad(op: PoolBase, dy: Tensor, x: Tensor) -> GpuPlan:
    """Return the plan for dx. Unless `op.with_indices`, a first launch recomputes plane-relative indices."""
    if not x.numel() or not dy.numel():
        return GpuPlan(lambda dy, x, *_: x.new_zeros(x.shape))
    tables = _build_tables(op, x)
    transposed = _Windows(x, transpose_tables(tables), dy.shape, x.shape)

    def gather_gradient(dy: Tensor, indices: Tensor, plane_stride: int) -> Tensor:
        dx = transposed.allocate_output(dy, dy.dtype)
        transposed.launch_kernel(gather_max_gradient, dy, dx, indices, plane_stride, transposed.block_shape)
        return dx

    if op.with_indices:
        plane_stride = _compute_index_plane_stride(op, x)
        return GpuPlan(lambda dy, _, indices: gather_gradient(dy, indices, plane_stride), transposed.table_bytes)
    windows = _Windows(x, tables, x.shape, dy.shape)

    def run(dy: Tensor, x: Tensor) -> Tensor:
        indices = windows.allocate_output(x, windows.pixel_dtype)
        windows.find_maxima(x, None, indices, 0, is_column_order=False)
        return gather_gradient(dy, indices, 0)

    return GpuPlan(run, windows.table_bytes + transposed.table_bytes)
