"""ONNX graphs of a few operators, as they occur in models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Graph = tuple[onnx.ModelProto, dict[str, np.ndarray]]


def _build_graph(nodes: Sequence[Any], shapes: dict[str, Any], outputs: Sequence[str], **constants: Any) -> Graph:
    rng = np.random.default_rng(0)
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.array(values, np.int64), name) for name, values in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return onnx.shape_inference.infer_shapes(model), feeds


def build_sppf(batch: int, channels: int, height: int, width: int) -> Graph:
    """YOLO's: three 5x5 maxima in a row, joined with their input."""
    window = {"kernel_shape": [5, 5], "pads": [2] * 4}
    nodes = [helper.make_node("MaxPool", [f"x{i}"], [f"x{i + 1}"], **window) for i in range(3)]
    nodes.append(helper.make_node("Concat", [f"x{i}" for i in range(4)], ["y"], axis=1))
    return _build_graph(nodes, {"x0": (batch, channels, height, width)}, ["y"])


def build_segmentation(classes: int, height: int, width: int, scale: int) -> Graph:
    """Logits brought to the image's size, and the best class of each pixel."""
    nodes = [
        helper.make_node("Resize", ["x", "", "", "size"], ["logits"], mode="linear"),
        helper.make_node("ArgMax", ["logits"], ["y"], axis=1, keepdims=0),
    ]
    size = (1, classes, height * scale, width * scale)
    return _build_graph(nodes, {"x": (1, classes, height, width)}, ["y"], size=size)


def build_top_down(channels: int, height: int, width: int) -> Graph:
    """A feature pyramid's four levels, each added to the one above it at twice the size."""
    shapes = {f"c{level}": (1, channels, height << level, width << level) for level in range(4)}
    nodes, nearest = [], {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    for level, above in enumerate(("c0", "p1", "p2"), 1):
        nodes.append(helper.make_node("Resize", [above, "", "", f"size{level}"], [f"up{level}"], **nearest))
        nodes.append(helper.make_node("Add", [f"c{level}", f"up{level}"], [f"p{level}"]))
    return _build_graph(nodes, shapes, ["p1", "p2", "p3"], **{f"size{n}": shapes[f"c{n}"] for n in range(1, 4)})
