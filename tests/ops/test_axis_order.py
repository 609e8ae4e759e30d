"""Resizing and pooling read every axis order in place, and keep it."""

import itertools

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import DEVICES, assert_close, assert_plan_valid, run_reference

OPERATORS = [
    migx.op("resize", sizes=(30, 13), axes=(2, 3), mode="linear"),
    migx.op("resize", sizes=(3, 7, 9, 40), mode="cubic", antialias=True),
    migx.op("resize", scales=(1, 1, 2, 2)),
    migx.op("pooling", mode="max", lengths=(3, 3), stride=(2, 2), padding=(1, 1, 1, 1)),
    migx.op("pooling", mode="average", lengths=(3, 3), padding=(1, 1, 1, 1)),
    migx.op("pooling", mode="max", lengths=(15, 17)),
    migx.op("pooling", mode="lpnorm", lengths=(2, 5)),
    migx.op("pooling", mode="average", dyn_global=True),
    migx.op("adaptive_pooling", mode="average", output_size=(4, 5)),
]


@pytest.mark.parametrize("op", OPERATORS, ids=str)
def test_any_axis_order_is_read_in_place(op, isa):
    x = make_random_array((2, 5, 21, 34))
    expected = run_reference(op, x)
    for order in itertools.permutations(range(4)):
        view = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
        [array], _ = op.get_or_create_launch([view], DEVICES[0])
        assert array is view
        assert_close(actual := op.run([view]), expected, 8)
        assert (actual if order[2:] == (2, 3) else actual.transpose(order)).flags.c_contiguous


@pytest.mark.parametrize("op", OPERATORS, ids=str)
def test_plan_of_a_fortran_array_is_valid(op):
    assert_plan_valid(op, [np.asfortranarray(make_random_array((2, 5, 21, 34)))], DEVICES[1])


def test_gradient_of_a_fortran_volume_is_the_transpose_of_the_transposed_call():
    x, dy = make_random_array((9, 20, 31)), make_random_array((14, 11, 40), seed=1)
    actual = migx.interpolate_grad(dy.T, x.T, size=dy.T.shape, mode="linear")
    assert actual.flags.f_contiguous
    np.testing.assert_array_equal(actual.T, migx.interpolate_grad(dy, x, size=dy.shape, mode="linear"))


def test_crop_of_a_one_channel_image_is_read_in_place():
    crop = make_random_array((40, 50, 1), "u1")[3:30, 5:45]
    assert migx.op("resize", sizes=(20, 20), axes=(0, 1), mode="linear").ensure_layouts([crop])[0] is crop
