import pickle

import numpy as np
import pytest

import migx
from tests.helpers.assertions import assert_close, assert_same_bits
from tests.helpers.programs import FEATURE_MAP, build_roi_program, make_feeds


@pytest.mark.parametrize("target", ["cpu", "ref", migx.get_target("cpu", device=migx.Device(tiles=5))])
def test_symbolic_size_is_bound_at_each_run(target):
    program, _, _ = build_roi_program()
    program.compile(target)
    for count in (3, 0, 8):
        assert_close(program.run(make_feeds(count))[0], migx.roi_align(*make_feeds(count).values(), 2, 1.0))


def test_program_reports_its_parameters_shapes_and_text():
    program, module, y = build_roi_program()
    assert program.get_parameter_names() == ["x", "rois", "index"]
    assert program.get_parameter_shapes()["rois"] == migx.Shape("float32", ("R", 4))
    assert program.get_output_shapes() == [migx.Shape("float32", ("R", 3, 2, 2))]
    assert y.inputs[0].outputs == (y,)
    module.add_parameter("two\nlines", migx.Shape("bool"))
    assert str(program).splitlines()[3:] == [
        "  %2 = parameter 'index' -> int64(R,)",
        "  %3 = roialign[coordinate_transformation_mode='output_half_pixel', output_height=2, output_width=2]"
        "(%0, %1, %2) -> float32(R, 3, 2, 2)",
        "  %4 = parameter 'two\\nlines' -> bool()",
        "  return %3",
    ]


def test_feeds_accept_lists_and_other_integer_dtypes():
    program, _, _ = build_roi_program()
    convertible_feeds = {
        "x": FEATURE_MAP.astype(">f4"),
        "rois": make_feeds()["rois"].tolist(),
        "index": np.zeros(3, "u1"),
    }
    assert_same_bits(program.run(convertible_feeds)[0], program.run(make_feeds())[0])
    assert program.run({"x": FEATURE_MAP, "rois": [], "index": []})[0].shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": FEATURE_MAP}, "'y' is unknown"),
        ({"x": FEATURE_MAP[0]}, r"'x': expected shape \(1, 3, 8, 8\), got \(3, 8, 8\)"),
        ({"x": FEATURE_MAP.astype("f8")}, "'x': expected type float32, got float64"),
        ({"index": [0, 0]}, "'R' is 3 in parameter 'rois' but 2 in 'index'"),
        ({"index": [0.5, 0, 0]}, "expected type int64"),
        ({"index": np.full(3, 2**63, "u8")}, "do not fit"),
    ],
)
def test_invalid_feed_error_names_the_parameter(change, message):
    with pytest.raises(migx.Error, match=message):
        build_roi_program()[0].run(make_feeds() | change)


def test_results_share_no_memory():
    program, module, y = build_roi_program()
    source = np.arange(3)
    literal = module.add_literal(source)
    source[:] = 9
    module.add_return([y, y, y.inputs[0], literal, migx.to_device(y, migx.Device())])
    results = [*program.run(make_feeds()), FEATURE_MAP]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(results) for b in results[:i])
    results[3][:] = 7
    assert program.run(make_feeds())[3].tolist() == [0, 1, 2]


def test_replacing_an_instruction_updates_shapes_and_results():
    program, module, y = build_roi_program()
    after = module.add_instruction(migx.op("identity"), [y])
    module.add_return([after])
    program.run(make_feeds())
    module.replace_instruction(y, migx.op("roialign", output_height=5))
    assert after.shape.lens == ("R", 3, 5, 1)
    assert program.run(make_feeds())[0].shape == (3, 3, 5, 1)

    later = migx.roi_align(*y.inputs, 4, 1.0)
    module.replace_instruction(y, later)
    module.remove_instruction(y)
    assert list(module)[-2:] == [later, after]
    assert program.run(make_feeds())[0].shape == (3, 3, 4, 4)


def test_instruction_can_be_replaced_by_a_function_of_itself():
    program, module, y = build_roi_program()
    module.replace_instruction(y.inputs[0], module.insert_instruction(y, migx.op("identity"), [y.inputs[0]]))
    assert [item.name for item in module][3:] == ["identity", "roialign"]
    assert y.inputs[0].inputs == (module.parameters["x"],)
    assert program.run(make_feeds())[0].shape == (3, 3, 2, 2)


def test_failed_edit_changes_nothing():
    program, module, y = build_roi_program()
    before = str(program)
    edits = [
        lambda: module.replace_instruction(y.inputs[0], y.inputs[1]),
        lambda: module.replace_instruction(y, migx.op("identity"), [y]),
        lambda: module.remove_instruction(y),
        lambda: module.add_parameter("x", y.shape),
        lambda: module.add_instruction("roialign", y.inputs),
        lambda: migx.roi_align(y.inputs[0], [[0, 1]], [0], 2, 1.0),
        lambda: migx.roi_align(*y.inputs, 2, 1.0, out=FEATURE_MAP),
    ]
    for edit in edits:
        with pytest.raises(migx.Error):
            edit()
        assert str(program) == before


def test_compiling_drops_dead_code_from_a_copy():
    program, module, y = build_roi_program()
    migx.roi_align(y.inputs[0], [[0, 0, 1, 1]], [5], 2, 1.0)  # would fail if it ran
    program.run(make_feeds())
    assert (len(module), len(program.get_compiled_module())) == (7, 4)


def test_inputs_of_two_modules_are_rejected():
    (_, _, y), (_, _, other) = build_roi_program(), build_roi_program()
    with pytest.raises(migx.ProgramError, match=r"belongs to <module 'main' #\d+>, not to <module 'main' #\d+>"):
        migx.roi_align(y.inputs[0], *other.inputs[1:], 2, 1.0)


def test_placement(monkeypatch):
    program, module, y = build_roi_program()
    small, large_device, target = migx.Device(tiles=1), migx.Device(tiles=64), migx.Device(tiles=7)
    x, rois = migx.to_device(y.inputs[0], small), migx.to_device(y.inputs[1], large_device)
    with pytest.raises(migx.ProgramError, match=r"is on Device\(tiles=1,.* is on Device\(tiles=64,"):
        migx.roi_align(x, rois, y.inputs[2], 2, 1.0)
    with large_device:
        placed = migx.roi_align(migx.to_device(x, large_device), rois, y.inputs[2], 3, 1.0)
    module.add_return([y, placed])
    recorded, create_launch = [], migx.ops.RoiAlign.create_launch
    monkeypatch.setattr(
        migx.ops.RoiAlign, "create_launch", lambda *args: recorded.append(args[-1]) or create_launch(*args)
    )
    migx.empty_cache()
    program.compile(migx.get_target("cpu", device=target))
    program.run(make_feeds())
    assert recorded == [target, large_device]


def test_pickling_keeps_the_target():
    program, _, _ = build_roi_program()
    program.compile("ref")
    assert_same_bits(pickle.loads(pickle.dumps(program)).run(make_feeds())[0], program.run(make_feeds())[0])


def test_last_instruction_is_the_default_result():
    module = migx.Program().get_main_module()
    x = module.add_parameter("x", migx.Shape.of(FEATURE_MAP))
    y = migx.roi_align(x, [[0, 0, 4, 4]], [0], 2, 1.0)
    module.replace_instruction(x, module.add_instruction(migx.op("identity"), [x]))
    module.insert_instruction(y, migx.op("identity"), [x])
    assert module.returns == (y,)
    z = module.add_instruction(migx.op("identity"), [y])
    assert module.returns == (z,)
    module.replace_instruction(z, y)
    assert module.returns == (y,)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_arithmetic_on_instructions_equals_that_on_arrays(dtype):
    def evaluate(x):
        return (1 - x * 2.5) / np.array([2, 4], dtype) + np.array([[1], [3]], dtype) * x - 3 / (1 + x) + x

    program, x = migx.Program(), np.array([[1, 2], [3, 7]], dtype)
    evaluate(program.get_main_module().add_parameter("x", migx.Shape(dtype, ("N", 2))))
    assert_same_bits(program.run({"x": x})[0], evaluate(x))


@pytest.mark.parametrize(
    ("dtype", "evaluate", "message"),
    [
        ("uint8", lambda x: x + 256, "uint8 can represent, got 256"),
        ("int32", lambda x: 0.5 * x, "int32 can represent, got 0.5"),
        ("float16", lambda x: x - 1e9, "float16 can represent"),
        ("int32", lambda x: x / 2, "expected floats"),
        ("float32", lambda x: np.ones(2) + x, "float64"),
        ("float32", lambda x: x + np.ones(3, "f4"), "broadcast"),
        ("float32", lambda x: x * "2", "mul"),
    ],
)
def test_invalid_arithmetic_leaves_the_module_unchanged(dtype, evaluate, message):
    module = migx.Program().get_main_module()
    with pytest.raises(migx.Error, match=message):
        evaluate(module.add_parameter("x", migx.Shape(dtype, (2,))))
    assert len(module) == 1
