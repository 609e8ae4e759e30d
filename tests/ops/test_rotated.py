"""The IoU and the NMS of rotated boxes, and the tree that both kinds of NMS search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import make_views
from tests.helpers.assertions import DEVICES, assert_plan_valid, assert_same_bits, run_reference

seeds = st.integers(0, 2**32)


def make_rotated_boxes(rng, count, extent=60):
    """Whole numbers and multiples of 45 degrees give shared edges and corners."""
    boxes = rng.uniform([0, 0, 0, 0, -400], [extent, extent, 40, 15, 400], (count, 5))
    return np.round(boxes / [5, 5, 5, 5, 45]) * [5, 5, 5, 5, 45] if rng.random() < 0.4 else boxes


@given(seeds, st.booleans())
def test_iou_matches_ref(isa, seed, clockwise):
    rng, op = np.random.default_rng(seed), migx.op("box_iou_rotated", clockwise=clockwise)
    first = make_rotated_boxes(rng, rng.integers(1, 20))
    second = np.vstack([make_rotated_boxes(rng, rng.integers(30)), first[:3] + rng.normal(0, 1e-7, 5)])
    np.testing.assert_allclose(op.run([first, second]), run_reference(op, first, second), rtol=0, atol=1e-9)
    assert_plan_valid(op, [first, np.tile(second, (60, 1))], DEVICES[2])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([3, 4, 10, 2, 33], [3, 4, 2, 10, 123], 1),
        ([0, 0, 2, 2, 0], [0, 0, 2, 2, 45], 2**-0.5),
        ([0, 0, 2, 2, 0], [2, 0, 2, 2, 90], 0),
        ([0, 0, 4, 4, 0], [1, 1, 2, 2, 180], 0.25),
        ([1e7, 1e7, 1e-3, 2e-3, 17], [1e7, 1e7, 1e-3, 1e-3, 17], 0.5),
        ([0, 0, 0, 2, 10], [0, 0, 0, 2, 10], 0),
        ([0, 0, 40, 2, 45], [10, -10, 2, 2, 45], 0.05),  # counter-clockwise, with y down
    ],
)
def test_iou_of_known_pairs(first, second, expected, isa):
    for pair in (first, second), (second, first):
        assert migx.box_iou_rotated(*np.array(pair, float)[:, None]).item() == pytest.approx(expected, rel=1e-12, abs=0)


def test_iou_takes_views_and_names_invalid_boxes():
    boxes = make_rotated_boxes(np.random.default_rng(0), 9).astype("f4")
    for view in make_views(boxes).values():
        assert_same_bits(migx.box_iou_rotated(view, view), migx.box_iou_rotated(boxes, boxes))
    assert migx.box_iou_rotated([], boxes).shape == (0, 9)
    with pytest.raises(migx.ArgumentError, match="boxes2, row 0: expected finite values"):
        migx.box_iou_rotated(boxes, [[0, 0, 1, 1, np.nan]])


def select_greedily(ious, scores, threshold):
    kept = []
    for index in np.argsort(-scores, kind="stable"):
        if not (ious[index, kept] > threshold).any():
            kept.append(index)
    return kept


@given(seeds, st.sampled_from([0, 0.1 + 1e-9, 0.5 + 1e-9, 1]), st.booleans())
def test_rotated_nms_matches_ref_and_the_iou_matrix(isa, seed, threshold, clockwise):
    rng = np.random.default_rng(seed)
    boxes, scores = make_rotated_boxes(rng, 800, 300), rng.random(800).round(2)
    expected = select_greedily(migx.box_iou_rotated(boxes, boxes, clockwise=clockwise), scores, threshold)
    assert migx.nms_rotated(boxes, scores, threshold, clockwise=clockwise).tolist() == expected
    op = migx.op("nms_rotated", iou_threshold=threshold, clockwise=clockwise, score_threshold=0.1, max_output=20)
    args = boxes[:25] / [6, 6, 1, 1, 1], scores[:25], rng.integers(0, 2, 25)
    assert op.run(args).tolist() == run_reference(op, *args).tolist()


@pytest.mark.parametrize("layout", ["lines", "outliers", "one point", "mixed sizes", "empty boxes"])
@pytest.mark.parametrize("threshold", [0, 0.3, 0.9])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_tree_finds_every_suppressor(layout, threshold, dtype, isa):
    rng = np.random.default_rng(0)
    centers, sides = rng.uniform(0, 600, (1500, 2)), rng.uniform(5, 30, (1500, 2))
    if layout == "lines":
        centers, sides = centers * [0.1, 8], sides * [20, 1]
    elif layout == "outliers":
        centers[:3], sides[:3] = [[1e15, 0], [-1e15, 1e15], [0, 0]], 1e14
    elif layout == "one point":
        centers *= 0
    else:
        sides *= rng.lognormal(0, 1.5, (1500, 1)) if layout == "mixed sizes" else rng.random((1500, 2)) < 0.4
    op, args = (
        migx.op("nms", iou_threshold=threshold),
        (np.hstack([centers - sides, centers + sides]).astype(dtype), rng.random(1500)),
    )
    assert op.plan(args).kernel == "greedy_tree"
    assert op.run(args).tolist() == run_reference(op, *args).tolist()


def test_plans_distribute_classes_and_images():
    rng = np.random.default_rng(0)
    boxes, scores = rng.random((4, 300, 4), "f4"), rng.random((4, 8, 300), "f4")
    flat_inputs = [boxes.reshape(-1, 4).repeat(8, 0), scores.ravel(), np.arange(scores.size) % 32]
    for op, inputs in (migx.op("nonmaxsuppression"), [boxes, scores, np.array([300])]), (migx.op("nms"), flat_inputs):
        plan = op.plan(inputs, migx.Device(tiles=16))
        assert (plan.kernel, plan.tiles_used, plan.balance) == ("greedy", 16, 1)
        assert [index for vertex in plan.vertices for index in range(32)[vertex.output_box[0]]] == list(range(32))


def test_wide_integer_boxes_are_compared_in_float64():
    boxes = [[2**24 + 1, 0, 1, 1, 0], [2**24, 0, 1, 1, 0]]
    np.testing.assert_allclose(migx.box_iou_rotated(boxes, boxes), np.eye(2), atol=1e-12, strict=True)
