"""Parsers of the elementwise operators and Cast."""

from collections.abc import Sequence

from onnx import helper

from migx import ops
from migx.errors import FormatError, format_value
from migx.ir import Instruction
from migx.onnx.node import Node, parser


@parser("Add", "Sub", "Mul", "Div", "Relu", "Sigmoid", "Floor", "Identity")
def parse_elementwise(node: Node) -> Sequence[Instruction]:
    return node.add(ops.op(node.op_type.lower()))


@parser("Cast")
def parse_cast(node: Node) -> Sequence[Instruction]:
    element_type = node.take("to")
    if not isinstance(element_type, int) or element_type not in helper.get_all_tensor_dtypes():
        raise FormatError(f"to: expected a TensorProto data type, got {format_value(element_type)}")
    node.take("saturate"), node.take("round_mode")  # for 8-bit floats only
    return node.add(ops.Convert(target_type=helper.tensor_dtype_to_np_dtype(element_type).name))
