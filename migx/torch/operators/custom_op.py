"""Registers a custom operator for each definition, and another, `*_backward`, for its gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from migx.errors import ArgumentError
from migx.torch.operators.definitions import DEFINITIONS, Definition
from migx.torch.operators.derivatives import attach_derivatives
from migx.torch.operators.execution import GradientKernels, Kernels
from migx.torch.operators.onnx_export import require_onnx_support

_library: Any = torch.library.Library("migx", "FRAGMENT")  # type: ignore[no-untyped-call]


class CustomOperator:
    """`torch.ops.migx.<name>`. Its methods take the tensors as a flat list, and the option `values` as a tuple."""

    adjoint: "CustomOperator"  # the gradient operator of a forward operator, and vice versa

    def __init__(self, definition: Definition, is_gradient: bool) -> None:
        self.definition, self.is_gradient = definition, is_gradient
        name, tensor_schema, option_schema = definition.name, definition.tensor_schema, definition.option_schema
        result_schema = definition.result_schema
        if is_gradient:
            name, tensor_schema = f"{name}_backward", f"Tensor dy, {tensor_schema}"
            option_schema += ", str wrt" * definition.has_wrt_option
            has_one_variable = len(definition.tensor_names) - definition.constant_count == 1
            result_schema = "Tensor" if has_one_variable and "[]" not in tensor_schema else "Tensor[]"
        self.kernels = (GradientKernels if is_gradient else Kernels)(definition, option_schema)
        self._tensor_parameter_count = len(definition.tensor_names) + is_gradient
        self._result_schema = result_schema

        # A call may allocate tables that outlive it, which Inductor's CUDA graphs reject.
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
        _library.define(f"{name}({tensor_schema}, {option_schema}) -> {result_schema}", tags=tags)
        self._overload = getattr(torch.ops.migx, name).default
        for dispatch_key in "CPU", "CUDA":
            _library.impl(name, functools.partial(self._call_kernel, self.kernels.run), dispatch_key)
        _library.impl(name, self._run_autograd_kernel, "Autograd", with_keyset=True)
        fake_kernel = functools.partial(self._call_kernel, self.kernels.create_fake_results)
        torch.library.register_fake(self._overload, fake_kernel, lib=_library)
        torch.library.register_vmap(self._overload, self._run_batched, lib=_library)

    def dispatch(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> Sequence[Tensor]:
        """Call the operator through PyTorch's dispatcher."""
        dy, inputs = tensors[: int(self.is_gradient)], tensors[int(self.is_gradient) :]
        return self._unpack_results(self._overload(*dy, *self.definition.group_tensors(inputs), *values))

    def _unpack_arguments(self, args: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, ...]]:
        tensors: list[Any] = []
        for arg in args[: self._tensor_parameter_count]:
            tensors += arg if isinstance(arg, list | tuple) else [arg]
        return tensors, args[self._tensor_parameter_count :]

    def _pack_results(self, results: Sequence[Any]) -> Any:
        if self._result_schema == "Tensor":
            return results[0]
        return list(results) if self._result_schema == "Tensor[]" else tuple(results)

    def _unpack_results(self, result: Any) -> Sequence[Tensor]:
        return [result] if self._result_schema == "Tensor" else result

    def _call_kernel(self, kernel: Any, *args: Any) -> Any:
        return self._pack_results(kernel(*self._unpack_arguments(args)))

    def _run_autograd_kernel(self, keyset: Any, *args: Any) -> Any:
        tensors, values = self._unpack_arguments(args)
        if type(tensors[0]) is FunctionalTensor and torch.onnx.is_in_onnx_export():  # the exporter's second trace
            return self._export_onnx(tensors, values)
        with torch._C._AutoDispatchBelowAutograd():
            result = self._overload.redispatch(keyset & torch._C._after_autograd_keyset, *args)
        if not self.definition.is_differentiable:
            return result
        return self._pack_results(attach_derivatives(self, tensors, values, self._unpack_results(result)))

    def _export_onnx(self, tensors: Sequence[Tensor], values: tuple[Any, ...]) -> Any:
        """Trace the operator's ONNX nodes. A registered decomposition would also replace the fake kernel."""
        definition, options = self.definition, self.kernels.name_options(values)
        export: Any = definition.decompose or definition.export_onnx
        require_onnx_support(export and not self.is_gradient, self._overload.name(), "this operator")
        if definition.decompose:
            return export(*tensors, **options)
        return export(self.kernels.get_operation(tensors, values), tensors, options)

    def _run_batched(self, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        """Merge the mapped axis into the batch axis or, without one, call the operator for each of its indices."""
        (tensors, values), (axes, _) = self._unpack_arguments(args), self._unpack_arguments(in_dims)
        if self.definition.name == "batched_nms":
            raise ArgumentError("batched_nms: vmap is not supported, as the result's length depends on the values")
        tensors = [
            tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
        if self.definition.has_batch_axis:
            merged_results = self.dispatch([tensor.flatten(0, 1) for tensor in tensors], values)
            results = [torch.unflatten(result, 0, tensors[0].shape[:2]) for result in merged_results]
        else:
            items = [self.dispatch([tensor[index] for tensor in tensors], values) for index in range(info.batch_size)]
            results = [torch.stack(item_results) for item_results in zip(*items, strict=True)]
        return self._pack_results(results), self._pack_results([0] * len(results))


def _register_operators(definition: Definition) -> CustomOperator:
    """Register the operators of `definition`, and return the forward one."""
    operator = CustomOperator(definition, is_gradient=False)
    if definition.is_differentiable and not definition.compute_gradient:
        operator.adjoint = CustomOperator(definition, is_gradient=True)
        operator.adjoint.adjoint = operator
    return operator


OPERATORS = {definition.name: _register_operators(definition) for definition in DEFINITIONS}
