"""The fixed-point kernel for uint8 images."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx.ops.resize.resize import COORDINATE_MODES, MODES
from tests.helpers.arrays import make_random_array, make_views
from tests.helpers.assertions import (
    DEVICES,
    assert_plan_valid,
    assert_rounded,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies import seeds

SIDES = st.integers(12, 70) | st.sampled_from([16, 32, 33, 64, 129, 450])


@st.composite
def image_resizes(draw):
    """Two resized axes among up to two others, in any memory order."""
    other_sizes = draw(st.lists(st.sampled_from([1, 2, 3, 3, 4, 5, 19, 140]), max_size=2))
    sides = st.integers(12, 30) if np.prod(other_sizes) > 20 else SIDES
    shape = [draw(sides), draw(sides), *other_sizes[: 1 if np.prod(other_sizes) > 500 else 2]]
    axes = draw(st.permutations(range(len(shape))))
    memory_order = draw(st.permutations(range(len(shape))))
    x = make_random_array([shape[axis] for axis in memory_order], "u1", draw(seeds))
    x = x.transpose(np.argsort(memory_order)).transpose(axes)
    op = migx.op(
        "resize",
        axes=[axes.index(0), axes.index(1)],
        sizes=[draw(sides.filter(lambda size, side=side: size != side)) for side in shape[:2]],
        mode=draw(st.sampled_from(MODES[1:])),
        coordinate_transformation_mode=draw(st.sampled_from(COORDINATE_MODES[:-1])),
        antialias=draw(st.booleans()),
        exclude_outside=draw(st.booleans()),
    )
    return op, x // 128 * 255 if draw(st.booleans()) else x


@given(image_resizes())
def test_is_within_the_bound_in_any_layout(isa, call):
    op, x = call
    actual = op.run([x])
    assert_rounded(actual, op.run([x.astype("f8")]), x.dtype)
    if op.plan([x]).kernel.startswith("image"):
        assert_same_bits(actual, op.run([np.ascontiguousarray(x)]))


@given(image_resizes())
def test_plan_is_valid_and_result_is_device_independent(call):
    op, x = call
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], DEVICES[1])


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("mode", ["linear", "cubic", "lanczos", "area"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(13, 17), (70, 101), (150, 420)])
def test_photos_select_it_and_match_ref(channel_count, mode, antialias, size, isa):
    x = make_random_array((90, 170, channel_count), "u1")
    op = migx.op("resize", sizes=size, axes=(0, 1), mode=mode, antialias=antialias, exclude_outside=antialias)
    assert op.plan([x]).kernel == "image_vertical_first"
    assert_rounded(op.run([x]), op.run([x.astype("f8")]), x.dtype)


def test_every_view_gives_the_bits_of_its_copy(isa):
    x = make_random_array((2, 3, 41, 53), "u1")
    op = migx.op("resize", sizes=(67, 29), axes=(2, 3), mode="cubic", antialias=True)
    assert_rounded(expected := op.run([x]), run_reference(op, x.astype("f8")), x.dtype)
    assert op.plan([np.asfortranarray(x)]).kernel == "image_horizontal_first"
    for view in make_views(x).values():
        assert_same_bits(op.run([view]), expected)


@pytest.mark.parametrize("mode", ["linear", "cubic", "lanczos"])
@pytest.mark.parametrize("side", [14, 37, 200, 900])
def test_image_that_maximizes_each_sum_does_not_overflow(mode, side, isa):
    op = migx.op("resize", sizes=(19, 19), mode=mode, antialias=True, exclude_outside=True)
    impulses = migx.op("resize", **op.reflect() | {"sizes": (19, side)}).run([np.eye(side)])
    for weights in impulses[[0, 9, 18]]:
        x = np.uint8(np.outer(weights, weights) > 0) * np.uint8(255)
        for image in (x, ~x):
            assert_rounded(op.run([image]), op.run([image.astype("f8")]), x.dtype)


@pytest.mark.parametrize("options", [{"cubic_coeff_a": -8}, {"sizes": (12, 12), "antialias": True}])
def test_filters_beyond_the_error_bound_use_floating_point(options):
    x = make_random_array((40, 3000), "u1")
    op = migx.op("resize", **{"mode": "cubic", "sizes": (55, 1000)} | options)
    assert not op.plan([x]).kernel.startswith("image")
    assert_rounded(op.run([x]), op.run([x.astype("f8")]), x.dtype)
