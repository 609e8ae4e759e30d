"""The base class of the operators that run a compiled kernel as a plan of vertices."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from migx.arrays import Layout, are_same_objects, as_array
from migx.device import Device, Plan, get_active_device
from migx.device.cache_key import make_cache_key
from migx.device.launch import Launch
from migx.device.launch_cache import get_cache_entry, put_cache_entry
from migx.dtypes import Array
from migx.errors import ArgumentError, DTypeError, ShapeError, format_value
from migx.ops.operation import Operation, Result, ResultShape, SpecializedCall, as_tuple
from migx.shape import Shape, check_result_memory, get_shapes


class TiledOperation(Operation):
    """An operator with a compiled kernel. Launches are cached by operator, device and input layouts.

    A subclass implements `compute_shape`, `ensure_layouts` and `create_launch`.
    """

    supports_out: ClassVar[bool] = True
    supports_strided_out: ClassVar[bool] = False  # `out` may be a subarray of an array with the same axis order
    has_data_dependent_plan: ClassVar[bool] = False  # the plan depends on input values, not only on layouts
    tensor_input_count: ClassVar[int] = 1 << 30  # further inputs supply attribute values at run time

    @abstractmethod
    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Return `inputs`, copying each array whose strides or dtype the kernel does not support.

        Pooling without indices as an input, and resizing, also take `Layout`s, for adapters that make their own copies.
        """

    @abstractmethod
    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        """Build the tables and the plan for validated `inputs` in supported layouts. `shape` is the result's."""

    def replace_attributes(self, values: Sequence[Array], inputs: Sequence[Shape]) -> Self:
        """Return an operator with attributes set from `values`, the inputs after the first `tensor_input_count`.

        `inputs` are the shapes of all inputs.
        """
        return self

    def resolve_attribute_inputs(self, args: Sequence[Any]) -> tuple[Self, Sequence[Any]]:
        """Return an equivalent operator that takes only the tensor inputs, and those inputs."""
        if len(args) <= self.tensor_input_count:
            return self, args
        arrays = self.as_arrays(args)
        shapes = [Shape.of(array) for array in arrays]
        self.compute_shape(shapes)
        return self.replace_attributes(arrays[self.tensor_input_count :], shapes), arrays[: self.tensor_input_count]

    def validate_and_create_launch(self, inputs: Sequence[Layout], device: Device) -> Launch:
        """Validate `inputs`, which must have supported layouts, and create their launch without caching it."""
        return self.create_launch(inputs, self._validate_shapes(inputs), device)

    def plan(self, inputs: Sequence[Any], device: Device | None = None) -> Plan:
        """Return the plan of vertices that `compute` would run on `device`, by default the active device.

        `inputs` are arrays, or `Shape`s if the plan does not depend on the input values.
        """
        device = resolve_device(self.name, device)
        if not any(isinstance(item, Shape) for item in inputs):
            arrays, launch = self.get_or_create_launch(inputs, device)
            kernel_plan = launch.get_plan_for_values(arrays)
        elif self.has_data_dependent_plan or len(inputs) > self.tensor_input_count:
            raise DTypeError(f"{self.name}: the plan depends on the input values; pass arrays, not shapes")
        else:
            shapes = [item if isinstance(item, Shape) else Shape.of(as_array(item, self.name)) for item in inputs]
            launch = self.validate_and_create_launch(
                [Layout.create_dense(shape.dtype, shape.static_lens) for shape in shapes], device
            )
            kernel_plan = launch.kernel_plan
        return Plan.from_kernel_plan(
            self.name, device, kernel_plan, len(launch.outputs[0].shape), len(launch.inputs[0].shape)
        )

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Result:
        arrays, launch = self.get_or_create_launch(args, get_active_device())
        actual = [Shape.of(layout) for layout in launch.outputs]
        expected = [item for item in as_tuple(shape) if isinstance(item, Shape)]
        if len(actual) != len(expected) or not all(map(Shape.is_compatible_with, expected, actual)):
            raise ShapeError(f"{self.name}: these inputs give {', '.join(map(str, actual))}, not {shape}")
        return launch.run(arrays)

    def run(self, args: Sequence[Any], out: Any = None, function_key: Hashable = None) -> Result:
        """Compute the result for the input arrays `args`, into `out` if provided (a tuple for multiple results).

        If the kernel reads `args` in place, the launch is cached under `function_key` instead of the operator, so that
        the caller can run it directly next time.
        """
        arrays, launch = self.get_or_create_launch(args, get_active_device(), function_key)
        return launch.run(arrays) if out is None else self._run_into(launch, arrays, args, out)

    def specialize_call(self, args: Sequence[Array], out: Array | None) -> SpecializedCall:
        if len(args) > self.tensor_input_count:
            return self._specialize_by_attribute_inputs()
        arrays, launch = self.get_or_create_launch(args, get_active_device())
        ensure_layouts = None if are_same_objects(arrays, args) else self.ensure_layouts
        direct_launch = None if out is None else self._get_direct_launch(launch, [out])
        if direct_launch is None:
            return lambda args, _: launch.run(ensure_layouts(args) if ensure_layouts else args)
        if ensure_layouts is None:
            return direct_launch.run_into
        return lambda args, out: direct_launch.run_into(ensure_layouts(args), out)

    def _specialize_by_attribute_inputs(self) -> SpecializedCall:
        """Return a function that specializes again whenever the values of the attribute inputs change."""
        cache: list[Any] = [(None, None)]

        def call(args: Sequence[Array], out: Array | None) -> Result:
            values = [arg.tobytes() for arg in args[self.tensor_input_count :]]
            cached_values, resolved_call = cache[0]
            if values != cached_values:
                op, tensors = self.resolve_attribute_inputs(args)
                cache[0] = values, (resolved_call := op.specialize_call(tensors, out))
            return resolved_call(args[: self.tensor_input_count], out)

        return call

    def _get_direct_launch(self, launch: Launch, outputs: Sequence[Array]) -> Launch | None:
        """Return a variant of `launch` that writes directly to `outputs`, or None if their layouts are unsupported."""
        layouts = Layout.from_arrays(outputs)
        if [(y.dtype, y.shape) for y in layouts] != [(y.dtype, y.shape) for y in launch.outputs]:
            return None
        if not all(output.flags.aligned for output in outputs):
            return None
        if all(map(Layout.has_same_strides, layouts, launch.outputs)):
            return launch
        if not self.supports_strided_out or not all(map(Layout.is_subarray_layout, layouts, launch.outputs)):
            return None
        device = get_active_device()
        key = self._cache_key, device.key, launch.inputs, *layouts
        direct_launch = get_cache_entry(key)
        if direct_launch is None:
            direct_launch = self.validate_and_create_launch(launch.inputs, device).with_output_layouts(layouts)
            put_cache_entry(key, direct_launch)
        return direct_launch

    def get_or_create_launch(
        self, args: Sequence[Any], device: Device, function_key: Hashable = None
    ) -> tuple[Sequence[Array], Launch]:
        """Return `args` as arrays in supported layouts, and their launch, which is created on a cache miss."""
        if len(args) > self.tensor_input_count:
            op, tensors = self.resolve_attribute_inputs(args)
            return op.get_or_create_launch(tensors, device)
        key = function_key or make_cache_key(self._cache_key, device.key, args, ())
        launch = get_cache_entry(key)
        if launch is not None:
            return args, launch
        inputs = args if function_key else self.as_arrays(args)  # a caller with a key has converted them
        layouts = Layout.from_arrays(inputs)
        shape = self._validate_shapes(layouts)
        arrays = self.ensure_layouts(inputs)
        if key is None or not are_same_objects(arrays, args):
            key = make_cache_key(self._cache_key, device.key, arrays, ())
            if (launch := get_cache_entry(key)) is not None:
                return arrays, launch
            layouts = Layout.from_arrays(arrays)
        launch = self.create_launch(layouts, shape, device)
        put_cache_entry(key, launch)
        return arrays, launch

    def _validate_shapes(self, inputs: Sequence[Layout]) -> ResultShape:
        """Return the result's shape, after checking that the result fits in memory."""
        shape = self.compute_shape(get_shapes(inputs))
        check_result_memory(self.name, shape)
        return shape

    def _run_into(self, launch: Launch, arrays: Sequence[Array], args: Sequence[Any], out: Any) -> Result:
        outputs = as_tuple(out)
        if len(outputs) != len(launch.outputs):
            raise ArgumentError(f"{self.name}: out: expected {len(launch.outputs)} arrays, got {len(outputs)}")
        other_arrays = [as_array(arg, self.name) if not isinstance(arg, np.ndarray) else arg for arg in args]
        for output, layout in zip(outputs, launch.outputs, strict=True):
            _check_out(f"{self.name}: out", output, layout, other_arrays)
            other_arrays.append(output)
        if direct_launch := self.resolve_attribute_inputs(args)[0]._get_direct_launch(launch, outputs):
            direct_launch.run(arrays, outputs)
        else:
            results = launch.run(arrays)
            for output, result in zip(outputs, as_tuple(results), strict=True):
                np.copyto(output, result)
        return outputs if len(outputs) > 1 else outputs[0]


def resolve_device(name: str, device: Any) -> Device:
    """Return the `device` argument of operator `name`, or the active device for None."""
    if not isinstance(device, Device | None):
        raise DTypeError(f"{name}: device: expected a Device, got {format_value(device)}")
    return get_active_device() if device is None else device


def _check_out(label: str, output: Any, layout: Layout, other_arrays: Sequence[Array]) -> None:
    """Validate an `out` array. `Launch.can_write_to` must reject every array that this function rejects."""
    if not isinstance(output, np.ndarray):
        raise DTypeError(f"{label}: expected a NumPy array, got {format_value(type(output))}")
    if output.dtype != layout.dtype and output.dtype.newbyteorder("=") != layout.dtype:
        raise DTypeError(f"{label}: expected type {layout.dtype}, got {output.dtype}")
    if output.shape != layout.shape:
        raise ShapeError(f"{label}: expected shape {layout.shape}, got {output.shape}")
    if output.size and any(size > 1 and not stride for size, stride in zip(output.shape, output.strides, strict=True)):
        raise ArgumentError(f"{label}: expected an array with distinct memory for each element, got a broadcast array")
    if not output.flags.writeable:
        raise ArgumentError(f"{label}: expected a writable array, got a read-only array")
    if any(np.may_share_memory(output, other, max_work=100_000) for other in other_arrays):
        raise ArgumentError(f"{label}: expected separate memory, got an array that overlaps an input or another out")
