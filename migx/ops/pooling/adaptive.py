"""Pooling to a fixed output size, and its gradient."""

from dataclasses import dataclass
from typing import ClassVar

from migx.ops.attributes import attribute, flag, integer, optional, sequence_of
from migx.ops.pooling import backward, forward
from migx.ops.pooling.base import PoolBase, check_lp_order, check_mode, check_storage_order
from migx.ops.pooling.windows import AdaptiveWindows

check_output_size = optional(integer(1))


@dataclass(frozen=True, kw_only=True)
class AdaptivePoolBase(PoolBase):
    """The attributes and windows of adaptive pooling."""

    mode: str = attribute("average", check_mode)
    output_size: tuple[int | None, ...] = attribute((1, 1), sequence_of(check_output_size))  # None: unchanged
    lp_order: int = attribute(2, check_lp_order)
    storage_order: str = attribute("row", check_storage_order)
    with_indices: bool = attribute(False, flag)

    def create_windows(self) -> AdaptiveWindows:
        return AdaptiveWindows(self)


class AdaptivePooling(AdaptivePoolBase):
    """Pools x, `(N, C, ...)`, to the spatial shape `output_size`. The other attributes are those of `Pooling`.

    Along an axis, output i of n pools the elements [floor(i * size / n), ceil((i + 1) * size / n)).
    """

    name: ClassVar[str] = "adaptive_pooling"

    compute_shape = forward.compute_shape
    ensure_layouts = forward.ensure_layouts
    create_launch = forward.create_launch


class AdaptivePoolingGrad(AdaptivePoolBase):
    """The gradient of adaptive average or max pooling with respect to x. Inputs: as for `PoolingGrad`."""

    name: ClassVar[str] = "adaptive_pooling_grad"

    compute_shape = backward.compute_shape
    ensure_layouts = backward.ensure_layouts
    create_launch = backward.create_launch
    supports_strided_out = property(backward.supports_strided_out)

    def __post_init__(self) -> None:
        super().__post_init__()
        backward.validate_attributes(self)
