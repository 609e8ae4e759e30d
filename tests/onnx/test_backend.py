"""ONNX's backend test runner, on the node tests of the sampling operators."""

import unittest
import warnings

import numpy as np
import onnx.backend.test

import migx.onnx
from tests.helpers.onnx_models import collect_node_tests

POOLS = ("MaxPool", "AveragePool", "LpPool")
SUPPORTED_OP_TYPES = (
    *POOLS,
    *(f"Global{name}" for name in POOLS),
    "MaxUnpool",
    "RoiAlign",
    "Resize",
    "Upsample",
    "NonMaxSuppression",
    "GridSample",
    "AffineGrid",
)


def test_node_tests_pass_except_the_ceil_mode_overhang_case():
    names = {f"{case.id}_cpu" for case in collect_node_tests(*SUPPORTED_OP_TYPES)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(migx.onnx.backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestSuite(map(cases, names)).run(unittest.TestResult())
    assert (result.testsRun >= 139, result.errors, result.skipped) == (True, [], [])
    assert [test.id().rpartition(".")[2] for test, _ in result.failures] == [
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True_cpu"
    ]


def test_single_node_runs():
    node = onnx.helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[2])
    assert migx.onnx.backend.run_node(node, [np.float32([[[1, 3, 2]]])])["y"].tolist() == [[[3, 3]]]
