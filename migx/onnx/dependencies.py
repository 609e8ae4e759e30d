"""Data dependencies between the nodes of an ONNX graph."""

from collections.abc import Iterable, Sequence

import onnx


def get_input_names(node: onnx.NodeProto) -> list[str]:
    """Return the names of the inputs of `node`, and of the outer values that its If or Loop bodies capture."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            local_names = {value.name for value in (*body.input, *body.initializer)}  # type: ignore[attr-defined]
            local_names |= {sparse.values.name for sparse in body.sparse_initializer}
            local_names |= {name for body_node in body.node for name in body_node.output}
            used_names = [name for body_node in body.node for name in get_input_names(body_node)] + [
                value.name for value in body.output
            ]
            names += [name for name in used_names if name not in local_names]
    return names


def find_ancestors(names: Iterable[str], nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return the nodes that the values `names` depend on. `nodes` and the result are in topological order."""
    required_names, ancestors = set(names), []
    for node in reversed(nodes):
        if required_names.intersection(node.output):
            required_names.update(get_input_names(node))
            ancestors.append(node)
    return ancestors[::-1]
