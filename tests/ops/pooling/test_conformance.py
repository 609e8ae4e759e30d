"""Pooling against PyTorch, ONNX's node tests and stored cases."""

import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import as_tuple, make_random_array
from tests.helpers.assertions import assert_close
from tests.helpers.environment import import_optional
from tests.helpers.external_cases import check_edge_case, check_migraphx_vector, load_edge_cases, load_migraphx_vectors
from tests.helpers.onnx_models import check_node_test, collect_node_tests, make_single_node_model, run_onnx
from tests.helpers.strategies.pooling import torch_poolings

POOLS = ("MaxPool", "AveragePool", "LpPool")
CEIL_MODE_OVERHANG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@given(torch_poolings())
def test_matches_pytorch(call):
    torch = import_optional("torch")
    op, x, torch_pool = call
    actual, expected = op.run([x]), torch_pool(torch.from_numpy(x))
    if op.with_indices:
        np.testing.assert_array_equal(actual[1] % x[0, 0].size, expected[1].numpy())
        actual, expected = actual[0], expected[0]
    assert_close(actual, expected.numpy())


@pytest.mark.parametrize("case", collect_node_tests(*POOLS, *(f"Global{name}" for name in POOLS), "MaxUnpool"))
def test_onnx_node_tests(case):
    if case.name == CEIL_MODE_OVERHANG_CASE:  # its expected output disagrees with PyTorch and ONNX Runtime
        with pytest.raises(AssertionError):
            check_node_test(case)
    else:
        check_node_test(case)


@pytest.mark.parametrize("case", load_edge_cases("Pool"))
def test_edge_cases(case, isa):
    check_edge_case(case)


@pytest.mark.parametrize("case", load_migraphx_vectors("pooling"))
def test_migraphx_vectors(case, isa):
    check_migraphx_vector(case)


def test_onnx_opset_1_gives_p_as_a_float():
    model, feeds = make_single_node_model("GlobalLpPool", [np.float32([[[3, -4]]])], {"p": 1.0}, 1)
    assert run_onnx(model, feeds, "cpu")[0].tolist() == [[[7]]]


@given(torch_poolings(modes=["average", "max"]))
def test_gradient_matches_pytorch(call):
    torch = import_optional("torch")
    op, x, torch_pool = call
    leaf = torch.tensor(x, requires_grad=True)
    y = as_tuple(torch_pool(leaf))[0]
    dy = make_random_array(y.shape, seed=1)
    y.backward(torch.from_numpy(dy))
    gradient = migx.op(f"{op.name}_grad", **op.reflect() | {"with_indices": False})
    assert_close(gradient.run([dy, x]), leaf.grad.numpy(), 3)
