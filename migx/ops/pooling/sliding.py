"""Pooling with sliding windows, and its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from migx.dtypes import INT32_MAX
from migx.errors import ArgumentError
from migx.ops.attributes import attribute, choice, flag, integer, sequence_of
from migx.ops.pooling import backward, forward
from migx.ops.pooling.base import PoolBase, check_lp_order, check_mode, check_storage_order
from migx.ops.pooling.windows import SlidingWindows

check_positive, check_pad = integer(1, INT32_MAX), integer(0, INT32_MAX)
check_padding_mode = choice("not_set", "valid", "same_upper", "same_lower")


class Window(NamedTuple):
    """The windows along one axis."""

    window_count: int
    kernel_size: int
    stride: int
    dilation: int
    in_dilation: int
    padding: tuple[int, int]
    out_pads: tuple[int, int]


def check_attribute_lengths(
    name: str, rank: int, per_axis: Mapping[str, Sequence[int]], pads: Mapping[str, Sequence[int]]
) -> None:
    """Check that each non-empty attribute has `rank` values. Those in `pads` may also have `2 * rank`."""
    for attribute_name, values in {**per_axis, **pads}.items():
        counts = (rank, 2 * rank) if attribute_name in pads else (rank,)
        if values and len(values) not in counts:
            raise ArgumentError(
                f"{name}: {attribute_name}: expected {' or '.join(map(str, counts))} values "
                f"for {rank} spatial axes, got {values}"
            )


@dataclass(frozen=True, kw_only=True)
class SlidingPoolBase(PoolBase):
    """The attributes and windows of sliding-window pooling."""

    mode: str = attribute("average", check_mode)
    padding: tuple[int, ...] = attribute((), sequence_of(check_pad))  # one per axis, or [begins..., ends...]
    padding_mode: str = attribute("not_set", check_padding_mode)
    stride: tuple[int, ...] = attribute((), sequence_of(check_positive))
    lengths: tuple[int, ...] = attribute((), sequence_of(check_positive))  # the kernel size
    dilations: tuple[int, ...] = attribute((), sequence_of(check_positive))
    ceil_mode: bool = attribute(False, flag)
    count_include_pad: bool = attribute(False, flag)
    lp_order: int = attribute(2, check_lp_order)
    dyn_global: bool = attribute(False, flag)  # global pooling: the kernel size is the input's spatial shape
    out_pads: tuple[int, ...] = attribute((), sequence_of(check_pad))  # zero padding around the result
    in_dilations: tuple[int, ...] = attribute((), sequence_of(check_positive))  # d: d - 1 holes between elements
    storage_order: str = attribute("row", check_storage_order)
    with_indices: bool = attribute(False, flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count_include_pad and self.mode != "average":
            raise ArgumentError(
                f"{self.name}: count_include_pad=True would be ignored with mode={self.mode!r}; use 'average'"
            )
        if any(self.padding) and self.padding_mode != "not_set":
            raise ArgumentError(
                f"{self.name}: padding={self.padding} would be ignored with auto_pad (padding_mode) "
                f"{self.padding_mode!r}; use 'not_set'"
            )
        steps = {"stride": self.stride, "dilations": self.dilations, "in_dilations": self.in_dilations}
        pads = {"padding": self.padding, "out_pads": self.out_pads}
        if self.dyn_global:
            for name, values in (steps | pads | {"lengths": self.lengths}).items():
                default = 0 if name in pads else 1
                if any(value != default for value in values):
                    raise ArgumentError(f"{self.name}: {name}={values} would be ignored with dyn_global=True")
            if self.padding_mode.startswith("same"):
                raise ArgumentError(
                    f"{self.name}: padding_mode={self.padding_mode!r} would be ignored with dyn_global=True"
                )
        elif self.lengths:
            check_attribute_lengths(self.name, len(self.lengths), steps, pads)
        else:
            raise ArgumentError(f"{self.name}: lengths: expected a kernel size for each spatial axis, or dyn_global")

    def create_windows(self) -> SlidingWindows:
        return SlidingWindows(self)

    def compute_window(self, axis: int, size: int) -> Window:
        """Return the windows along spatial `axis`, of `size` input elements, with `padding_mode` resolved."""
        return Window(*self.create_windows().compute_window(axis, size))


class Pooling(SlidingPoolBase):
    """Computes the average, maximum or Lp norm (`mode`) of each window of x, `(N, C, ...)`.

    `lengths` is the kernel size, `padding_mode` is ONNX's auto_pad, `lp_order` is the norm's exponent, and
    `dyn_global` selects global pooling. `with_indices` adds the indices of the maxima as a second result.
    See `migx.max_pool` and `migx.average_pool` for the other attributes.
    """

    name: ClassVar[str] = "pooling"

    compute_shape = forward.compute_shape
    ensure_layouts = forward.ensure_layouts
    create_launch = forward.create_launch


class PoolingGrad(SlidingPoolBase):
    """The gradient of average or max pooling with respect to x.

    Inputs: dy, x and, if `with_indices`, the indices of the forward pass.
    """

    name: ClassVar[str] = "pooling_grad"

    compute_shape = backward.compute_shape
    ensure_layouts = backward.ensure_layouts
    create_launch = backward.create_launch
    supports_strided_out = property(backward.supports_strided_out)

    def __post_init__(self) -> None:
        super().__post_init__()
        backward.validate_attributes(self)
