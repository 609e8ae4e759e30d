"""Builds and runs ONNX models, and collects ONNX's node tests."""

import functools
import warnings

import numpy as np
import pytest

import migx


def make_single_node_model(op_type, inputs, attributes, opset, output_count=1):
    from onnx import helper

    names = [f"in{i}" if array is not None else "" for i, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    outputs = [f"out{i}" for i in range(output_count)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, **attributes)],
        "case",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def run_onnx(model, feeds, target):
    program = migx.parse_onnx(model)
    program.compile(target)
    return program.run(feeds)


@functools.cache
def _collect_all_node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def collect_node_tests(*op_types):
    cases = [
        case
        for case in _collect_all_node_tests()
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in op_types
    ]
    assert cases
    return [pytest.param(case, id=case.name) for case in cases]


def check_node_test(case):
    for inputs, expected_outputs in case.data_sets:
        feeds = dict(zip([value.name for value in case.model.graph.input], inputs, strict=True))
        for target in ("cpu", "ref"):
            for actual, expected in zip(run_onnx(case.model, feeds, target), expected_outputs, strict=True):
                np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)


def record_fallback_runs(session):
    """Return a list that gets an entry for each run in which ONNX Runtime runs the whole model of `session`."""
    runs, fallback_session = [], session._sess

    class RecordingSession:
        def __getattr__(self, name):
            return getattr(fallback_session, name)

        def run(self, *args):
            runs.append(args)
            return fallback_session.run(*args)

    session._sess = RecordingSession()
    return runs
