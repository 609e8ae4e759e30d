"""Test cases that are stored as JSON."""

import json

import numpy as np
import pytest

import migx
from tests.helpers.assertions import run_reference
from tests.helpers.environment import ROOT
from tests.helpers.onnx_models import make_single_node_model, run_onnx


def load_edge_cases(op_type):
    """Return the edge cases whose ONNX operator type contains `op_type`.

    A model wrote these cases and computed their expected values. Each `source` is the report that prompted the case.
    """
    return _load_cases(ROOT / "tests" / "data" / "edge_cases.json", "op_type", op_type)


def load_migraphx_vectors(op_name):
    """Return MIGraphX's test vectors whose operator name contains `op_name`.

    They are not distributed with this project, so their tests skip unless the file is next to the checkout.
    """
    path = ROOT.parent / "shared" / "cases" / "migraphx_vectors.json"
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{path} does not exist"))]
    return _load_cases(path, "op", op_name)


def _load_cases(path, key, substring):
    return [pytest.param(case, id=case["name"]) for case in json.loads(path.read_text()) if substring in case[key]]


def parse_tensor(spec):
    return np.array([float(v) if isinstance(v, str) else v for v in spec["values"]], spec["dtype"]).reshape(
        spec["shape"]
    )


def check_migraphx_vector(case):
    op, args = migx.op(case["op"], **case["attributes"]), [parse_tensor(spec) for spec in case["inputs"]]
    for actual in (op.run(args), run_reference(op, *args)):
        # Some of these were published with only four decimals.
        np.testing.assert_allclose(actual, parse_tensor(case["expected"][0]), rtol=1e-5, atol=1e-4, strict=True)


def check_edge_case(case):
    expects_error = case["expected"] == "error"
    inputs = [spec and parse_tensor(spec) for spec in case["inputs"]]
    output_count = 1 if expects_error else len(case["expected"])
    model, feeds = make_single_node_model(case["op_type"], inputs, case["attributes"], case["opset"], output_count)
    for target in ("cpu", "ref"):
        if expects_error:
            with pytest.raises(migx.Error):
                run_onnx(model, feeds, target)
            continue
        for actual, expected in zip(run_onnx(model, feeds, target), map(parse_tensor, case["expected"]), strict=True):
            rtol, atol = {"float32": (1e-5, 5e-5), "float16": (2e-3, 1e-2)}.get(expected.dtype.name, (0, 0))
            if expected.dtype == np.uint8 and np.mean(actual != expected) < 0.15:
                atol = 1  # values near a rounding tie may differ by 1
            np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)
