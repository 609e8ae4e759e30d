"""ONNX's Resize on any axes, and its gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from migx.arrays import Layout, ensure_dense_run, infer_axis_order
from migx.device import Device
from migx.device.cache_key import get_or_create_operator
from migx.device.launch import Launch
from migx.dtypes import ALL_DTYPES, AVERAGED_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, UINT8, Array, DType
from migx.errors import ArgumentError
from migx.geometry.axis_table import AxisTable
from migx.geometry.resize_table import build_resize_table
from migx.ops.attributes import Check, attribute, choice, flag, integer, number, sequence_of
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.resize.fixed_point import create_fixed_point_launch
from migx.ops.resize.sizes import AxisResize as AxisResize
from migx.ops.resize.sizes import build_axis_tables, compute_axis_resizes, compute_resized_shape
from migx.ops.separable import create_separable_launch, encode_element, transpose_tables
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, check_shapes

CROP_MODE = "tf_crop_and_resize"
COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "asymmetric_float32",
    "asymmetric_float64",
    "half_pixel_accumulated",
    CROP_MODE,
)
MODES = ("nearest", "linear", "cubic", "lanczos", "area", "bspline", "lanczos4", "box", "adaptive_average")
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
# By item size, the dtype as which a kernel copies elements without interpreting them.
STORAGE_DTYPES: dict[int, DType] = {
    1: np.dtype("uint8"),
    2: np.dtype("uint16"),
    4: np.dtype("float32"),
    8: np.dtype("float64"),
}

check_scale, check_size = number(positive=True), integer(0)
_VALUE_CHECKS: dict[str, Check[tuple[Any, ...]]] = {
    "scales": sequence_of(check_scale),
    "sizes": sequence_of(check_size),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeBase(TiledOperation):
    """The attributes, shape inference and tap tables of the resize operators. The attributes follow ONNX's Resize."""

    scales: tuple[float, ...] = attribute((), _VALUE_CHECKS["scales"])
    sizes: tuple[int, ...] = attribute((), _VALUE_CHECKS["sizes"])
    nearest_mode: str = attribute("round_prefer_floor", choice(*NEAREST_MODES))
    mode: str = attribute("nearest", choice(*MODES))
    coordinate_transformation_mode: str = attribute("half_pixel", choice(*COORDINATE_MODES))
    cubic_coeff_a: float = attribute(-0.75, number(max_magnitude=1000))  # larger values make the weights cancel
    antialias: bool = attribute(False, flag)  # when downsampling, widen the filter to cover every input element
    axes: tuple[int, ...] = attribute((), sequence_of(integer()))  # the axes of scales, sizes and roi; () means all
    exclude_outside: bool = attribute(False, flag)  # drop taps beyond the edge, instead of clamping them
    extrapolation_value: float = attribute(0.0, number(finite=False))
    keep_aspect_ratio_policy: str = attribute("stretch", choice("stretch", "not_larger", "not_smaller"))
    roi: tuple[float, ...] = attribute((), sequence_of(number()))  # [starts..., ends...], normalized to [0, 1]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scales and self.sizes:
            raise ArgumentError(f"{self.name}: expected scales or sizes, got both: {self.scales} and {self.sizes}")
        if not self.is_crop and (self.roi or self.extrapolation_value != 0):
            name = "roi" if self.roi else "extrapolation_value"
            raise ArgumentError(
                f"{self.name}: {name}={getattr(self, name)!r} would be ignored with "
                f"coordinate_transformation_mode={self.coordinate_transformation_mode!r}; use {CROP_MODE!r}"
            )
        if self.antialias and self.mode == "nearest":
            raise ArgumentError(
                f"{self.name}: antialias=True would be ignored with mode='nearest'; use 'linear' or 'cubic'"
            )
        if self.keep_aspect_ratio_policy != "stretch" and self.scales:
            raise ArgumentError(
                f"{self.name}: keep_aspect_ratio_policy={self.keep_aspect_ratio_policy!r} would be ignored "
                "with scales; use sizes"
            )

    @property
    def is_crop(self) -> bool:
        return self.coordinate_transformation_mode == CROP_MODE

    @functools.cached_property
    def _axes_by_rank(self) -> dict[int, list[int]]:
        return {}

    @functools.cached_property
    def _shared_state(self) -> dict[str, Any]:
        return self.reflect() | {"_axes_by_rank": self._axes_by_rank}

    def with_values(self, name: str, values: tuple[float, ...]) -> Self:
        """Return a copy in which "sizes" or "scales" (`name`) has as many other `values`, each already validated.

        No other check depends on those values, so a call with a new output size need not repeat them.
        """
        copy = object.__new__(type(self))
        state = copy.__dict__
        state.update(self._shared_state)
        state[name] = values
        return copy

    def get_resized_axes(self, rank: int) -> list[int]:
        """Return the non-negative axes of `scales`, `sizes` and `roi`, after checking the lengths of those."""
        if (axes := self._axes_by_rank.get(rank)) is not None:
            return axes
        axes = self.normalize_axes(self.axes, rank) or list(range(rank))
        for name, values, count_per_axis in (
            ("scales", self.scales, 1),
            ("sizes", self.sizes, 1),
            ("roi", self.roi, 2),
        ):
            if values and len(values) != count_per_axis * len(axes):
                raise ArgumentError(
                    f"{self.name}: {name}: expected {count_per_axis * len(axes)} values "
                    f"for {len(axes)} axes, got {values}"
                )
        self._axes_by_rank[rank] = axes
        return axes

    compute_axis_resizes = compute_axis_resizes
    compute_resized_shape = compute_resized_shape

    def build_axis_table(self, input_size: int, resize: AxisResize) -> AxisTable | None:
        """Build the tap table of one axis."""
        return build_resize_table(
            input_size,
            resize.output_size,
            resize.scale,
            self.coordinate_transformation_mode,
            self.nearest_mode if self.mode == "nearest" else self.mode,
            self.antialias,
            self.cubic_coeff_a,
            self.exclude_outside,
            resize.roi,
        )

    def build_axis_tables(self, shape: Sequence[int]) -> list[AxisTable | None]:
        """Build a tap table for each axis of an input of `shape`, with None for unchanged axes."""
        return build_axis_tables(self, shape)


class Resize(ResizeBase):
    """ONNX's Resize on any axes. See `migx.interpolate` for the attributes.

    Inputs: x; optionally sizes (integers) or scales (floats); and optionally roi. The optional inputs replace the
    attributes of the same names.
    """

    name: ClassVar[str] = "resize"
    tensor_input_count: ClassVar[int] = 1
    supports_strided_out: ClassVar[bool] = True

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x", "sizes or scales", "roi", optional=2)
        x = check.dtype("x", ALL_DTYPES if self.mode == "nearest" else AVERAGED_DTYPES)["x"]
        if len(inputs) == 1:
            return self.compute_resized_shape(x)
        if self.scales or self.sizes or (len(inputs) == 3 and self.roi):
            raise ArgumentError(f"{self.name}: expected scales, sizes and roi as attributes or as inputs, got both")
        axes = self.get_resized_axes(x.ndim)
        check.lens("sizes or scales", len(axes)).dtype("sizes or scales", FLOAT_DTYPES + INTEGER_DTYPES)
        if len(inputs) == 3:
            check.lens("roi", 2 * len(axes)).dtype("roi", FLOAT_DTYPES)
        return Shape(x.dtype, [None if axis in axes else size for axis, size in enumerate(x.lens)])

    def replace_attributes(self, values: Sequence[Array], inputs: Sequence[Shape]) -> Self:
        name = "sizes" if values[0].dtype.kind in "iu" else "scales"
        if len(values) == 2:
            return dataclasses.replace(self, **{name: values[0].tolist(), "roi": values[1].tolist()})
        template = get_or_create_operator(self._create_template, name, len(values[0]))
        return template.with_values(name, _VALUE_CHECKS[name](f"{self.name}: {name}", values[0].tolist()))

    def _create_template(self, name: str, value_count: int) -> Self:
        values: dict[str, Any] = {name: (1,) * value_count}
        return dataclasses.replace(self, **values)

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return [ensure_dense_run(inputs[0], infer_axis_order(inputs[0]))]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        [resized] = as_tuple(shape)
        return self.create_resize_launch(inputs, resized, resized, device)

    def create_resize_launch(
        self, inputs: Sequence[Layout], resized: Shape, result: Shape, device: Device, **options: Any
    ) -> Launch:
        """Create a launch that resizes `inputs[0]` to `resized`. `options` select an epilogue that gives `result`."""
        x = inputs[0]
        tables = self.build_axis_tables(x.shape) if all(resized.lens) else [None] * len(x.shape)
        # A maximum over one tap copies the element bit for bit. An epilogue needs the elements in their real dtype.
        is_copy = self.mode == "nearest" or not (any(tables) or options)
        if x.dtype == UINT8 and not (is_copy or options or self.is_crop):
            launch = create_fixed_point_launch(self.name, x, resized.static_lens, infer_axis_order(x), tables, device)
            if launch is not None:
                return launch
        return create_separable_launch(
            self.name,
            inputs,
            [result],
            infer_axis_order(x),
            tables,
            "max" if is_copy else "sum",
            device,
            encode_element(self.extrapolation_value, x.dtype),
            STORAGE_DTYPES[x.dtype.itemsize] if is_copy else None,
            resized.static_lens,
            **options,
        )


class ResizeGrad(ResizeBase):
    """The gradient of `Resize` with respect to x, computed with the transposed tap tables. Inputs: dy, x."""

    name: ClassVar[str] = "resize_grad"

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("dy", "x").dtype("x", FLOAT_DTYPES).same_dtype("dy", "x")
        check.static_sizes("dy", self.compute_resized_shape(check["x"]))
        return check["x"]

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        dy, x = inputs
        return [ensure_dense_run(dy, infer_axis_order(x)), x]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        _, x = inputs
        tables = transpose_tables(self.build_axis_tables(x.shape))
        return create_separable_launch(self.name, inputs, as_tuple(shape), infer_axis_order(x), tables, "sum", device)
