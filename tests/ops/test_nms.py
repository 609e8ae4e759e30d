import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import FLOAT_DTYPES, make_views
from tests.helpers.assertions import assert_same_bits, assert_same_on_every_device, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.external_cases import check_edge_case, check_migraphx_vector, load_edge_cases, load_migraphx_vectors
from tests.helpers.onnx_models import check_node_test, collect_node_tests
from tests.helpers.strategies import seeds
from tests.helpers.strategies.nms import iou_thresholds, make_overlapping_boxes

counts = st.sampled_from([0, 1, 17, 33, 300, 700])


@given(
    counts,
    seeds,
    st.sampled_from(FLOAT_DTYPES),
    iou_thresholds,
    st.none() | st.just(1),
    st.none() | counts,
    st.booleans(),
)
def test_matches_ref(isa, box_count, seed, dtype, iou_threshold, score_threshold, max_output, with_classes):
    args = make_overlapping_boxes(box_count, seed, dtype)[: 2 + with_classes]
    op = migx.op("nms", iou_threshold=iou_threshold, score_threshold=score_threshold, max_output=max_output)
    assert_same_bits(op.run(args), run_reference(op, *args))
    assert_same_on_every_device(op, *args)


@given(counts, seeds, iou_thresholds, counts, st.booleans())
def test_onnx_form_matches_ref(isa, box_count, seed, iou_threshold, max_output, is_center_format):
    args = (
        make_overlapping_boxes(2 * box_count, seed)[0].reshape(2, box_count, 4),
        make_overlapping_boxes(6 * box_count, seed)[1].reshape(2, 3, box_count),
    )
    args += np.array(max_output), np.float32([iou_threshold]), np.float32([0])
    op = migx.op("nonmaxsuppression", center_point_box=is_center_format)
    assert_same_bits(op.run(args), run_reference(op, *args))
    assert_same_on_every_device(op, *args)


def test_matches_torchvision():
    torch, (boxes, scores, _) = import_optional("torch"), make_overlapping_boxes(900)
    expected = import_optional("torchvision").ops.nms(torch.from_numpy(boxes), torch.from_numpy(scores), 0.5)
    assert_same_bits(migx.nms(boxes, scores, 0.5), expected.numpy())


@pytest.mark.parametrize("case", collect_node_tests("NonMaxSuppression"))
def test_onnx_node_tests(case):
    check_node_test(case)


@pytest.mark.parametrize("case", load_edge_cases("NonMax"))
def test_edge_cases(case, isa):
    check_edge_case(case)


@pytest.mark.parametrize("case", load_migraphx_vectors("nonmax"))
def test_migraphx_vectors(case, isa):
    check_migraphx_vector(case)


def test_views_lists_and_programs():
    boxes, scores, classes = make_overlapping_boxes(50)
    expected = migx.nms(boxes, scores, 0.5, classes=classes)
    for view in [*make_views(boxes).values(), boxes.tolist(), boxes.astype("i2")]:
        assert_same_bits(migx.nms(view, scores.tolist(), 0.5, classes=classes.astype("i1")), expected)
    program = migx.Program()
    migx.nms(program.get_main_module().add_parameter("b", migx.Shape("f4", ("N", 4))), scores, 0.5, classes=classes)
    assert_same_bits(program.run({"b": boxes})[0], expected)
    assert migx.nms([], [], 0.5, classes=[]).shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[0, 0, 1, 1], [0, 0, np.inf, 1]]}, "boxes, row 1: expected finite"),
        ({"scores": [np.nan, 1]}, "scores, row 0"),
        ({"scores": [1]}, r"scores\): expected shape \(N,\) with N = 2"),
        ({"classes": [0.5, 1]}, "classes"),
        ({"iou_threshold": 1.5}, r"iou_threshold: expected a number in \[0, 1\]"),
        ({"max_output": -1}, "max_output"),
    ],
)
def test_invalid_argument_error_names_the_argument(change, message):
    with pytest.raises(migx.Error, match=message):
        migx.nms(**{"boxes": np.ones((2, 4)), "scores": [1, 2], "iou_threshold": 0.5} | change)
