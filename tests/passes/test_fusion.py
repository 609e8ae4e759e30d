"""The passes that fuse a resize with its consumer."""

import numpy as np
import pytest

import migx
from migx import ops, passes
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.assertions import assert_plan_valid, assert_same_bits, assert_same_on_every_device
from tests.helpers.programs import add_operator, assert_program_matches_ref, build_program, run_pass

X = {"x": make_random_array((2, 3, 8, 9))}


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("addend", [(2, 20, 23, 40), (20, 1, 1), (2, 1, 23, 40), ()])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_fuses_with_add(mode, addend, is_channels_last, isa):
    def build(x, y):
        return add_operator("add", y, migx.interpolate(x, size=(23, 40), axes=(2, 3), mode=mode))

    x, y = make_random_array((2, 20, 11, 50)), make_random_array(addend, seed=1)
    x = channels_last(x) if is_channels_last else x
    program = build_program(build, x=x.shape, y=addend)
    assert run_pass(passes.fuse_resize_add, program, {"x": x, "y": y}) == ["resize_add"]
    op = program.get_compiled_module().returns[0].op
    assert_same_bits(op.run([x, y]), op.resize.run([x]) + y)
    assert_same_on_every_device(op, x, y)
    assert_plan_valid(op, [x, y], migx.Device(tiles=3, tile_bytes=16 << 10))


def test_fused_sum_may_still_broadcast_the_resize():
    program = build_program(
        lambda x, y: add_operator("add", migx.interpolate(x, 2.0), y), x=("N", 2, "H", "W"), y=("M", 2, None, None)
    )
    for batch in (3, 1):
        assert_program_matches_ref(
            program, {"x": make_random_array((batch, 2, 4, 5)), "y": make_random_array((3, 2, 8, 10))}
        )
    assert len(program.get_compiled_module().find("resize_add")) == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(("channel_count", "axis"), [(1, 1), (3, 1), (21, 1), (150, 1), (5, -1)])
def test_resize_fuses_with_argmax(channel_count, axis, is_channels_last, dtype, isa):
    x = np.round(make_random_array((2, channel_count, 9, 37), dtype))
    x[0, -1, 4, 4] = np.nan
    x = channels_last(x) if is_channels_last else x
    op = ops.ResizeArgMax(sizes=(30, 600), axes=(2, 3), mode="linear", axis=axis)
    np.testing.assert_array_equal(op.run([x]), op.resize.run([x]).argmax(axis, keepdims=True), strict=True)
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], migx.Device(tiles=3, tile_bytes=64 << 10))


def test_resize_with_another_consumer_is_not_fused():
    def build(x, is_returned):
        y = migx.interpolate(x, 2.0)
        return [add_operator("argmax", y, axis=1), *[y] * is_returned]

    for is_returned, names in ((0, ["resize_argmax"]), (1, ["resize", "argmax"])):
        program = build_program(lambda x, is_returned=is_returned: build(x, is_returned), x=(2, 3, 8, 9))
        assert run_pass(passes.fuse_resize_argmax, program, X) == names
