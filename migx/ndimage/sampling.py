"""Maps SciPy's orders and boundary modes to migx's operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from migx.device.cache_key import get_or_create_operator
from migx.dtypes import FLOAT32, Array, DType, get_dtype_name
from migx.errors import format_choice_error
from migx.functional.warp import compute_spline_coefficients, pad_borders
from migx.ndimage.outputs import ScipyError, convert_result, select_float_dtype
from migx.ops import Remap, SplineResample, Warp
from migx.ops.warp.filters import SPLINE_MODES

BORDER_MODES = {
    "constant": "scipy_constant",
    "grid-constant": "constant",
    "nearest": "replicate",
    "reflect": "reflect",
    "grid-mirror": "reflect",
    "mirror": "mirror",
    "wrap": "scipy_wrap",
    "grid-wrap": "wrap",
}


def _create_warp(
    is_remap: bool, axes: Any, order: int, border_mode: str, cval: float, padding: int, dtype: str | None, size: Any
) -> Warp | Remap:
    attributes: dict[str, Any] = {"axes": axes, "mode": SPLINE_MODES[order], "padding": padding, "dtype": dtype}
    attributes |= {"border_mode": border_mode, "border_value": (cval,), "rounds_like_scipy": True}
    return Remap(**attributes) if is_remap else Warp(**attributes, size=size)


def _create_resample(*values: Any) -> SplineResample:
    names = (
        "axes",
        "sizes",
        "shifts",
        "steps",
        "offset",
        "max_positions",
        "order",
        "border_mode",
        "border_value",
        "padding",
    )
    return SplineResample(**dict(zip(names, values, strict=True)))


@dataclass
class Sampler:
    """The arguments that all of SciPy's interpolation functions share."""

    name: str
    order: int
    mode: str
    prefilter: bool

    def __post_init__(self) -> None:
        if self.order not in range(len(SPLINE_MODES)):
            raise ScipyError(f"{self.name}: order: expected an integer in [0, 5], got {self.order!r}")
        if self.mode not in BORDER_MODES:
            raise ScipyError(format_choice_error(f"{self.name}: mode", self.mode, BORDER_MODES))
        self.order, self.border_mode = int(self.order), BORDER_MODES[self.mode]
        self.interpolates = self.order < 2 or bool(self.prefilter)  # whole positions give the input's values

    def prepare_input(self, x: Array, axes: Sequence[int], cval: float, dtype: DType) -> tuple[Array, float, int]:
        """Return the array that is sampled for a result of `dtype`, its border value, and its padding."""
        if self.order == 0:
            border = convert_result(np.array([cval]), dtype).item() if cval and dtype.kind != "f" else cval
            return convert_result(x, dtype), float(border), 0
        input_dtype, float_dtype = x.dtype, select_float_dtype(x.dtype, dtype)
        if float_dtype != FLOAT32 or (cval and self.border_mode == "constant"):
            x = x.astype(float_dtype, copy=False)
        if self.order == 1 or not self.prefilter:
            return x, cval, 0
        with np.errstate(all="ignore"):  # SciPy pads in the input's dtype
            pad_value = float(np.array(cval).astype(input_dtype)) if self.border_mode == "constant" else 0.0
        coefficients: Any
        coefficients, padding = compute_spline_coefficients(x, axes, self.order, self.border_mode, (pad_value,))
        return coefficients, cval, padding

    def warp(self, axes: Sequence[int], positions: Array, size: Any, x: Array, cval: float, dtype: DType) -> Array:
        """`positions` is a matrix or, if `size` is None, coordinates."""
        x, cval, padding = self.prepare_input(x, axes, cval, dtype)
        is_narrow = self.order > 0 and x.dtype.itemsize < 8
        op = get_or_create_operator(
            _create_warp, size is None, tuple(axes), self.order, self.border_mode, cval, padding,
            get_dtype_name(dtype) if is_narrow else None, size,
        )  # fmt: skip
        y: Any = op.run([x, positions])
        return convert_result(y, dtype)

    def resample(
        self, rules: Sequence[tuple[int, float, float, float]], offset: float, x: Array, cval: float, dtype: DType
    ) -> Array:
        """A rule has an axis's size, shift, step and maximum position. See `SplineResample`."""
        axes = [
            axis
            for axis, (size, shift, step, _) in enumerate(rules)
            if not (self.interpolates and size == x.shape[axis] and step == 1 and shift + offset == 0)
        ]
        if not axes:
            return np.array(convert_result(x, dtype))
        t: Any
        t, cval, padding = self.prepare_input(x, axes, cval, dtype)
        border_mode = self.border_mode
        if border_mode == "constant" or (border_mode == "wrap" and not padding):  # tables read only elements
            width = 1 if border_mode == "constant" else self.order // 2 + 2
            t, padding = pad_borders(t, axes, width, border_mode, (cval,)), padding + width
            border_mode = "replicate" if border_mode == "constant" else border_mode
        sizes, shifts, steps, max_positions = zip(*(rules[axis] for axis in axes), strict=True)
        op = get_or_create_operator(
            _create_resample, axes, sizes, shifts, steps, offset, max_positions, self.order, border_mode, cval, padding
        )
        y: Any = op.run([t])
        return convert_result(y, dtype)
