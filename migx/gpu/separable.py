"""Plans a separable reduction as passes over one axis, or over two that are adjacent in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from migx.geometry.axis_table import AxisTable, build_adaptive_table
from migx.gpu.kernels.blocks import MAX_INT32_PIXELS, count_blocks, select_block_shape
from migx.gpu.kernels.separable import reduce_axes
from migx.gpu.runtime import GpuPlan, get_numpy_dtype, get_sum_dtype
from migx.gpu.tables import EMPTY_FILL, ZERO_FILL, GpuTable, upload_table
from migx.ops.separable import encode_element

MAX_FUSED_TAPS = 16  # of two axes together; with more, a pass for each reads less
STORAGE_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by item size


class _Pass(NamedTuple):
    input_shape: tuple[int, int, int, int]  # planes, height, width and channels
    rows: GpuTable
    columns: GpuTable

    def run(self, x: Tensor, dtype: torch.dtype, is_max: bool) -> Tensor:
        plane_count, height, width, channel_count = self.input_shape
        output_sizes = self.rows.output_size, self.columns.output_size
        y = torch.empty((plane_count, *output_sizes, channel_count), dtype=dtype, device=x.device)
        block_shape = select_block_shape(channel_count)
        block_count, group_stride = count_blocks(plane_count, math.prod(output_sizes), channel_count, block_shape)
        tables = [field for t in (self.rows, self.columns) for field in (*t[:2], t.tap_count, t.tap_step)]
        reduce_axes[(block_count,)](
            x,
            y,
            plane_count,
            group_stride,
            height,
            width,
            *output_sizes,
            channel_count,
            *tables,
            is_max,
            *block_shape,
            enable_fp_fusion=True,
        )
        return y


def _list_passes(shape: list[int], tables: dict[int, GpuTable], identity: GpuTable) -> list[_Pass]:
    """`tables` are by dim, in memory order. The dim that shrinks the most goes first. `shape` is updated."""
    passes = []
    while tables:
        dim = min(tables, key=lambda dim: (tables[dim].output_size / shape[dim], dim))
        dims = [dim]
        for pair in [dim, dim + 1], [dim - 1, dim]:
            if (
                set(pair) <= set(tables)
                and math.prod(tables[item].tap_count for item in pair) <= MAX_FUSED_TAPS
                and math.prod(tables[item].output_size for item in pair) <= MAX_INT32_PIXELS
            ):
                dims = pair
        height, width = shape[dims[0]] if len(dims) == 2 else 1, shape[dims[-1]]
        input_shape = math.prod(shape[: dims[0]]), height, width, math.prod(shape[dims[-1] + 1 :])
        passes.append(_Pass(input_shape, tables[dims[0]] if len(dims) == 2 else identity, tables[dims[-1]]))
        for item in dims:
            shape[item] = tables.pop(item).output_size
    return passes


def plan_reduction(
    x: Tensor, output_shape: Sequence[int], axis_order: Sequence[int], tables: Sequence[AxisTable | None],
    reduction: str, empty_value: float = 0,
) -> GpuPlan:  # fmt: skip
    """Return the plan that reduces its first input, `x`, along each axis that has a table.

    `reduction` is "sum", "max" or "copy". The result is dense in `axis_order`; `x` is copied first unless it is too.
    """
    dtype, sum_dtype, inverse_order = x.dtype, get_sum_dtype(x.dtype), np.argsort(axis_order).tolist()
    dense_shape = [output_shape[axis] for axis in axis_order]
    if 0 in output_shape or 0 in x.shape:
        return GpuPlan(lambda x, *_: x.new_zeros(dense_shape).permute(inverse_order))
    gpu_tables = {
        dim: upload_table(table, sum_dtype, x.device)
        for dim, axis in enumerate(axis_order)
        if (table := tables[axis]) is not None
    }
    identity = upload_table(build_adaptive_table(1, 1), sum_dtype, x.device)
    passes = _list_passes([x.shape[axis] for axis in axis_order], dict(gpu_tables), identity)
    storage_dtype = STORAGE_DTYPES[dtype.itemsize]
    kernel_dtype = storage_dtype if reduction == "copy" or dtype is torch.bool else dtype
    pass_dtypes = [sum_dtype if reduction == "sum" else kernel_dtype] * (len(passes) - 1) + [kernel_dtype]
    empty_bits = np.frombuffer(encode_element(empty_value, get_numpy_dtype(dtype)), f"i{dtype.itemsize}", 1).item()
    fills = [
        (dim, table.filled_outputs[code], bits)
        for code, bits in [(EMPTY_FILL, empty_bits), (ZERO_FILL, 0)]
        for dim, table in gpu_tables.items()
        if code in table.filled_outputs
    ]

    def run(x: Tensor, *_: Tensor) -> Tensor:
        y = x.permute(*axis_order).view(kernel_dtype)
        y = y.contiguous() if passes else y.clone(memory_format=torch.contiguous_format)
        for item, pass_dtype in zip(passes, pass_dtypes, strict=False):
            y = item.run(y, pass_dtype, reduction != "sum")
        y = y.view(dense_shape)
        for fill in fills:
            y.view(storage_dtype).index_fill_(*fill)
        return y.view(dtype).permute(inverse_order)

    return GpuPlan(run, sum(table.nbytes for table in gpu_tables.values()))
