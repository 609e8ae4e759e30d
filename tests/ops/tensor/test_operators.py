"""The tensor operators: elementwise operators, views, indexing and concatenation."""

import numpy as np
import pytest

import migx
from tests.helpers.onnx_models import check_node_test, collect_node_tests

OP_TYPES = (
    "Add Sub Mul Div Relu Sigmoid Floor Concat Gather Transpose ArgMax Shape Flatten Constant Identity "
    "Slice Reshape Squeeze Unsqueeze ReduceMean ReduceMax Cast"
)


def make_options_constant(case):
    """Return `case` with its axes and steps as initializers, as exporters write them, instead of inputs."""
    import onnx

    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    [node], [(inputs, expected_outputs)] = model.graph.node, case.data_sets
    feed_count = {"Slice": 3, "Squeeze": 1, "Unsqueeze": 1, "ReduceMean": 1, "ReduceMax": 1}.get(
        node.op_type, len(inputs)
    )
    for value, array in list(zip(model.graph.input, inputs, strict=True))[feed_count:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    del model.graph.input[feed_count:]
    inputs, expected_outputs = (
        [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in arrays]
        for arrays in (inputs[:feed_count], expected_outputs)
    )
    return type(case)(**vars(case) | {"model": model, "data_sets": [(inputs, expected_outputs)]})


def is_in_scope(case):
    import onnx

    [node], graph = case.model.graph.node, case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    if not all(
        element_type and onnx.helper.tensor_dtype_to_np_dtype(element_type).name in migx.dtypes.ALL_DTYPES
        for element_type in types
    ):
        return False
    if node.op_type.startswith("Reduce"):
        inputs = case.data_sets[0][0]
        return len(inputs) == 2 and inputs[0].ndim == 3 and inputs[1].tolist() in ([2], [-1])
    return True


@pytest.mark.parametrize("case", [case for case in collect_node_tests(*OP_TYPES.split()) if is_in_scope(*case.values)])
def test_onnx_node_tests(case):
    check_node_test(make_options_constant(case))


def test_integers_are_divided_toward_zero():
    assert migx.op("div").run([np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])]).tolist() == [3, -3, -3, 3]


def test_merge_rows_scatters_rows_by_index():
    args = [np.array([4, 2]), np.array([[3], [0]]), np.float32([[1, 2], [3, 4]]), np.array([-3]), np.float32([[5, 6]])]
    assert migx.op("merge_rows").run(args).tolist() == [[3, 4], [5, 6], [0, 0], [1, 2]]


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("name", "attributes", "args", "message"),
    [
        ("add", {}, [X, X.T], r"add: expected shapes that broadcast, got float32\(2, 3\) and float32\(3, 2\)"),
        ("mul", {}, [X, X.astype("f8")], "expected type float32 to match a"),
        ("add", {}, [np.broadcast_to(X[0, 0], (1 << 30, 1)), np.broadcast_to(X[0, 0], 1 << 30)], "would need"),
        ("concat", {"axis": 2}, [X], r"axis: expected values in \[-2, 2\), got \(2,\)"),
        ("concat", {}, [X, X.T], r"input 1 \(x1\): expected shape"),
        ("gather", {}, [X, np.array([0, 2])], r"expected indices in \[-2, 2\), got 2"),
        ("reshape", {"dims": (4, -1)}, [X], r"cannot reshape \(2, 3\) to dims \[4, -1\]"),
        ("reshape", {}, [X, np.array([5])], r"cannot reshape \(2, 3\) to dims \[5\]"),
        ("slice", {"axes": (0,), "starts": (0,), "ends": (1,), "steps": (0,)}, [X], "a step other than 0"),
        ("squeeze", {"axes": (0,)}, [X], "expected length 1"),
        ("transpose", {"permutation": (0, 0)}, [X], "a repeated axis"),
        ("argmax", {}, [X[:0]], "at least one element"),
        ("merge_rows", {}, [np.array([2, 3]), np.array([0, 2]), X], r"indices in \[-2, 2\), got 2"),
    ],
)
def test_invalid_argument_error_names_the_argument(name, attributes, args, message):
    with pytest.raises(migx.Error, match=message):
        migx.op(name, **attributes).run(args)
