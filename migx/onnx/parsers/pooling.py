"""Parsers of the pooling operators, MaxUnpool and spatial reductions."""

from collections.abc import Sequence
from typing import Any

from migx.errors import FormatError
from migx.ir import Instruction
from migx.onnx.node import Node, parser
from migx.ops import MaxUnpool, Pooling, Squeeze
from migx.ops.attributes import choice, flag, integer, sequence_of

_MODES = {"MaxPool": "max", "AveragePool": "average", "LpPool": "lpnorm"}
_AUTO_PADS = {"NOTSET": "not_set", "VALID": "valid", "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}


@parser(*_MODES)
def parse_pool(node: Node) -> Sequence[Instruction]:
    auto_pad = _AUTO_PADS[choice(*_AUTO_PADS)("auto_pad", node.take("auto_pad") or "NOTSET")]
    attributes = _parse_window(node) | _parse_mode_attributes(node, _MODES[node.op_type])
    if auto_pad != "not_set":
        attributes["padding"] = ()
    dilations, ceil_mode = node.take("dilations", ()), node.take("ceil_mode", False)
    return node.add(Pooling(padding_mode=auto_pad, dilations=dilations, ceil_mode=ceil_mode, **attributes))


@parser(*(f"Global{op_type}" for op_type in _MODES))
def parse_global_pool(node: Node) -> Sequence[Instruction]:
    return node.add(
        Pooling(dyn_global=True, **_parse_mode_attributes(node, _MODES[node.op_type.removeprefix("Global")]))
    )


@parser("ReduceMean", "ReduceMax")
def parse_spatial_reduction(node: Node) -> Sequence[Instruction]:
    x, axes = node.input(0), node.integers("axes", 1)
    rank = x.tensor_shape.ndim
    node.take("noop_with_empty_axes")
    if not axes or sorted(axis + rank * (axis < 0) for axis in axes) != list(range(2, rank)):
        raise FormatError(f"axes: expected exactly the spatial axes (2 and above), got {list(axes)} for rank {rank}")
    if x.tensor_shape.dtype.kind in "iub" and node.op_type == "ReduceMean":
        raise FormatError(f"expected a floating-point input, got {x.shape}")
    pooled = node.add(Pooling(mode="max" if node.op_type == "ReduceMax" else "average", dyn_global=True), [x])
    return pooled if flag("keepdims", node.take("keepdims", 1)) else node.add(Squeeze(axes=axes), pooled)


@parser("MaxUnpool")
def parse_max_unpool(node: Node) -> Sequence[Instruction]:
    output_shape = node.optional_input(2)
    return node.add(MaxUnpool(**_parse_window(node)), [node.input(0), node.input(1), *filter(None, [output_shape])])


def _parse_window(node: Node) -> dict[str, Any]:
    lengths = sequence_of(integer())("kernel_shape", node.take("kernel_shape", ()))
    if not lengths:
        raise FormatError("kernel_shape is missing")
    return {"lengths": lengths, "stride": node.take("strides", ()), "padding": node.take("pads", ())}


def _parse_mode_attributes(node: Node, mode: str) -> dict[str, Any]:
    if mode == "average":
        return {"mode": mode, "count_include_pad": node.take("count_include_pad", False)}
    if mode == "lpnorm":
        p = node.take("p", 2)  # a float in opset 1
        return {"mode": mode, "lp_order": int(p) if isinstance(p, float) and p.is_integer() else p}
    is_column_major, with_indices = flag("storage_order", node.take("storage_order", 0)), node.n_outputs > 1
    order = "column" if is_column_major and with_indices else "row"
    return {"mode": mode, "with_indices": with_indices, "storage_order": order}
