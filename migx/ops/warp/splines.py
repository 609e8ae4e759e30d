"""The separable operators of B-splines: their prefilter, and their samples at evenly spaced positions."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from migx.arrays import Layout, ensure_dense_run, infer_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import ALL_DTYPES, AVERAGED_DTYPES, FLOAT64, Array, DType, get_accumulator_dtype
from migx.errors import ArgumentError
from migx.geometry.axis_table import AxisTable
from migx.geometry.spline_table import build_spline_table
from migx.machine import check_memory
from migx.ops.attributes import attribute, choice, integer, number, sequence_of
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.resize.resize import STORAGE_DTYPES
from migx.ops.separable import create_separable_launch, encode_element
from migx.ops.tiled import TiledOperation
from migx.ops.warp.filters import BORDER_MODES, SPLINE_MODES, get_polynomials, get_prefilter
from migx.ops.warp.warp import MAX_PADDING
from migx.shape import Shape, ShapeChecks, check_shapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplineBase(TiledOperation):
    """Results are float32, or float64 for such an input. Order 0 copies elements of any dtype."""

    axes: tuple[int, ...] = attribute((), sequence_of(integer()))
    order: int = attribute(3, integer(0, len(SPLINE_MODES) - 1))

    @abstractmethod
    def build_axis_table(self, index: int, x: Layout, input_size: int) -> AxisTable:
        """Build the table of `axes[index]`."""

    def get_empty_value(self) -> float:
        return 0.0

    def get_result_dtype(self, dtype: DType) -> DType:
        return get_accumulator_dtype(dtype) if self.order else dtype

    def check_input(self, inputs: Sequence[Shape]) -> ShapeChecks:
        return check_shapes(self, inputs).has("t").dtype("t", AVERAGED_DTYPES if self.order else ALL_DTYPES)

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, dtype = inputs[0], self.get_result_dtype(inputs[0].dtype)
        if x.dtype != dtype:
            check_memory(f"{self.name}: a {dtype} copy of the input", x.size * dtype.itemsize)
            x = x.astype(dtype)
        return [ensure_dense_run(x, infer_axis_order(x))]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        x, [result] = inputs[0], as_tuple(shape)
        tables: list[AxisTable | None] = [None] * x.ndim
        for index, axis in enumerate(self.normalize_axes(self.axes, x.ndim) if all(result.lens) else ()):
            tables[axis] = self.build_axis_table(index, x, x.shape[axis])
        empty_value = encode_element(self.get_empty_value(), x.dtype)
        return create_separable_launch(
            self.name,
            inputs,
            [result],
            infer_axis_order(x),
            tables,
            "sum" if self.order else "max",
            device,
            empty_value,
            None if self.order else STORAGE_DTYPES[x.dtype.itemsize],
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplineFilter(SplineBase):
    """The coefficients of the B-spline of `order` that interpolates t along `axes`. Input: t."""

    name: ClassVar[str] = "spline_filter"

    border_mode: str = attribute("mirror", choice("mirror", "reflect"))

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        t = self.check_input(inputs)["t"]
        self.normalize_axes(self.axes, t.ndim)
        return Shape(self.get_result_dtype(t.dtype), t.lens)

    def build_axis_table(self, index: int, x: Layout, input_size: int) -> AxisTable:
        taps = get_prefilter(self.order, x.dtype == FLOAT64)
        return build_spline_table(input_size, input_size, taps, BORDER_MODES.index(self.border_mode))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplineResample(SplineBase):
    """Samples B-spline coefficients t. Along each axis, output i lies at `(i + shift) * step + offset`. Input: t.

    A position is at most its axis's entry in `max_positions`. It does not count the `padding` at the axis's start.
    """

    name: ClassVar[str] = "spline_resample"

    sizes: tuple[int, ...] = attribute((), sequence_of(integer(0)))
    shifts: tuple[float, ...] = attribute((), sequence_of(number()))
    steps: tuple[float, ...] = attribute((), sequence_of(number()))
    offset: float = attribute(0.0, number())
    max_positions: tuple[float, ...] = attribute((), sequence_of(number(finite=False)))
    border_mode: str = attribute("mirror", choice(*BORDER_MODES[1:]))
    border_value: float = attribute(0.0, number(finite=False))
    padding: int = attribute(0, integer(0, MAX_PADDING))

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "sizes", "shifts", "steps", "max_positions":
            if len(values := getattr(self, name)) != len(self.axes) or any(map(math.isnan, values)):
                raise ArgumentError(
                    f"{self.name}: {name}: expected a number for each of axes {self.axes}, got {values}"
                )
        if self.border_mode == "wrap" and 2 * self.padding <= self.order + 1:
            raise ArgumentError(f"{self.name}: padding: expected room for the wrapped taps, got {self.padding}")

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = self.check_input(inputs)
        t, lens = check["t"], list(check["t"].lens)
        for axis, size in zip(self.normalize_axes(self.axes, t.ndim), self.sizes, strict=True):
            if isinstance(length := lens[axis], int) and length <= 2 * self.padding and 0 not in self.sizes:
                check.fail("t", f"more than {2 * self.padding} elements along axis {axis}", t)
            lens[axis] = size
        return Shape(self.get_result_dtype(t.dtype), lens)

    def get_empty_value(self) -> float:
        return self.border_value

    def build_axis_table(self, index: int, x: Layout, input_size: int) -> AxisTable:
        return build_spline_table(
            input_size, self.sizes[index], get_polynomials(SPLINE_MODES[self.order]),
            BORDER_MODES.index(self.border_mode), self.padding, (self.shifts[index], self.steps[index], self.offset),
            self.max_positions[index],
        )  # fmt: skip
