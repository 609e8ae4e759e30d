"""The parser of NonMaxSuppression."""

from collections.abc import Sequence

import numpy as np

from migx.ir import Instruction
from migx.onnx.node import Node, parser
from migx.ops import NonMaxSuppression


@parser("NonMaxSuppression")
def parse_non_max_suppression(node: Node) -> Sequence[Instruction]:
    limits = [
        node.optional_input(index) or node.module.add_literal(np.empty(0, np.int64 if index == 2 else np.float32))
        for index in range(2, len(node.inputs))
    ]
    op = NonMaxSuppression(center_point_box=node.take("center_point_box", False))
    return node.add(op, [node.input(0), node.input(1), *limits])
