"""Resize against other libraries, ONNX's node tests and stored cases."""

import itertools
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from PIL import Image

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_close
from tests.helpers.environment import ROOT, import_optional
from tests.helpers.external_cases import check_edge_case, check_migraphx_vector, load_edge_cases, load_migraphx_vectors
from tests.helpers.onnx_models import check_node_test, collect_node_tests, make_single_node_model, run_onnx


@given(st.data())
def test_matches_pytorch(data):
    torch = import_optional("torch")
    name, rank = data.draw(st.sampled_from([("linear", 1), ("bilinear", 2), ("trilinear", 3), ("bicubic", 2)]))
    input_shape, size = (data.draw(st.tuples(*[st.integers(2, 30)] * rank)) for _ in range(2))
    antialias = rank == 2 and data.draw(st.booleans())
    align_corners = not antialias and data.draw(st.booleans())
    x, dy = make_random_array((2, 3, *input_shape), "f8"), make_random_array((2, 3, *size), "f8", 1)
    leaf = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.interpolate(leaf, size, mode=name, align_corners=align_corners, antialias=antialias)
    expected.backward(torch.from_numpy(dy))
    options = {
        "size": dy.shape,
        "mode": "cubic" if name == "bicubic" else "linear",
        "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        "antialias": antialias,
        "exclude_outside": antialias,
        "cubic_coeff_a": -0.5 if antialias else -0.75,
    }
    assert_close(migx.interpolate(x, **options), expected.detach().numpy(), 4)
    assert_close(migx.interpolate_grad(dy, x, **options), leaf.grad.numpy(), 100)


@pytest.mark.parametrize("case", collect_node_tests("Resize", "Upsample"))
def test_onnx_node_tests(case):
    check_node_test(case)
    # Once more, with sizes, scales and roi as constants.
    [(inputs, [expected])], model = case.data_sets, type(case.model)()
    model.CopyFrom(case.model)
    names = [value.name for value in model.graph.input]
    model.graph.initializer.extend(map(numpy_helper.from_array, inputs[1:], names[1:]))
    program = migx.parse_onnx(model)
    assert program.get_output_shapes() == [migx.Shape.of(expected)]
    np.testing.assert_allclose(program.run({names[0]: inputs[0]})[0], expected, case.rtol, case.atol)


@pytest.mark.parametrize("case", load_edge_cases("Resize"))
def test_edge_cases(case, isa):
    check_edge_case(case)


@pytest.mark.parametrize("case", load_migraphx_vectors("resize"))
def test_migraphx_vectors(case, isa):
    check_migraphx_vector(case)


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes"),
    [
        ("Resize", 10, [np.float32([1, 1, 1, 2])], {"mode": "linear"}),
        ("Upsample", 7, [], {"mode": "linear", "scales": [1.0, 1.0, 1.0, 2.0]}),
        ("Upsample", 1, [], {"mode": "bilinear", "height_scale": 1.0, "width_scale": 2.0}),
    ],
)
def test_old_opsets_are_asymmetric(op_type, opset, inputs, attributes):
    model, feeds = make_single_node_model(op_type, [np.float32([[[[0, 2]]]]), *inputs], attributes, opset)
    assert run_onnx(model, feeds, "cpu")[0].tolist() == [[[[0, 1, 2, 2]]]]


RECIPES = re.findall(
    r"^\| (PyTorch|OpenCV|Pillow) \| `(.*)` \| `(.*)` \|$", (ROOT / "docs/resize.md").read_text(), re.M
)


def test_recipe_table_is_parsed():
    """A row of docs/resize.md that the pattern of `RECIPES` stops matching would otherwise go untested."""
    assert Counter(library for library, _, _ in RECIPES) >= Counter(PyTorch=7, OpenCV=3, Pillow=3)


@pytest.mark.parametrize("size", [(8, 16), (64, 32)])
@pytest.mark.parametrize(("library", "mode", "arguments"), RECIPES)
def test_documented_arguments_reproduce_other_libraries(library, mode, arguments, size):
    x = make_random_array((27, 45))
    if library == "PyTorch":
        torch, (name, *flags) = import_optional("torch"), mode.split()
        tensor = torch.from_numpy(x)[None, None]
        expected = torch.nn.functional.interpolate(tensor, size, mode=name, **dict.fromkeys(flags, True))[0, 0]
    elif library == "OpenCV":
        expected = import_optional("cv2").resize(x, size[::-1], interpolation=getattr(import_optional("cv2"), mode))
    else:
        expected = Image.fromarray(x).resize(size[::-1], Image.Resampling[mode])
    assert_close(migx.interpolate(x, size=size, **eval(f"dict({arguments})")), np.asarray(expected), 4)


def test_opset_10_downsampling_matches_onnx_runtime():
    model, feeds = make_single_node_model("Resize", [np.arange(10, dtype="f4"), np.float32([0.75])], {}, 10)
    assert run_onnx(model, feeds, "cpu")[0].tolist() == [0, 2, 3, 4, 6, 7, 8]


def resize_with_library(preset, mode, x, size, antialias):
    if preset == "pillow":
        name = {"linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX"}.get(mode, mode.upper())
        return np.asarray(Image.fromarray(x).resize(size[::-1], Image.Resampling[name]))
    if preset == "opencv":
        cv2 = import_optional("cv2")
        return cv2.resize(x, size[::-1], interpolation=getattr(cv2, f"INTER_{mode.upper()}{'4' * (mode == 'lanczos')}"))
    torch, name = import_optional("torch"), {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    antialias = bool(antialias) or mode == "lanczos"
    return torch.nn.functional.interpolate(torch.from_numpy(x)[None, None], size, mode=name, antialias=antialias)[0, 0]


@pytest.mark.parametrize("size", [(8, 16), (64, 128)])
@pytest.mark.parametrize(
    ("preset", "mode", "antialias"),
    [
        *itertools.product(["pillow", "pytorch", "opencv"], ["nearest", "linear", "cubic", "lanczos", "area"], [None]),
        ("pytorch", "linear", True),
        ("pytorch", "cubic", True),
    ],
)
def test_preset_reproduces_its_library(preset, mode, antialias, size):
    x = make_random_array((27, 45))
    actual = migx.interpolate(x, size=size, mode=mode, preset=preset, antialias=antialias)
    assert_close(actual, np.asarray(resize_with_library(preset, mode, x, size, antialias)), 4)


@pytest.mark.parametrize("preset", ["pillow", "pytorch", "opencv"])
def test_nearest_preset_selects_the_elements_of_its_library(preset):
    rng = np.random.default_rng(0)
    for height, width, *size in [(256, 512, 384, 224), (480, 640, 224, 224), *rng.integers(1, 700, (60, 4)).tolist()]:
        x = np.arange(height * width, dtype="f4").reshape(height, width)
        expected = resize_with_library(preset, "nearest", x, tuple(size), None)
        np.testing.assert_array_equal(migx.interpolate(x, size=size, preset=preset), expected)
        if preset == "pillow":
            np.testing.assert_array_equal(migx.preprocess(x, size, mode="nearest", scale=1)[0], expected)


def test_pytorch_area_covers_the_whole_axis_for_a_scale():
    assert migx.interpolate(np.arange(5.0), [0.5], "area", preset="pytorch").tolist() == pytest.approx([1, 3])


@pytest.mark.parametrize("function", [migx.interpolate, migx.interpolate_argmax, migx.interpolate_labels])
def test_an_instruction_of_sizes_has_the_default_axes_of_a_tuple(function):
    program, x = migx.Program(), make_random_array((1, 3, 6, 7), "u1")
    add_parameter = program.get_main_module().add_parameter
    function(add_parameter("x", migx.Shape.of(x)), size=add_parameter("size", migx.Shape("int64", (2,))))
    np.testing.assert_array_equal(program.run({"x": x, "size": np.array([9, 4])})[0], function(x, size=(9, 4)))


def test_two_sizes_for_three_axes_name_the_axes():
    with pytest.raises(migx.ArgumentError, match=r"axes=\(0, 1\) for \(H, W, C\)"):
        migx.interpolate(np.zeros((20, 30, 3)), size=(8, 8))


def test_other_arguments_take_precedence_over_a_preset():
    x, options = make_random_array((27, 45)), {"size": (8, 16), "mode": "cubic"}
    actual = migx.interpolate(x, preset="pillow", antialias=False, cubic_coeff_a=-0.75, **options)
    np.testing.assert_array_equal(actual, migx.interpolate(x, exclude_outside=True, **options))


@pytest.mark.parametrize("function", [migx.interpolate, migx.interpolate_argmax, migx.interpolate_labels])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "bilinear"}, 'use mode="linear"'),
        ({"mode": Image.Resampling.BICUBIC}, 'use mode="cubic"'),
        ({"mode": Image.Resampling.LANCZOS}, 'use mode="lanczos"'),
        ({"mode": "nearest-exact"}, 'nearest_mode="round_prefer_ceil"'),
        ({"align_corners": True}, 'use coordinate_transformation_mode="align_corners"'),
        ({"dsize": (4, 4)}, "use size="),
        ({"color": 1}, "unexpected keyword argument 'color'$"),
        ({"preset": "pil"}, "preset: .*pillow"),
    ],
    ids=str,
)
def test_another_librarys_name_gets_migxs_spelling(function, options, message):
    with pytest.raises(migx.Error, match=message):
        function(np.zeros((1, 2, 8, 8), "u1"), size=(4, 4), **options)
