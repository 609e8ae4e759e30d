"""Resize fused with its consumer, so that the resized tensor is never stored."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from migx.arrays import Layout, ensure_dense_run, infer_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT_DTYPES, INT64, SMALL_INTEGER_DTYPES, Array
from migx.errors import ShapeError
from migx.kernels.separable.resize_epilogues import ResizeAddPlan, ResizeArgMaxPlan
from migx.ops.attributes import attribute, flag, integer
from migx.ops.operation import Result, ResultShape, SpecializedCall, as_tuple
from migx.ops.resize.resize import Resize, ResizeBase
from migx.ops.tensor.elementwise import Add, broadcast_shapes
from migx.shape import Shape, check_shapes

# In narrower dtypes the unfused operators round twice, so fusion would change the result.
FUSED_DTYPES = ("float32", "float64")


class FusedResize(Resize):
    """Base class of the operators that apply an epilogue to a resize."""

    @property
    def resize(self) -> Resize:
        """The resize without the epilogue."""
        return Resize(**{field.name: getattr(self, field.name) for field in dataclasses.fields(ResizeBase)})


class ResizeAdd(FusedResize):
    """Computes resize(x) + addend. Inputs: x, addend, and then the optional inputs of `Resize`."""

    name: ClassVar[str] = "resize_add"
    tensor_input_count: ClassVar[int] = 2

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x", "addend", "sizes or scales", "roi", optional=2)
        check.dtype("x", FUSED_DTYPES).same_dtype("addend", "x")
        return broadcast_shapes(self.name, self.resize.compute_shape([inputs[0], *inputs[2:]]), inputs[1])

    def run(self, args: Sequence[Any], out: Any = None, function_key: Hashable = None) -> Result:
        if self._broadcasts_result(args):
            return Add().run([self.resize.run([args[0], *args[2:]]), args[1]])
        return super().run(args, out, function_key)

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        if len(args) == 2 and self._broadcasts_result(args):
            return lambda args, _: self.run(args)
        return super().specialize_call(args, out)

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, addend = inputs
        resized_shape = self.compute_resized_shape(Shape.of(x)).static_lens
        addend = addend if addend.shape == resized_shape else np.broadcast_to(addend, resized_shape)
        return [ensure_dense_run(x, infer_axis_order(x)), ensure_dense_run(addend, infer_axis_order(x))]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        return self.create_resize_launch(
            inputs, as_tuple(shape)[0], as_tuple(shape)[0], device, plan_class=ResizeAddPlan
        )

    def _broadcasts_result(self, args: Sequence[Any]) -> bool:
        """Return whether the addend broadcasts the resized tensor to a larger shape.

        The fusion pass rules that out, except where dimensions are symbolic.
        """
        resolved, tensors = self.resolve_attribute_inputs(args)
        shapes = [Shape.of(np.asarray(tensor)) for tensor in tensors]
        return resolved.compute_shape(shapes) != resolved.compute_resized_shape(shapes[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizeArgMax(FusedResize):
    """Computes argmax(resize(x)) along `axis`, which `keepdims` keeps with length 1. Inputs: as for `Resize`."""

    name: ClassVar[str] = "resize_argmax"

    axis: int = attribute(1, integer())
    keepdims: bool = attribute(True, flag)

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x", "sizes or scales", "roi", optional=2)
        check.dtype("x", FLOAT_DTYPES + SMALL_INTEGER_DTYPES)
        resized = super().compute_shape(inputs)
        [axis] = self.normalize_axes([self.axis], resized.ndim, "axis")
        if resized.lens[axis] == 0:
            raise ShapeError(
                f"{self.name}: axis {axis} of the resized tensor, {resized}, is empty, so it has no maximum"
            )
        return Shape(INT64, [*resized.lens[:axis], *[1] * self.keepdims, *resized.lens[axis + 1 :]])

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        resized = self.compute_resized_shape(Shape.of(inputs[0]))
        axis = self.axis % resized.ndim
        indices = Shape(INT64, [*resized.lens[:axis], 1, *resized.lens[axis + 1 :]])
        options = {"plan_class": ResizeArgMaxPlan, "axis": axis, "keepdims": self.keepdims, "dtype": resized.dtype}
        launch = self.create_resize_launch(inputs, resized, indices, device, **options)
        if self.keepdims:
            return launch
        strides = launch.outputs[0].strides
        layout = Layout(INT64, as_tuple(shape)[0].static_lens, strides[:axis] + strides[axis + 1 :])
        return launch.with_output_layouts([layout])
