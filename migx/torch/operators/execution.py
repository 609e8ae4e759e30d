"""The real and fake kernels of all custom operators: from options to a migx operator, and from that to its results."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format  # unlike tensor_launch's, it accepts symbolic sizes

from migx.arrays import Layout, are_same_objects, as_array
from migx.device.cache_key import get_cached_operator, make_cache_key, make_layout_key, put_cached_operator
from migx.device.device import get_active_device
from migx.device.launch_cache import get_cache_entry, put_cache_entry
from migx.dtypes import Array, get_dtype_name
from migx.errors import ArgumentError
from migx.functional.dispatch import is_gpu_tensor
from migx.functional.resize import is_likely_nhwc
from migx.ir import Module
from migx.ops import Operation, TiledOperation, op
from migx.ops.operation import as_tuple
from migx.shape import Shape
from migx.torch import tensor_launch
from migx.torch.operators.definitions import Definition, Options
from migx.torch.tensor_launch import CPU, TensorLaunch, convert_dtype, view_as_numpy

_FORWARD_ONLY_ATTRIBUTES = ("extrapolation_value", "with_indices", "storage_order")


class Kernels:
    """The kernels of the forward operator of `definition`. `values` are its options, in the order of its schema."""

    def __init__(self, definition: Definition, option_schema: str) -> None:
        self.definition = definition
        self.option_types, self.option_names = zip(*map(str.split, option_schema.split(", ")), strict=True)

    def name_options(self, values: Sequence[Any]) -> Options:
        return dict(zip(self.option_names, values, strict=True))

    def get_operation(self, tensors: Sequence[Tensor], values: tuple[Any, ...]) -> Any:
        """Validate the options and return the migx operator."""
        key = make_cache_key(self, b"", (), values)
        if key is not None:  # the operator does not depend on the sizes; only the error for ambiguous axes does
            key = key, is_likely_nhwc(tensors[0].shape), *[(tensor.dtype, tensor.ndim) for tensor in tensors]
        if (operation := get_cached_operator(key)) is None:
            put_cached_operator(key, operation := self.create_operation(tensors, self.name_options(values)))
        return operation

    def create_operation(self, tensors: Sequence[Tensor], options: Options) -> Operation:
        """Return the operator that the NumPy function adds to a module when parameters replace `tensors`."""
        module, definition = Module(), self.definition
        shapes = _get_shapes(tensors, options)
        parameters = definition.group_tensors([module.add_parameter(str(i), shape) for i, shape in enumerate(shapes)])
        arguments = dict(zip(definition.tensor_names, parameters, strict=True))
        result = definition.function(**arguments, **{name: _replace_symbols(value) for name, value in options.items()})
        return result[0].inputs[0].op if isinstance(result, tuple) else result.op

    def order_operands(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return `tensors` in the order of the migx operator's inputs."""
        return tensors

    def get_format_sources(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> Sequence[Tensor]:
        """Return, for each result, the tensor whose memory format it keeps."""
        return [tensors[0]] * self.definition.result_schema.count("Tensor")

    def list_memory_formats(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> list[torch.memory_format]:
        return [
            tensor_launch.suggest_memory_format(source.shape, source.stride())
            if self.definition.keeps_memory_format
            else torch.contiguous_format
            for source in self.get_format_sources(tensors, values)
        ]

    def run(self, tensors: Sequence[Tensor], values: tuple[Any, ...]) -> list[Tensor]:
        """Compute the results for dense or strided tensors."""
        operands = self.order_operands(tensors)
        if any(map(is_gpu_tensor, tensors)):
            _check_devices(self.definition.name, tensors)
            results = importlib.import_module("migx.gpu").run_operator(self.get_operation(tensors, values), operands)
            formats = self.list_memory_formats(tensors, values)
            return [y.contiguous(memory_format=format_) for y, format_ in zip(as_tuple(results), formats, strict=True)]
        key = make_cache_key(self, get_active_device().key, (), values)
        key = key and (key, make_layout_key(operands, Tensor))
        if (launch := get_cache_entry(key)) is not None:
            return launch.run(operands)
        operation = self.get_operation(tensors, values)
        arrays = _view_as_arrays(operands, self.definition.name)
        if not isinstance(operation, TiledOperation):
            return [_copy_indices(operation.run(arrays))]  # NMS has no launch
        memory_formats = self.list_memory_formats(tensors, values)
        operation.compute_shape([Shape.of(array) for array in arrays])
        supported_arrays = operation.ensure_layouts(arrays)
        needs_copies = not are_same_objects(supported_arrays, arrays)
        launch = _CachedLaunch(operation, Layout.from_arrays(supported_arrays), memory_formats, needs_copies)
        put_cache_entry(key, launch)
        return launch.run(operands, supported_arrays)

    def create_fake_results(self, tensors: Sequence[Tensor], values: tuple[Any, ...]) -> list[Tensor]:
        """Validate the static sizes, and return uninitialized results."""
        _check_devices(self.definition.name, tensors)
        operation, options = self.get_operation(tensors, values), self.name_options(values)
        shapes = as_tuple(operation.compute_shape(_get_shapes(tensors, options)))
        sizes = self.definition.infer_sizes(operation, tensors, options)
        return [self.create_fake(tensors[0], sizes, getattr(torch, get_dtype_name(shape.dtype))) for shape in shapes]

    def create_fake(self, source: Tensor, sizes: Sequence[Any], dtype: torch.dtype) -> Tensor:
        keeps_format = self.definition.keeps_memory_format
        memory_format = suggest_memory_format(source) if keeps_format else torch.contiguous_format
        return torch.empty(sizes, dtype=dtype, device=source.device, memory_format=memory_format)


class GradientKernels(Kernels):
    """The kernels of a gradient operator. Its tensors are the result's gradient, then those of the forward operator."""

    def create_operation(self, tensors: Sequence[Tensor], options: Options) -> Operation:
        own_attributes = {"wrt": options.pop("wrt")} if self.definition.has_wrt_option else {}
        forward = super().create_operation(tensors[1:], options)
        attributes = {name: value for name, value in forward.reflect().items() if name not in _FORWARD_ONLY_ATTRIBUTES}
        return op(f"{forward.name}_grad", **attributes, **own_attributes)

    def order_operands(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        variables, constants = self.definition.split_constants(tensors[1:])
        return tensors[0], *constants, *variables

    def get_format_sources(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> Sequence[Tensor]:
        return self.select_variables(self.definition.split_constants(tensors[1:])[0], values)

    def select_variables[T](self, variables: Sequence[T], values: Sequence[Any]) -> Sequence[T]:
        """Return those of `variables`, one for each differentiable tensor, whose gradients the operator returns."""
        if self.definition.has_wrt_option and values[-1] != "both":
            return [variables[self.definition.tensor_names.index(values[-1])]]
        return variables

    def create_fake_results(self, tensors: Sequence[Tensor], values: tuple[Any, ...]) -> list[Tensor]:
        return [self.create_fake(t, t.shape, t.dtype) for t in self.get_format_sources(tensors, values)]


class _CachedLaunch:
    """A launch for inputs with `layouts`: those of the tensors or, if `needs_copies`, those from `ensure_layouts`."""

    __slots__ = ("has_result_formats", "launch", "memory_formats", "needs_copies", "operation", "table_bytes")

    def __init__(
        self, operation: TiledOperation, layouts: Sequence[Layout], memory_formats: list[Any], needs_copies: bool
    ) -> None:
        self.operation, self.memory_formats, self.needs_copies = operation, memory_formats, needs_copies
        self.launch = TensorLaunch(operation, layouts, memory_formats[0])
        self.table_bytes = self.launch.table_bytes
        self.has_result_formats = self.launch.has_result_format and len({*memory_formats}) == 1

    def run(self, tensors: Sequence[Tensor], arrays: Sequence[Array] | None = None) -> list[Tensor]:
        if self.needs_copies:
            arrays = arrays or self.operation.ensure_layouts(_view_as_arrays(tensors, self.operation.name))
            results = self.launch.run_on_pointers([array.ctypes.data for array in arrays])
        else:
            results = self.launch(*tensors)
        if self.has_result_formats:
            return results
        return [y.contiguous(memory_format=format_) for y, format_ in zip(results, self.memory_formats, strict=True)]


def _check_devices(name: str, tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.device != tensors[0].device:
            raise ArgumentError(f"{name}: input {index}: expected a tensor on {tensors[0].device}, got {tensor.device}")


def _view_as_arrays(tensors: Sequence[Tensor], name: str) -> list[Array]:
    """Return views of `tensors`. DLPack is slower, but supports strides and rejects a freed storage."""
    return [
        view_as_numpy(t) if t.is_contiguous() and t.untyped_storage().nbytes() else as_array(t.detach(), name)
        for t in tensors
    ]


def _copy_indices(indices: Any) -> Tensor:
    """Return `indices` in memory that PyTorch owns."""
    result = torch.empty(indices.shape, dtype=torch.int64, device=CPU)
    if indices.size:
        view_as_numpy(result)[:] = indices
    return result


def _get_shapes(tensors: Sequence[Tensor], options: Options) -> list[Shape]:
    """Return shapes in which symbolic sizes are unknown. With a symbolic option, no size can be validated."""
    is_static = all(_replace_symbols(value) is value for value in options.values())
    return [
        Shape(convert_dtype(tensor.dtype), [n if is_static and isinstance(n, int) else None for n in tensor.shape])
        for tensor in tensors
    ]


def _replace_symbols(value: Any) -> Any:
    """Return an option with 1 for each symbolic integer, or the same object if it has none."""
    if isinstance(value, list | tuple) and any(isinstance(item, torch.SymInt) for item in value):
        return list(map(_replace_symbols, value))
    return 1 if isinstance(value, torch.SymInt) else value
