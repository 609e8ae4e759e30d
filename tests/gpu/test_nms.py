"""Non-maximum suppression, against `ref`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import FLOAT_DTYPES
from tests.helpers.assertions import assert_same_bits, capture_outcome, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.gpu import DEVICE_TYPE, compile_kernels, download, run_on_gpu, to_gpu, torch
from tests.helpers.strategies import seeds
from tests.helpers.strategies.nms import iou_thresholds, make_overlapping_boxes


@settings(max_examples=settings().max_examples // 3)
@given(
    st.sampled_from([300, 129, 64, 17, 1, 0]), seeds, st.sampled_from([*FLOAT_DTYPES, "i2", "i8"]), iou_thresholds,
    st.sampled_from([None, 0, 1]), st.sampled_from([None, None, 0, 5, 100]), st.booleans(),
)  # fmt: skip
def test_nms_matches_ref(box_count, seed, dtype, iou_threshold, score_threshold, max_output, with_classes):
    args = make_overlapping_boxes(box_count, seed, dtype)[: 2 + with_classes]
    args[0][::3] = args[0][::3, [2, 1, 0, 3]]
    op = migx.op("nms", iou_threshold=iou_threshold, score_threshold=score_threshold, max_output=max_output)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("migx.gpu.nms.SLAB_SIZE", 128)
        assert_same_bits(run_on_gpu(op, *args), run_reference(op, *args))


def test_a_suppressed_box_suppresses_nothing(monkeypatch):
    monkeypatch.setattr("migx.gpu.nms.SLAB_SIZE", 128)
    boxes = np.float32([[left, 0, left + 2, 1] for left in [-9, *range(139)]])  # a chain across tiles and slabs
    scores = np.where(np.arange(140) % 3, 0.0, -0.0)
    assert migx.nms(to_gpu(boxes), to_gpu(scores), 0.3).tolist() == [0, *range(1, 140, 2)]


@pytest.mark.parametrize(("dtype", "expected"), [("f2", [0, 1]), ("f4", [0, 1]), ("f8", [0]), ("i4", [0])])
def test_iou_is_compared_in_the_precision_of_the_boxes(dtype, expected):
    boxes = np.array([[0, 0, 2, 1], [0, 0, 1, 1]], dtype)
    assert migx.nms(to_gpu(boxes), [2, 1], 0.5 - 1e-12).tolist() == expected


@pytest.mark.parametrize(("column", "value"), [(0, np.nan), (3, -np.inf), (4, np.nan)])
def test_invalid_values_get_the_error_of_the_cpu(column, value):
    rows = np.ones((5, 5), "f4")
    rows[3, column] = value
    outcome = capture_outcome(lambda: migx.nms(to_gpu(rows[:, :4]), to_gpu(rows[:, 4]), 0.5, max_output=0))
    assert outcome == capture_outcome(lambda: migx.nms(rows[:, :4], rows[:, 4], 0.5))
    assert "row 3" in outcome[1]


def test_the_function_and_the_custom_operator_take_tensors(monkeypatch):
    migx_torch, (boxes, scores, classes) = import_optional("migx.torch"), make_overlapping_boxes(70)
    expected = migx.nms(boxes, scores, 0.3, classes=classes, max_output=40)
    monkeypatch.setattr("migx.torch.operators.execution.is_gpu_tensor", torch.is_tensor)
    monkeypatch.setattr("migx.torch.operators.execution.get_cache_entry", None)  # the CPU's path would call it
    boxes, scores, classes = map(to_gpu, (np.asfortranarray(boxes), scores, classes))
    for result in (
        migx.nms(boxes, scores, 0.3, classes=classes, max_output=40),
        migx_torch.batched_nms(boxes, scores, classes, 0.3, max_output=40),
    ):
        assert result.device.type == DEVICE_TYPE
        assert_same_bits(download(result), expected)


def test_kernels_compile():
    calls = "[(migx.op('nms', score_threshold=0.1), np.zeros((5000, 4), 'f4'), np.zeros(5000), np.zeros(5000, 'i8'))]"
    assert compile_kernels(calls) == {"gather_candidates", "mark_overlaps", "sweep_slab", "suppress_later_boxes"}
