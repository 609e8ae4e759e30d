"""Concatenation."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from migx.arrays import Layout
from migx.device.buffer_view import find_misplaced_inputs
from migx.dtypes import Array
from migx.ops.attributes import attribute, integer
from migx.ops.operation import SpecializedCall
from migx.ops.resize.resize import Resize
from migx.ops.tensor.numpy_based import NumPyOperation
from migx.shape import Shape, Size, check_shapes

MIN_PARALLEL_COPY_BYTES = 128 << 10


@dataclass(frozen=True, kw_only=True)
class Concat(NumPyOperation):
    """Concatenates the inputs along `axis`. In a compiled program, their producers write directly to the result."""

    name: ClassVar[str] = "concat"

    axis: int = attribute(0, integer())

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        names = [f"x{index}" for index in range(max(1, len(inputs)))]
        check = check_shapes(self, inputs).has(*names)
        [axis] = self.normalize_axes([self.axis], inputs[0].ndim, "axis")
        pattern = [None if dim == axis else f"D{dim}" for dim in range(inputs[0].ndim)]
        for name in names:
            check.same_dtype(name, "x0").lens(name, *pattern)
        dims: list[Size] = []
        for dim, sizes in enumerate(zip(*(shape.lens for shape in inputs), strict=True)):
            static_sizes = [size for size in sizes if isinstance(size, int)]
            if dim == axis:
                dims.append(sum(static_sizes) if len(static_sizes) == len(sizes) else None)
            else:
                dims.append(static_sizes[0] if static_sizes else sizes[0])
        return Shape(inputs[0].dtype, dims)

    def compute_input_views(self, output: Layout, inputs: Sequence[Array | Layout]) -> list[tuple[int, Layout]]:
        """Return the byte offset and the layout of each input's slice of `output`."""
        starts = itertools.accumulate((item.shape[self.axis] for item in inputs), initial=0)
        stride_bytes = output.strides[self.axis]
        return [
            (start * stride_bytes, Layout(output.dtype, item.shape, output.strides))
            for start, item in zip(starts, inputs, strict=False)
        ]

    def evaluate(self, args: Sequence[Array], out: Array | None) -> Array:
        return np.concatenate(args, self.axis, out=out)

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        if out is None or self.validate_inputs(args) != Shape.of(out) or not out.size:
            return super().specialize_call(args, None)
        leading_slices = (slice(None),) * (self.axis % out.ndim)
        start_address, end_address = np.lib.array_utils.byte_bounds(out)
        ends = itertools.accumulate(arg.shape[self.axis] for arg in args)
        offsets, copies = [], []
        for arg, end, (offset, layout) in zip(
            args, ends, self.compute_input_views(Layout.from_array(out), args), strict=True
        ):
            index = (*leading_slices, slice(end - arg.shape[self.axis], end))
            offsets.append(offset if Layout.from_array(arg).has_same_strides(layout) else -1)
            copies.append((index, _create_copy_function(arg, out[index])))

        def call(args: Sequence[Array], out: Any) -> Array:
            misplaced = find_misplaced_inputs(args, out, offsets, end_address - start_address)
            if misplaced is None:
                return self.evaluate(args, None)
            for input_index in misplaced:
                index, copy = copies[input_index]
                copy(args[input_index], out[index])
            return out

        return call


def _create_copy_function(source: Array, destination: Array) -> Callable[[Array, Array], None]:
    """Return a function that copies arrays of these layouts. A large copy runs on all tiles, as an identity resize."""
    is_parallel = source.nbytes >= MIN_PARALLEL_COPY_BYTES
    resize = Resize().specialize_call([source], destination) if is_parallel else None

    def copy(source: Array, destination: Array) -> None:
        copied = source if resize is None else resize([source], destination)
        if copied is not destination:
            destination[...] = copied

    return copy
