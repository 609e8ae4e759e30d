"""The base class of the pooling operators. Subclasses define the windows; `forward` and `backward` launch kernels."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from migx.arrays import ensure_dense_axes
from migx.dtypes import Array
from migx.errors import ArgumentError
from migx.geometry.axis_table import AxisTable
from migx.ops.attributes import choice, integer
from migx.ops.pooling.windows import PoolWindows
from migx.ops.tiled import TiledOperation

check_mode = choice("average", "max", "lpnorm")
check_lp_order = integer(1, 1 << 20)
check_storage_order = choice("row", "column")


class PoolBase(TiledOperation):
    """The attribute validation common to sliding and adaptive pooling."""

    supports_strided_out: ClassVar[bool] = True
    has_plane_relative_indices: ClassVar[bool] = False  # indices are relative to their (N, C) plane, as in PyTorch

    # This class is not a dataclass, so each subclass declares these as fields in its own order.
    mode: str
    lp_order: int
    storage_order: str
    with_indices: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lp_order != 2 and self.mode != "lpnorm":
            raise ArgumentError(
                f"{self.name}: lp_order={self.lp_order} would be ignored with mode={self.mode!r}; use 'lpnorm'"
            )
        if self.with_indices and self.mode != "max":
            raise ArgumentError(f"{self.name}: with_indices=True would be ignored with mode={self.mode!r}; use 'max'")
        if self.storage_order != "row" and not self.with_indices:
            raise ArgumentError(f"{self.name}: storage_order={self.storage_order!r} would be ignored without indices")

    @abstractmethod
    def create_windows(self) -> PoolWindows:
        """Return the windows that the attributes define."""

    @functools.cached_property
    def windows(self) -> PoolWindows:
        return self.create_windows()

    def build_axis_tables(self, shape: Sequence[int]) -> list[AxisTable | None]:
        """Build a tap table for each axis of an input of `shape`, with None for unchanged axes."""
        return self.windows.build_axis_tables(tuple(shape))


def ensure_layout(x: Array, axis_order: Sequence[int], dense_planes: bool = False) -> Array:
    """Return `x`, copied unless its rows are dense or, with `dense_planes`, all its spatial axes are."""
    return ensure_dense_axes(x, axis_order, (x.ndim - 2 if dense_planes else 1) + (axis_order[-1] == 1))
