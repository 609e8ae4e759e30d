"""Graphs of GridSample and AffineGrid, and deformable attention, in `InferenceSession`."""

import itertools

import numpy as np
import onnx.parser
import pytest

import migx.onnx
from tests.helpers.arrays import make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.onnx_models import make_single_node_model, record_fallback_runs

onnxruntime = import_optional("onnxruntime")

SAMPLERS = "s0 = GridSample(x0, g0) s1 = GridSample(x1, g1)"
SUM = "p = Mul(s, w) y = ReduceSum<keepdims = 0>(p, last)"
CONCATENATED = f"{SAMPLERS} s = Concat<axis = -1>(s0, s1) {SUM}"
STACKED = f"""{SAMPLERS} u0 = Unsqueeze(s0, three) u1 = Unsqueeze(s1, three) c = Concat<axis = -2>(u0, u1)
    s = Reshape(c, flat) {SUM}"""
SEQUENCE = """n = Constant<value_ints = [1, 3]>() i = Constant<value_int = 0>() j = Constant<value_int = 1>()
    q = SplitToSequence<axis = -2>(g0, n) e0 = SequenceAt(q, i) e1 = SequenceAt(q, j)"""
SHAPES = {"x0": (2, 3, 5, 7), "x1": (2, 3, 4, 1), "g0": (2, 4, 2, 2), "g1": (2, 4, 2, 2), "w": (2, 1, 4, 4)}


def make_feeds(shapes):
    return {name: make_random_array(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def make_model(body, shapes, is_static=True):
    inputs = ", ".join(
        f"float[{', '.join(str(size) if is_static else '?' for size in shape)}] {name}"
        for name, shape in shapes.items()
    )
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 20]> g ({inputs}) => (float[] y) <
            int64[1] last = {{-1}}, int64[1] two = {{2}}, int64[1] three = {{3}}, int64[4] flat = {{0, 0, 4, -1}},
            int64[4] merged = {{1, 6, 4, 4}}, int64[4] size = {{2, 3, 6, 4}}, float[?, ?, ?, ?] e0, float[?, ?, ?, ?] e1
        > {{ {body} }}"""
    ).SerializeToString()


def compare_sessions(model, feeds):
    """Assert that the results are ONNX Runtime's. Return the names of migx's operators that produced them."""
    session = migx.onnx.InferenceSession(model)
    fallback_runs = record_fallback_runs(session)
    [expected] = onnxruntime.InferenceSession(model).run(None, feeds)
    for _ in range(3):  # later runs use the memory plan
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, rtol=1e-5, atol=1e-5, strict=True)
    names = [item.name for item in session.program.get_compiled_module()]
    return [name for name in names if name.endswith(("attention", "sample", "grid")) and not fallback_runs]


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (STACKED, {}),
        (CONCATENATED, {"g1": (2, 4, 5, 2), "w": (2, 1, 4, 7)}),
        (CONCATENATED.replace("Mul(s, w)", "Mul(w, s)").replace("<keepdims = 0>", ""), {}),
        (f"{SEQUENCE} {CONCATENATED.replace(', g', ', e')}", {"g0": (2, 4, 4, 2)}),
        (f"s = GridSample(x0, g0) {SUM}", {"w": (2, 1, 4, 2)}),
        (STACKED.replace("(u0, u1)", "(u1, u0)"), {}),
        (STACKED.replace("p = Mul(s, w)", "t = Transpose<perm = [0, 1, 3, 2]>(w) p = Mul(s, t)"), {}),
    ],
)
def test_attention_is_fused_and_saves(body, shapes, tmp_path):
    model, feeds = make_model(body, SHAPES | shapes), make_feeds(SHAPES | shapes)
    assert compare_sessions(model, feeds) == ["deformable_attention"]
    session = migx.onnx.InferenceSession(model)
    migx.save(session.program, tmp_path / "saved.json")
    np.testing.assert_array_equal(migx.load(tmp_path / "saved.json").run(feeds)[0], session.run(None, feeds)[0])


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (STACKED.replace("s1 = GridSample", "s1 = GridSample<align_corners = 1>"), {}),
        (STACKED.replace("s0 = GridSample", 's0 = GridSample<padding_mode = "border">'), {}),
        (STACKED.replace("s0 = GridSample", 's0 = GridSample<mode = "cubic">'), {}),
        (STACKED.replace("three", "last").replace("-2", "-1"), {}),
        (STACKED.replace("three", "last"), {}),
        (STACKED.replace("(c, flat)", "(c, merged)"), {}),
        (STACKED.replace("(p, last)", "(p, two)"), {}),
        (STACKED.replace("(p, last)", "(p)"), {}),
        (STACKED.replace("y =", "r =") + " m = ReduceMax(s0) y = Add(r, m)", {}),
        (STACKED.replace("y =", "r =") + " m = ReduceMax(p) y = Add(r, m)", {}),
        (STACKED, {"w": (2, 3, 4, 4)}),
        (STACKED, {"w": (1, 1, 4, 4)}),
        (STACKED, {"w": (4, 4)}),
        (CONCATENATED.replace("-1", "2"), {"w": (2, 1, 8, 2)}),
    ],
)
def test_other_computations_are_not_fused(body, shapes):
    assert compare_sessions(make_model(body, SHAPES | shapes), make_feeds(SHAPES | shapes)) == ["grid_sample"] * 2


@pytest.mark.parametrize(
    ("shapes", "target", "is_fused"),
    [
        ({}, (-1, 3, 4, 4), True),
        ({"x0": (2, 3, 9, 2)}, (0, 0, 0, -1), True),
        ({}, (1, 6, 4, 4), False),
        ({"w": (2, 3, 4, 4)}, (2, 3, 4, 4), False),
        ({"w": (2, 1, 1, 4)}, (2, 3, 4, 4), False),
    ],
)
def test_dynamic_sizes_are_checked_in_each_run(shapes, target, is_fused):
    model = onnx.load_from_string(make_model(STACKED.replace("(c, flat)", "(c, target)"), SHAPES, is_static=False))
    model.graph.input.append(onnx.helper.make_tensor_value_info("target", onnx.TensorProto.INT64, [4]))
    feeds = make_feeds(SHAPES | shapes) | {"target": np.array(target)}
    assert compare_sessions(model.SerializeToString(), feeds) == ["deformable_attention"] * is_fused
    if not is_fused:
        with pytest.raises(migx.Error, match="deformable_attention"):
            migx.onnx.InferenceSession(model).program.run(feeds)


@pytest.mark.parametrize(
    ("name", "value"), [*itertools.product(["x0", "g1", "w"], [np.nan, np.inf]), ("g1", 1e12), ("g1", 3e38)]
)
def test_attention_matches_on_extreme_values(name, value):
    feeds = make_feeds(SHAPES)
    feeds["g0"][0, 0, 0] = 9  # the first weight's taps are all outside
    feeds[name].flat[0] = value
    compare_sessions(make_model(STACKED, SHAPES), feeds)


@pytest.mark.parametrize(
    ("mode", "expected"), [("linear", ["affine_grid", "grid_sample"]), ("nearest", ["grid_sample"])]
)
def test_affine_grid_is_offloaded_unless_its_rounding_decides_ties(mode, expected):
    shapes = {"x": (2, 3, 8, 8), "theta": (2, 2, 3)}
    model = make_model(f't = Tanh(theta) g = AffineGrid(t, size) y = GridSample<mode = "{mode}">(x, g)', shapes)
    assert compare_sessions(model, make_feeds(shapes)) == expected


def test_nearest_tie_that_one_rounding_would_change():
    x, grid = np.arange(97, dtype=np.float32).reshape(1, 1, 1, 97), np.float32([[[[2 / 97 - 1, 0]]]])
    model, feeds = make_single_node_model("GridSample", [x, grid], {"mode": "nearest"}, 20)
    compare_sessions(model.SerializeToString(), feeds)
