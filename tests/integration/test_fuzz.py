"""Random calls and files, many of them invalid. Each matches `ref` or raises a `migx.Error`.

`MIGX_FUZZ` sets the number of cases, and `MIGX_SEED` the seed.
"""

import contextlib
import inspect
import json
import os
import random

import numpy as np
import onnx
import pytest

import migx
from migx.ops.resize.resize import COORDINATE_MODES, NEAREST_MODES
from tests.helpers.arrays import DTYPES, as_tuple, make_random_array
from tests.helpers.environment import ROOT
from tests.helpers.onnx_models import make_single_node_model
from tests.helpers.strategies.sampling import make_coordinates
from tests.helpers.strategies.warp import make_matrix

CASE_COUNT, SEED = int(os.environ.get("MIGX_FUZZ", 1500)), int(os.environ.get("MIGX_SEED", 0))
INVALID_VALUES = [
    None,
    -1,
    0,
    1.5,
    True,
    "max",
    "",
    np.nan,
    np.inf,
    -np.inf,
    1e30,
    1e-30,
    2**31,
    2**63,
    10**30,
    (),
    [[1]],
    {},
    b"x",
    [1] * 9,
]
MAX_REFERENCE_ELEMENTS = 3000  # larger calls are not compared with the slow reference


class CallGenerator(random.Random):
    def draw_array(self, shape, dtype):
        x = make_random_array(shape, dtype, self.randrange(1000))
        if x.size and x.dtype.kind == "f" and self.random() < 0.1:
            x.flat[self.randrange(x.size)] = np.nan
        order = self.sample(range(x.ndim), x.ndim) if self.random() < 0.3 else list(range(x.ndim))
        x = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order)) if x.ndim else x
        view_kind = self.randrange(12) if x.ndim else -1
        if view_kind == 0:
            return np.repeat(x, 2, -1)[..., ::2]
        if view_kind == 1:
            return np.broadcast_to(x[..., :1], x.shape)
        if view_kind == 2 and x.dtype.kind in "fiu":
            return x.astype(x.dtype.newbyteorder())
        return np.flip(x) if view_kind == 3 else x

    def draw_values(self, count, *values):
        return self.choice(values) if self.random() < 0.4 else [self.choice(values) for _ in range(count)]

    def draw_point_choices(self, t):
        """Coordinates are dyadic, so that `ref` puts them on the same side of each kink."""
        rank, sizes, dtype = t.ndim - 2, [(3, 5), (1, 2)], self.choice(DTYPES[:3])
        points = len(t), self.randrange(4), 3, len(sizes), self.randrange(4)
        return {
            "grid": make_coordinates((len(t), *self.choices([0, 1, 3, 7], k=rank), rank), dtype, 0, -2, 2),
            "padding_mode": self.choice(["zeros", "border", "reflection"]),
            "value": self.draw_array((len(t), 17, 3, t.shape[1]), self.choice(DTYPES[:4])),
            "level_sizes": self.choice([sizes, np.array(sizes)]),
            "locations": make_coordinates((*points, 2), dtype, 0, -1, 2),
            "weights": make_random_array(points, dtype),
        }

    def draw_warp_choices(self, t):
        rng, rank = np.random.default_rng(self.randrange(1000)), max(t.ndim - 2, 2)
        return {
            "matrix": make_matrix(rng, rank, self.random() < 0.3),
            "coordinates": rng.normal(4, 9, (rank, *self.choices([0, 1, 3, 7], k=rank))),
            "size": self.draw_values(rank, 0, 1, 5, 9),
            "mode": self.choice(["nearest", "linear", "cubic", "bspline"]),
            "axes": list(range(-rank, 0)),
            "border_mode": self.choice(["constant", "replicate", "reflect", "mirror", "wrap"]),
            "border_value": self.choice([0, 1]),
        }

    def draw_image_choices(self):
        dtype, channel_count = self.choice(["u1", "u1", "f4"]), self.choice([1, 3, 4])
        images = [self.draw_array((*self.choices([2, 9, 20, 37], k=2), channel_count), dtype) for _ in range(2)]
        return {
            "images": self.choice([images, images[0]]),
            "size": self.draw_values(2, 1, 5, 18),
            "crop": (1, 0, 2, 2),
            "fit": self.choice(["letterbox", "center_crop"]),
            "mean": self.random(),
        }

    def draw_detection_choices(self, name, choices):
        count, dtype = len(choices["rois"]), self.choice(["f4", "f8"])
        if name == "paste_masks":
            masks = self.draw_array((count, *self.choices([1, 2, 7], k=2)), self.choice(DTYPES[:3]))
            return {"masks": masks, "boxes": choices["rois"], "size": self.draw_values(2, 0, 1, 9, 37)}
        if name.startswith("ps_"):
            return {"output_size": self.choice([1, (3, 1), (1, 2), (1, 17)])}
        boxes = np.random.default_rng(self.randrange(1000)).uniform([-3, -3, 0, 0, -400], [25] * 4 + [400], (40, 5))
        boxes = boxes.astype(dtype)
        return {"rois": boxes[:count], "boxes": boxes[: 8 * count], "boxes1": boxes[:count], "boxes2": boxes[::-2]}

    def draw_call(self):
        """Return a function and mostly valid keyword arguments for it."""
        names = [name for name in migx.functional.__all__ if name not in ("to_device", "affine_grid")]
        function = getattr(migx, self.choice(names))
        name, choose = function.__name__, self.choice
        is_2d = any(word in name for word in ("multi", "rotated", "ps_", "roi_pool", "paste"))
        rank, count = 2 if is_2d else choose([2, 2, 3] if "roi" in name else [1, 2, 2, 3]), self.randrange(5)
        dtype = choose(DTYPES) if self.random() < 0.3 else DTYPES[0]
        spatial_shape = [choose([1, 2, 5, 9, 20, 37][: 9 - 2 * rank + (rank == 2)]) for _ in range(rank)]
        t = self.draw_array((choose([1, 1, 2, 0]), choose([1, 2, 3, 17]), *spatial_shape), dtype)
        boxes = np.array([[self.uniform(-3, 25) for _ in range(2 * rank)] for _ in range(count)], choose(["f4", "f8"]))
        choices = {
            "t": t,
            "labels": self.draw_array(t.shape, choose(DTYPES[3:])) if "labels" in name else None,
            "levels": [t, t[..., ::2]],
            "rois": boxes.reshape(count, 2 * rank),
            "boxes": self.draw_array((8 * count, 4), choose(["f4", "f8"])),
            "scores": self.draw_array((8 * count,), "f4"),
            "classes": self.draw_array((8 * count,), "?").astype(int),
            "iou_threshold": self.random(),
            "score_threshold": choose([None, 0.0]),
            "max_output": choose([None, 3]),
            "batch_index": np.zeros(count, choose(["i8", "u1"])),
            "indices": np.arange(t.size).reshape(t.shape),
            "output_size": None if "unpool" in name else self.draw_values(rank, 1, 2, 3, 7),
            "spatial_scale": choose([1.0, 0.3]),
            "spatial_scales": [1.0, 0.5],
            "canonical_scale": 150.0,
            "sampling_ratio": choose([0, 1, 2, 5]),
            "mode": choose(["avg", "max", "max_interpolated"] if "roi" in name else ["nearest", "linear", "cubic"]),
            "kernel_size": self.draw_values(rank, 1, 2, 2, 3, 5, 18),
            "stride": self.draw_values(rank, 1, 2, 3),
            "padding": self.draw_values(2 * rank, 0, 1, 2, 9),
            "out_pads": self.draw_values(2 * rank, 0, 1),
            "dilation": self.draw_values(rank, 1, 2),
            "in_dilations": self.draw_values(rank, 1, 2),
            "p": choose([1, 2, 3]),
            "scale_factor": [1, 1, *(choose([0.3, 0.5, 1, 1.4, 2]) for _ in range(rank))],
            "nearest_mode": choose(NEAREST_MODES),
            "coordinate_transformation_mode": choose(COORDINATE_MODES),
        }
        if name == "max_pool_grad":
            del choices["indices"]
        if name.startswith(("grid_sample", "deformable")):
            choices |= self.draw_point_choices(t)
        if name in ("warp", "remap"):
            choices |= self.draw_warp_choices(t)
        if name == "preprocess":
            choices |= self.draw_image_choices()
        if any(word in name for word in ("rotated", "ps_", "paste")):
            choices |= self.draw_detection_choices(name, choices)
        arguments = {}
        for key, parameter in inspect.signature(function).parameters.items():
            if key in choices and (
                parameter.default is parameter.empty or key == "scale_factor" or self.random() < 0.5
            ):
                arguments[key] = choices[key]
            elif parameter.default is False and self.random() < 0.25:
                arguments[key] = True
        if name.endswith("_grad"):
            sizes = {"output_size": choices["output_size"]} if "roi" in name else {}
            arguments["dy"] = t
            with contextlib.suppress(migx.Error):
                forward = getattr(migx, name.removesuffix("_grad"))(
                    **{k: v for k, v in arguments.items() if k != "dy"}, **sizes
                )
                arguments["dy"] = self.draw_array(forward.shape, dtype)
                if name == "max_pool_grad" and self.random() < 0.5:
                    window = {k: v for k, v in arguments.items() if k != "dy"}
                    arguments["indices"] = migx.max_pool(**window, return_indices=True)[1]
        return function, arguments

    def corrupt_argument(self, function, arguments):
        key = self.choice(list(inspect.signature(function).parameters))
        old_value, invalid_value = arguments.get(key), self.choice(INVALID_VALUES)
        if key == "out":
            arguments[key] = self.choice([invalid_value, *(a for a in arguments.values() if isinstance(a, np.ndarray))])
        elif (
            isinstance(old_value, np.ndarray)
            and key in ("rois", "boxes", "boxes1", "scores")
            and old_value.size
            and old_value.dtype.kind == "f"
            and self.random() < 0.5
        ):
            arguments[key] = old_value.copy()
            arguments[key].flat[self.randrange(old_value.size)] = self.choice([np.nan, np.inf, 3e38, -1e20, 1e-40])
        elif isinstance(old_value, np.ndarray) and self.random() < 0.8:
            others = [
                old_value[None],
                old_value[..., 1:],
                old_value[:0],
                old_value.T,
                old_value.ravel(),
                old_value.tolist(),
                np.zeros(old_value.shape, "c8"),
            ]
            arguments[key] = self.choice([*others, self.draw_array(old_value.shape, self.choice(DTYPES))])
        else:
            arguments[key] = (
                [*old_value[:-1], invalid_value]
                if isinstance(old_value, list) and self.random() < 0.5
                else invalid_value
            )


@pytest.fixture(autouse=True)
def small_memory_limit(monkeypatch):
    """Limit memory to 64 MiB, so that huge requests raise on every machine."""
    monkeypatch.setattr("migx.machine.get_memory_bytes", lambda: 64 << 20)


def assert_matches_ref(actual, expected, inputs):
    assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
    sizes = [np.max(np.abs(a), initial=1, where=np.isfinite(a)) for a in (b.astype("f8") for b in (expected, *inputs))]
    tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(actual.dtype.name, 1e-4) * max(sizes)
    if actual.dtype.kind in "iub":
        tolerance = int(actual.itemsize <= 2 and actual.dtype.kind != "b")
    np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), 0, tolerance)


def test_random_calls_match_ref_or_raise(monkeypatch):
    recorded_calls = []
    run_tiled = migx.ops.TiledOperation.run
    monkeypatch.setattr(
        "migx.functional.dispatch.get_cache_entry", lambda key: None
    )  # so that every call reaches `run`
    monkeypatch.setattr(
        migx.ops.TiledOperation, "run", lambda *a, **k: recorded_calls.append(a[:2]) or run_tiled(*a, **k)
    )
    run_nms = migx.ops.Nms.run
    monkeypatch.setattr(migx.ops.Nms, "run", lambda *a: recorded_calls.append(a) or run_nms(*a))
    rejected_count = compared_count = 0
    for case_index in range(CASE_COUNT):
        generator = CallGenerator(f"{SEED} {case_index}")
        function, arguments = generator.draw_call()
        for _ in range(generator.choice([0, 0, 1, 2])):
            generator.corrupt_argument(function, arguments)
        try:
            results = as_tuple(function(**arguments))[: 1 if function is migx.preprocess else None]
            op, inputs = recorded_calls.pop()
            if max(array.size for array in (*results, *inputs)) <= MAX_REFERENCE_ELEMENTS:
                compared_count += 1
                for actual, expected in zip(results, as_tuple(migx.get_target("ref").kernel(op)(inputs)), strict=True):
                    if op.name.endswith("_grad") and getattr(op, "mode", "") == "max_interpolated":
                        # On a constant map, rounding decides which sample is the maximum, but not the gradient's sum.
                        actual, expected = (
                            a.astype("f8").sum(tuple(range(2, a.ndim))).astype(a.dtype) for a in (actual, expected)
                        )
                    if op.name == "resize_argmax":  # rounding decides between scores that are nearly equal
                        resized = migx.get_target("ref").kernel(op.resize)(inputs)
                        actual, expected = (
                            np.take_along_axis(resized, np.expand_dims(a, op.axis), op.axis) for a in (actual, expected)
                        )
                    if op.name == "preprocess":  # uint8 is resized in fixed point, within 0.6 levels
                        np.testing.assert_allclose(actual, expected, 1e-4, 0.6 * np.max(np.abs(op.scale)) + 1e-4)
                        continue
                    if op.name == "resize_labels":
                        np.testing.assert_array_equal(actual, expected)
                    assert_matches_ref(actual, expected, inputs[:1])
        except migx.Error:
            rejected_count += 1
        except BaseException as error:
            summary = {
                key: (a.dtype.name, a.shape, a.strides) if hasattr(a, "strides") else a for key, a in arguments.items()
            }
            error.add_note(f"call {case_index}: {function.__name__}({summary})")
            raise
        recorded_calls.clear()
    print(f"{CASE_COUNT} calls: {rejected_count} rejected, {compared_count} compared with ref")
    assert min(rejected_count, compared_count) > CASE_COUNT / 5


def iterate_entries(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from iterate_entries(data[key])


def test_corrupted_saved_programs_run_or_raise(tmp_path):
    text, generator, accepted_count = (ROOT / "tests" / "saved" / "version1.json").read_text(), CallGenerator(SEED), 0
    replacements = [value for value in INVALID_VALUES if not isinstance(value, bytes)] + [
        1,
        2,
        3,
        7,
        "float16",
        [2, 2],
        [0],
    ]
    for _ in range(CASE_COUNT // 10):
        data = json.loads(text)
        del data["instructions"][-2:], data["returns"][-1]  # ONNX Runtime parses these instructions' models
        container, key = generator.choice(list(iterate_entries(data)))
        if generator.random() < 0.15:
            del container[key]
        else:
            container[key] = generator.choice(replacements)
        (tmp_path / "edited.json").write_text(json.dumps(data))
        with contextlib.suppress(migx.Error):
            program = migx.load(tmp_path / "edited.json")
            shapes = program.get_parameter_shapes()
            if all(not shape.dynamic and shape.nbytes < 1 << 20 for shape in shapes.values()):
                feeds = {name: np.ones(shape.lens, shape.dtype) for name, shape in shapes.items()}
                accepted_count += all(program.run(feeds) is not None for _ in range(2))
    assert accepted_count > CASE_COUNT // 200


def test_random_onnx_nodes_run_or_raise():
    generator, x, accepted_count = CallGenerator(SEED), make_random_array((1, 2, 6, 7)), 0
    integers = [np.array(values) for values in ([1], [0, -1], [2, 3], [1, 2, 9, 4], 0)]
    inputs = [x, x, None, np.float32([1, 1, 2, 0.5]), np.float32([[0, 0, 3, 4]]), x[0, :, :, :4], *integers]
    values = [
        0,
        1,
        -1,
        2,
        7,
        2**40,
        0.5,
        np.nan,
        "",
        "max",
        "linear",
        "SAME_UPPER",
        [1],
        [2, 2],
        [0, -3],
        [1] * 4,
        [0.5],
        ["a"],
    ]
    for _ in range(CASE_COUNT):
        op_type = generator.choice([name for name in migx.onnx.node.PARSERS if "." not in name])
        opset = generator.choice([7, 10, 11, 13, 19, 22])
        schema = onnx.defs.get_schema(op_type, 22)
        attributes = {name: generator.choice(values) for name in schema.attributes if generator.random() < 0.3}
        attributes = ({"kernel_shape": [2, 2]} if "kernel_shape" in schema.attributes else {}) | attributes
        count = (
            generator.randint(schema.min_input, min(schema.max_input, 5))
            if generator.random() < 0.9
            else generator.randrange(4)
        )
        model, feeds = make_single_node_model(op_type, [x, *generator.choices(inputs, k=4)][:count], attributes, opset)
        for name in [name for name in list(feeds)[1:] if generator.random() < 0.5]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        with contextlib.suppress(migx.Error):
            accepted_count += bool(migx.parse_onnx(model).run(feeds))
    assert accepted_count > CASE_COUNT // 10
