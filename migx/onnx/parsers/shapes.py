"""Parsers of Constant, Shape, ArgMax and the operators that reshape, index or concatenate tensors."""

import math
from collections.abc import Sequence

import numpy as np

from migx import ops
from migx.errors import FormatError
from migx.ir import Instruction
from migx.ir.instruction import Literal
from migx.onnx.node import Node, parser
from migx.ops.attributes import flag, integer
from migx.ops.tensor.views import check_integers

_MAX_INT64 = (1 << 63) - 1
_CONSTANT_DTYPES = {"value": None, "value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@parser("Constant")
def parse_constant(node: Node) -> Sequence[Instruction]:
    for name in _CONSTANT_DTYPES.keys() & node.attributes.keys():
        try:
            return [node.module.add_literal(np.asarray(node.take(name), _CONSTANT_DTYPES[name]))]
        except (ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"{name}: {error}") from error
    raise FormatError(f"expected one of the attributes {list(_CONSTANT_DTYPES)}, got {list(node.attributes)}")


@parser("Shape")
def parse_shape(node: Node) -> Sequence[Instruction]:
    slice_op = ops.Slice(axes=(0,), starts=(node.take("start", 0),), ends=(node.take("end", _MAX_INT64),))
    sizes = node.input(0).tensor_shape.lens[slice_op.starts[0] : slice_op.ends[0]]
    if all(isinstance(size, int) for size in sizes):
        return [node.module.add_literal(np.array(sizes, np.int64))]
    return node.add(slice_op, node.add(ops.DimensionsOf()))


@parser("Squeeze", "Unsqueeze")
def parse_squeeze(node: Node) -> Sequence[Instruction]:
    return node.add(ops.op(node.op_type.lower(), axes=node.integers("axes", 1)), [node.input(0)])


@parser("Transpose")
def parse_transpose(node: Node) -> Sequence[Instruction]:
    return node.add(ops.Transpose(permutation=node.take("perm", ())))


@parser("Reshape")
def parse_reshape(node: Node) -> Sequence[Instruction]:
    allow_zero, dims = node.take("allowzero", False), node.optional_input(1)
    if dims is not None and not isinstance(dims.op, Literal):
        return node.add(ops.Reshape(allow_zero=allow_zero))
    return node.add(ops.Reshape(dims=node.integers("shape", 1), allow_zero=allow_zero), [node.input(0)])


@parser("Flatten")
def parse_flatten(node: Node) -> Sequence[Instruction]:
    sizes = node.input(0).tensor_shape.lens
    axis = integer(-len(sizes), len(sizes))("axis", node.take("axis", 1))
    axis_groups = sizes[:axis], sizes[axis:]
    row_count, column_count = (
        math.prod(group) if all(isinstance(n, int) for n in group) else -1  # type: ignore[arg-type]
        for group in axis_groups
    )
    if row_count < 0 and len(axis_groups[0]) == 1:
        return node.add(ops.Reshape(dims=(0, column_count)))
    if row_count == column_count == -1:
        raise FormatError(f"expected static lengths on one side of axis {axis}, got {sizes}")
    return node.add(ops.Reshape(dims=(row_count, column_count), allow_zero=True))


@parser("Slice")
def parse_slice(node: Node) -> Sequence[Instruction]:
    axes, steps = node.integers("axes", 3), node.integers("steps", 4)
    if len(node.inputs) == 1 or all(isinstance(node.input(index).op, Literal) for index in (1, 2)):
        starts, ends = node.integers("starts", 1), node.integers("ends", 2)
        op = ops.Slice(axes=axes or tuple(range(len(starts))), starts=starts, ends=ends, steps=steps)
        return node.add(op, [node.input(0)])
    starts_shape = node.input(1).tensor_shape.lens[:1]
    axes = axes or tuple(range(integer(0, 8)("the length of starts", *starts_shape or [None])))
    return node.add(ops.Slice(axes=check_integers("axes", axes), steps=steps), [node.input(i) for i in range(3)])


@parser("Concat", "Gather")
def parse_along_axis(node: Node) -> Sequence[Instruction]:
    return node.add(ops.op(node.op_type.lower(), axis=node.take("axis", int(node.op_type == "Concat"))))


@parser("ArgMax")
def parse_argmax(node: Node) -> Sequence[Instruction]:
    op = ops.ArgMax(axis=node.take("axis", 0), select_last_index=node.take("select_last_index", False))
    indices = node.add(op)
    return indices if flag("keepdims", node.take("keepdims", 1)) else node.add(ops.Squeeze(axes=(op.axis,)), indices)
