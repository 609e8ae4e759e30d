"""The partial inverse of max pooling."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

from migx.arrays import Layout, as_indices, ensure_dense_axes, get_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import INTEGER_DTYPES, Array
from migx.errors import ArgumentError
from migx.kernels.pooling.indexed_scatter import UnpoolPlan
from migx.ops.attributes import attribute, integer, sequence_of
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.pooling.sliding import check_attribute_lengths, check_pad, check_positive
from migx.ops.pooling.windows import get_pads
from migx.ops.tiled import TiledOperation
from migx.shape import Shape, Size, check_shapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxUnpool(TiledOperation):
    """Scatters x into a tensor of zeros at the flat indices from max pooling. See `migx.max_unpool`.

    Inputs: x, indices and optionally output_shape, the result's shape including N and C. `lengths` is the kernel size.
    """

    name: ClassVar[str] = "max_unpool"
    has_data_dependent_plan: ClassVar[bool] = True
    tensor_input_count: ClassVar[int] = 2
    has_plane_relative_indices: ClassVar[bool] = False

    lengths: tuple[int, ...] = attribute((), sequence_of(check_positive))
    stride: tuple[int, ...] = attribute((), sequence_of(check_positive))
    padding: tuple[int, ...] = attribute((), sequence_of(check_pad))
    output_size: tuple[int, ...] = attribute((), sequence_of(integer(0)))  # the spatial shape; () infers it

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.lengths:
            raise ArgumentError(f"{self.name}: lengths: expected a kernel size for each spatial axis")
        per_axis = {"stride": self.stride, "output_size": self.output_size}
        check_attribute_lengths(self.name, len(self.lengths), per_axis, {"padding": self.padding})

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("x", "indices", "output_shape", optional=1)
        rank = len(self.lengths)
        names = ["N", "C", *(f"D{axis + 1}" for axis in range(rank))]
        x = check.lens("x", *names).lens("indices", *names).dtype("indices", INTEGER_DTYPES)["x"]
        if len(inputs) == 3:
            check.lens("output_shape", x.ndim).dtype("output_shape", INTEGER_DTYPES)
            return Shape(x.dtype, (*x.lens[:2], *[None] * rank))
        if self.output_size:
            return Shape(x.dtype, (*x.lens[:2], *self.output_size))
        spatial_shape: list[Size] = []
        for axis, size in enumerate(x.lens[2:]):
            if isinstance(size, int):
                stride = self.stride[axis] if self.stride else 1
                size = (size - 1) * stride + self.lengths[axis] - sum(get_pads(self.padding, axis, rank))
                if size < 1:
                    check.fail("x", f"a shape whose result is not empty without the padding {self.padding}", x)
            spatial_shape.append(size if isinstance(size, int) else None)
        return Shape(x.dtype, (*x.lens[:2], *spatial_shape))

    def replace_attributes(self, values: Sequence[Array], inputs: Sequence[Shape]) -> Self:
        shape = tuple(values[0].tolist())
        if shape[:2] != inputs[0].lens[:2]:
            raise ArgumentError(f"{self.name}: output_shape: expected N and C to be {inputs[0].lens[:2]}, got {shape}")
        return dataclasses.replace(self, output_size=shape[2:])

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        x, indices = inputs
        return [ensure_dense_axes(array, get_axis_order(x), x.ndim) for array in (x, as_indices(indices))]

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        x, output_shape = inputs[0], as_tuple(shape)[0].static_lens
        axis_order = get_axis_order(x)
        kernel_plan = UnpoolPlan(
            self.name, x.shape, output_shape, axis_order[-1] == 1, device.tiles, self.has_plane_relative_indices
        )
        return Launch(self.name, kernel_plan, inputs, [Layout.create_dense(x.dtype, output_shape, axis_order)], device)
