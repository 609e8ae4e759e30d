"""RoiAlign against torchvision, ONNX's node tests and stored cases."""

import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import make_random_array, make_random_boxes
from tests.helpers.assertions import assert_close, assert_same_bits
from tests.helpers.environment import import_optional
from tests.helpers.external_cases import check_edge_case, check_migraphx_vector, load_edge_cases, load_migraphx_vectors
from tests.helpers.onnx_models import check_node_test, collect_node_tests, make_single_node_model, run_onnx
from tests.helpers.strategies.roi import torchvision_calls


@given(torchvision_calls)
def test_matches_torchvision(call):
    torch, torchvision = import_optional("torch"), import_optional("torchvision")
    op, x, rois, index = call.forward
    boxes = torch.from_numpy(np.hstack([index[:, None], rois]).astype(np.float32))
    expected = torchvision.ops.roi_align(
        torch.from_numpy(x), boxes, op.bins, op.spatial_scale, op.sampling_ratio, op.aligned
    )
    assert_close(op.run([x, rois, index]), expected.numpy())


@pytest.mark.parametrize("case", collect_node_tests("RoiAlign"))
def test_onnx_node_tests(case, isa):
    check_node_test(case)


@pytest.mark.parametrize("case", load_edge_cases("RoiAlign"))
def test_edge_cases(case, isa):
    check_edge_case(case)


@pytest.mark.parametrize("case", load_migraphx_vectors("roialign"))
def test_migraphx_vectors(case, isa):
    check_migraphx_vector(case)


@pytest.mark.parametrize(("opset", "aligned"), [(10, False), (16, True), (22, True)])
def test_onnx_default_coordinates_follow_the_opset(opset, aligned):
    x, (rois, index) = make_random_array((1, 2, 9, 9)), make_random_boxes(4, (9, 9))
    model, feeds = make_single_node_model("RoiAlign", [x, rois, index], {}, opset)
    assert_same_bits(run_onnx(model, feeds, "cpu")[0], migx.roi_align(x, rois, index, 1, 1.0, aligned=aligned))
