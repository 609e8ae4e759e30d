"""On random single nodes, `InferenceSession` returns what ONNX Runtime does, and migx runs most of them."""

import os
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import migx.onnx
from tests.helpers.arrays import make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.onnx_models import record_fallback_runs

onnxruntime = import_optional("onnxruntime")
onnxruntime.set_default_logger_severity(4)
CASE_COUNT = int(os.environ.get("MIGX_EXAMPLES", 200))
COORDINATE_MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def draw_array(rng, shape, dtype="float32"):
    """One array in eight has a value that is not finite in every fourth element."""
    array = make_random_array(shape, dtype, rng.randrange(1000))
    if array.dtype.kind == "f" and rng.random() < 1 / 8:
        array.flat[::4] = rng.choice([np.nan, np.inf, -np.inf])
    return array


def draw_resize(rng):
    opset, mode = rng.choice([10, 11, 13, 19, 19]), rng.choice(["nearest", "nearest", "linear", "cubic"])
    shape = [
        rng.choice([1, 2]),
        rng.choice([1, 3]),
        *(rng.randint(1, 40) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))),
    ]
    axes = range(2, len(shape)) if rng.random() < 0.8 else rng.sample(range(len(shape)), 2)
    choices = [1 / 3, 0.1, 0.2, 0.4, 0.5, 2 / 3, 0.7, 1, 1.1, 1.6, 2, 2, 3, rng.uniform(0.3, 3)]
    scales = [rng.choice(choices) if axis in axes else 1 for axis in range(len(shape))]
    x = draw_array(rng, shape, rng.choice(["float32"] * 5 + ["uint8", "float16", "int32"]))
    if opset == 10:
        return "Resize", opset, [x, np.float32(scales)], {"mode": mode.replace("cubic", "linear")}
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": rng.choice(COORDINATE_MODES + ["tf_half_pixel_for_nn"] * (opset == 11)),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": rng.choice([-0.5, -0.75]), "exclude_outside": rng.randint(0, 1)}
    if mode != "nearest" and opset == 19 and rng.random() < 0.5:
        attributes["antialias"] = 1
    unused = np.float32([]) if opset == 11 else None
    if rng.random() < 0.5:
        return "Resize", opset, [x, unused, np.float32(scales)], attributes
    sizes = [max(1, round(length * scale)) for length, scale in zip(shape, scales, strict=True)]
    return "Resize", opset, [x, unused, unused, np.array(sizes)], attributes


def draw_pool(rng):
    op_type, rank = rng.choice(["MaxPool", "AveragePool", "LpPool"]), rng.choice([1, 2, 2, 3])
    x = draw_array(rng, [2, rng.choice([3, 16]), *(rng.randint(4, 12) for _ in range(rank))])
    attributes = {"p": rng.randint(1, 3)} if op_type == "LpPool" else {}
    if rng.random() < 0.1:
        return f"Global{op_type}", 19, [x], attributes
    kernel = [rng.randint(1, 4) for _ in range(rank)]
    attributes |= {
        "kernel_shape": kernel,
        "strides": [rng.randint(1, 3) for _ in kernel],
        "ceil_mode": rng.randint(0, 1),
    }
    if rng.random() < 0.3:
        attributes["dilations"] = [min(rng.randint(1, 3), n // k) for n, k in zip(x.shape[2:], kernel, strict=True)]
    if rng.random() < 0.4:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes["pads"] = [rng.randrange(length) for length in kernel * 2]
    if op_type == "AveragePool":
        attributes["count_include_pad"] = rng.randint(0, 1)
    elif op_type == "MaxPool" and rng.random() < 0.5:
        attributes["storage_order"] = rng.randint(0, 1)  # `build_model` then adds the indices output
        x = x.round()
    return (
        op_type,
        rng.choice([19, 22] if "dilations" in attributes or op_type == "LpPool" else [12, 19, 22]),
        [x],
        attributes,
    )


def draw_roi_align(rng):
    box_count = rng.choice([0, 1, 9])
    boxes = (make_random_array((box_count, 4), seed=rng.randrange(1000)) * 9 + 5).round(rng.choice([0, 3]))
    if rng.random() < 0.8:
        boxes[:, 2:] = boxes[:, :2] + abs(boxes[:, 2:])
    attributes = {
        "mode": rng.choice(["avg", "max"]),
        "output_height": rng.randint(1, 4),
        "output_width": rng.randint(1, 4),
        "sampling_ratio": rng.randint(0, 3),
        "spatial_scale": rng.choice([0.5, 1.0]),
        "coordinate_transformation_mode": rng.choice(["half_pixel", "output_half_pixel"]),
    }
    indices = np.array([rng.choice([0, 1] * 40 + [2, -1]) for _ in range(box_count)], np.int64)
    return "RoiAlign", 16, [draw_array(rng, (2, 5, 12, 15)), boxes, indices], attributes


def draw_nms(rng):
    boxes = (make_random_array((2, 30, 4), seed=rng.randrange(1000)) * 3).round()
    boxes = abs(boxes) if rng.random() < 0.7 else boxes
    limits = [np.array([rng.choice([-1, 0, 3, 99])]), np.float32([rng.choice([0, 0.25, 0.5, 1, 2])]), np.float32([0])]
    inputs = [boxes, draw_array(rng, (2, 3, 30)).round(1), *limits[: rng.randint(0, 3)]]
    return "NonMaxSuppression", 11, inputs, {"center_point_box": rng.randint(0, 1)}


def draw_grid_sample(rng):
    opset, mode = rng.choice([16, 20, 22]), rng.choice(["nearest", "linear", "cubic"])
    sizes = [rng.randint(1, 9) for _ in range(rng.choice([1, 2, 2, 2, 2, 3]))]
    dtype, align_corners = rng.choice(["float32"] * 5 + ["float64", "float16"]), rng.randint(0, 1)
    grid = draw_array(rng, (2, *[rng.choice([5] * 20 + [0])] * len(sizes), len(sizes)), dtype)
    if rng.random() < 0.4:  # pixel centers and ties
        steps = np.maximum(np.array(sizes[::-1]) - align_corners, 1).astype(dtype)
        grid = (grid * steps).round() / steps
    elif dtype != "float16":
        grid *= rng.choice([1, 1, 1, 4, 1e4, 1e10, 1e37])
    attributes = {
        "mode": f"bi{mode}" if opset < 20 and mode != "nearest" else mode,
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": align_corners,
    }
    return "GridSample", opset, [draw_array(rng, (rng.choice([2] * 20 + [1]), 3, *sizes), dtype), grid], attributes


def draw_affine_grid(rng):
    rank = rng.choice([2, 3])
    theta = draw_array(rng, (2, rank, rank + 1), rng.choice(["float32", "float64"]))
    size = [rng.choice([2] * 20 + [3]), 3, *(rng.choice([0, 1, 1, *range(2, 12)]) for _ in range(rank))]
    return "AffineGrid", 20, [theta, np.array(size)], {"align_corners": rng.randint(0, 1)}


def build_model(rng, op_type, opset, inputs, attributes):
    """The first input has static or unknown lengths, and the others are constants or feeds."""
    names = [f"in{index}" if array is not None else "" for index, array in enumerate(inputs)]
    arrays = {name: array for name, array in zip(names, inputs, strict=True) if name}
    is_static, has_constants = rng.random() < 0.5, rng.random() < 0.7
    feeds = {name: array for name, array in arrays.items() if name == "in0" or not (has_constants or not array.size)}
    values = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape if is_static or name != "in0" else [None] * x.ndim
        )
        for name, x in feeds.items()
    ]
    outputs = ["y", "indices"][: 1 + ("storage_order" in attributes)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, **attributes)],
        "case",
        values,
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


def capture_outcome(session_class, model, feeds):
    try:
        session = session_class(model.SerializeToString())
        fallback_runs = record_fallback_runs(session)
        outputs = session.run(None, feeds)
        return not fallback_runs, outputs
    except Exception as error:
        return False, (type(error), str(error))


@pytest.mark.parametrize("draw", [draw_resize, draw_pool, draw_roi_align, draw_nms, draw_grid_sample, draw_affine_grid])
def test_random_nodes_match_onnx_runtime(draw):
    handled_count, mismatches = 0, []
    for seed in range(CASE_COUNT):
        rng = random.Random(seed)
        model, feeds = build_model(rng, *draw(rng))
        _, expected = capture_outcome(onnxruntime.InferenceSession, model, feeds)
        is_partitioned, actual = capture_outcome(migx.onnx.InferenceSession, model, feeds)
        try:
            if isinstance(expected, tuple) or isinstance(actual, tuple):
                assert repr(actual) == repr(expected)
                continue
            for a, b in zip(actual, expected, strict=True):
                tolerance = 4e-3 if b.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)
                assert a.flags.c_contiguous and a.flags.writeable
        except AssertionError as error:
            text = onnx.printer.to_text(model.graph)
            mismatches.append(f"seed {seed}, {feeds['in0'].shape}: {' '.join(f'{text} {error}'.split())[:900]}")
        handled_count += is_partitioned
    assert not mismatches, f"{len(mismatches)} differ:\n" + "\n".join(mismatches[:12])
    assert handled_count > CASE_COUNT // 5
