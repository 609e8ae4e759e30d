import dataclasses
import json
import pickle
from typing import ClassVar

import numpy as np
import pytest

import migx
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.assertions import assert_same_bits
from tests.helpers.strategies.roi import make_roi_call

ROI_ALIGN = migx.op("roialign", output_height=7, output_width=3, spatial_scale=0.25)


def test_attributes_are_in_declaration_order():
    assert list(ROI_ALIGN.reflect().items()) == [
        ("coordinate_transformation_mode", "half_pixel"),
        ("mode", "avg"),
        ("output_height", 7),
        ("output_width", 3),
        ("sampling_ratio", 0),
        ("spatial_scale", 0.25),
    ]


def test_equality_and_hashing_follow_from_the_fields():
    same = migx.ops.RoiAlign(output_height=np.int32(7), output_width=3, spatial_scale=np.float32(0.25))
    assert len({ROI_ALIGN, same}) == 1
    assert dataclasses.replace(ROI_ALIGN, mode="max") != ROI_ALIGN != migx.op("roialign_grad", **ROI_ALIGN.reflect())
    with pytest.raises(dataclasses.FrozenInstanceError):
        ROI_ALIGN.mode = "max"


def test_operator_round_trips_through_json_and_pickle():
    assert migx.Operation.from_json(ROI_ALIGN.to_json()) == ROI_ALIGN
    assert migx.Operation.from_json(json.dumps(ROI_ALIGN.to_json())) == ROI_ALIGN
    assert pickle.loads(pickle.dumps(ROI_ALIGN)) == ROI_ALIGN


def test_unknown_name_error_lists_the_choices():
    with pytest.raises(migx.ArgumentError, match=r"expected one of .*'roialign'.*, got 'roi_align'"):
        migx.op("roi_align")
    with pytest.raises(migx.ArgumentError, match=r"expected one of .*'output_height'.*, got 'height'"):
        migx.op("roialign", height=3)


def test_symbolic_and_unknown_sizes_propagate():
    shapes = [migx.Shape("float16", ("N", None, 5, "W")), migx.Shape("float32", ("R", 4)), migx.Shape("int32", (None,))]
    assert ROI_ALIGN.compute_shape(shapes) == migx.Shape("float16", ("R", None, 7, 3))


def test_compute_validates_its_shape_argument():
    op, *args = make_roi_call((1, 2, 5, 5), 3, (2, 2)).forward
    assert_same_bits(op.compute(op.compute_shape([migx.Shape.of(arg) for arg in args]), args), op.run(args))
    with pytest.raises(migx.ShapeError, match="these inputs give"):
        op.compute(migx.Shape("float32", (9, 2, 2, 2)), args)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitSigns(migx.Operation):
    """An operator whose two outputs have data-dependent lengths."""

    name: ClassVar[str] = "split_signs"

    def compute_shape(self, inputs):
        x = migx.check_shapes(self, inputs).has("x").lens("x", "N")["x"]
        return (migx.Shape(x.dtype, (None,)),) * 2

    def compute(self, shape, args):
        return args[0][args[0] < 0], args[0][args[0] >= 0]


@pytest.mark.parametrize("target", ["cpu", "ref"])
def test_user_defined_operator_saves_loads_and_runs(target, tmp_path):
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("float32", ("N",)))
    module.add_return([module.add_instruction(migx.op("split_signs"), [x])])
    migx.save(program, tmp_path / "p.json")
    program = migx.load(tmp_path / "p.json")
    program.compile(target)
    assert [part.tolist() for part in program.run({"x": [1, -2, 3]})] == [[-2], [1, 3]]


class TestOut:
    x, boxes = make_random_array((1, 4, 6, 6)), (np.array([[0, 1, 4, 5]], "f4"), np.zeros(1, int))

    @pytest.mark.parametrize("apply_layout", [np.copy, channels_last, np.flip, lambda out: out.astype(">f4")])
    def test_any_layout_is_written(self, apply_layout):
        out = apply_layout(np.zeros((1, 4, 2, 2), "f4"))
        assert migx.roi_align(self.x, *self.boxes, 2, 1.0, out=out) is out
        np.testing.assert_array_equal(out, migx.roi_align(self.x, *self.boxes, 2, 1.0))

    @pytest.mark.parametrize(
        ("out", "message"),
        [
            (np.zeros((1, 4, 2, 3), "f4"), "expected shape"),
            (np.zeros((1, 4, 2, 2)), "expected type float32"),
            (np.broadcast_to(np.float32(0), (1, 4, 2, 2)), "broadcast"),
            (np.frombuffer(bytes(64), "f4").reshape(1, 4, 2, 2), "read-only"),
            (x[:, :, :2, :2], "overlaps an input"),
            (x.reshape(-1)[-16:].reshape(1, 4, 2, 2), "overlaps an input"),
            ([0], "expected a NumPy array"),
            ((np.zeros((1, 4, 2, 2), "f4"),) * 2, "expected 1 arrays"),
        ],
    )
    def test_invalid_out_raises(self, out, message):
        migx.roi_align(self.x, *self.boxes, 2, 1.0)  # a cached launch must not bypass validation
        with pytest.raises(migx.Error, match=message):
            migx.roi_align(self.x, *self.boxes, 2, 1.0, out=out)

    def test_out_overlapping_a_flipped_input_raises(self):
        memory = make_random_array((40,))
        x, out = memory[:32].reshape(1, 2, 4, 4)[:, ::-1], memory[:8].reshape(1, 2, 2, 2)
        migx.max_pool(x, 2, 2)
        with pytest.raises(migx.Error, match="overlaps an input"):
            migx.max_pool(x, 2, 2, out=out)


@pytest.mark.parametrize("attribute", ["sampling_ratio", "sampling_ration"])
def test_operator_is_immutable(attribute):
    with pytest.raises(AttributeError, match=attribute):
        setattr(migx.op("roialign"), attribute, 2)


def make_crop(fill_value):
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (-1, 2), "sizes": (4,)}
    return migx.op("resize", extrapolation_value=fill_value, **attributes)


def test_nan_attribute_equals_its_round_trip():
    op = make_crop(float("nan"))
    for restored in (migx.Operation.from_json(json.dumps(op.to_json())), pickle.loads(pickle.dumps(op))):
        assert (restored, hash(restored)) == (op, hash(op))


def test_sign_of_a_zero_attribute_selects_another_launch():
    ops = make_crop(0.0), make_crop(-0.0)
    assert ops[0] != ops[1] and str(ops[0]) != str(ops[1])
    assert [np.signbit(op.run([np.ones(4, np.float32)])[0]) for op in ops] == [False, True]
