"""Assertions that compare results with the reference, across devices and with plans."""

import numpy as np

import migx
from tests.helpers.arrays import BFLOAT16, as_tuple

DEVICES = [
    migx.Device(tiles=1),
    migx.Device(tiles=3, tile_bytes=4096, threads=2),
    migx.Device(tiles=1472, tile_bytes=624 * 1024),
]


def run_reference(op, *args):
    return migx.get_target("ref").kernel(op)(args)


def assert_close(actual, expected, scale=1.0):
    """Compare within the documented tolerances, for inputs of magnitude `scale`."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    relative_tolerance = {"float16": 2**-10, "bfloat16": 2**-7}.get(expected.dtype.name, 0)
    tolerance = 1e-12 if expected.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), relative_tolerance, tolerance * scale
    )


def assert_rounded(actual, exact, dtype):
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    np.testing.assert_allclose(actual, np.clip(exact, np.iinfo(dtype).min, np.iinfo(dtype).max), rtol=0, atol=0.6)


def assert_same_bits(actual, expected):
    for actual_array, expected_array in zip(as_tuple(actual), as_tuple(expected), strict=True):
        np.testing.assert_array_equal(
            actual_array.view(f"u{actual_array.itemsize}"),
            expected_array.view(f"u{expected_array.itemsize}"),
            strict=True,
        )


def assert_same_on_every_device(op, *args):
    expected = op.run(args)
    for device in DEVICES:
        with device:
            assert_same_bits(op.run(args), expected)


def assert_plan_valid(op, args, device, row_operand=None):
    """Assert that each vertex reads only its input box, and writes only its output box and its scratch memory.

    `row_operand` is "input" or "output": the operand whose first axis `plan.row_order` permutes.
    """
    plan = op.plan(args, device)
    arrays, launch = op.get_or_create_launch(args, device)
    kernel_plan, expected_outputs = launch.get_plan_for_values(arrays), as_tuple(launch.run(arrays))
    write_counts = np.zeros(expected_outputs[0].shape, int)

    def resolve_row_order(box, operand):
        return (plan.row_order[box[0]], *box[1:]) if row_operand == operand else box

    for index, vertex in enumerate(plan.vertices):
        input_box = resolve_row_order(vertex.input_box, "input")
        output_box = resolve_row_order(vertex.output_box, "output")
        masked_input = np.full_like(arrays[0], np.nan if arrays[0].dtype.kind not in "iub" else 77)
        masked_input[input_box] = arrays[0][input_box]
        results = [np.full_like(expected, 99) for expected in expected_outputs]
        memory = np.full(vertex.scratch_bytes + 4096 + 64, 255, np.uint8)
        scratch = memory[-memory.ctypes.data % 64 :]
        tensors = [masked_input, *arrays[1:], *results]
        launch.run_vertex(kernel_plan, index, tensors, [()] * len(tensors), scratch)
        assert (scratch[vertex.scratch_bytes :] == 255).all(), f"vertex {index} wrote past its scratch"
        for result, expected in zip(results, expected_outputs, strict=True):
            assert_same_bits(result[output_box], expected[output_box])
            result[output_box] = 99
            assert (result == result.dtype.type(99)).all(), f"vertex {index} wrote outside its output box"
        write_counts[output_box] += 1
        assert 0 <= vertex.tile < device.tiles
    assert (write_counts == 1).all()


def assert_adjoint(forward, x, backward, dy):
    """Assert that <forward, dy> equals <x, backward>, where `forward` is f(x) and `backward` is its gradient."""
    output_product, input_product = (forward * dy).sum(), (x * backward).sum()
    assert abs(output_product - input_product) <= 1e-11 * (1 + np.abs(forward * dy).sum())


def run_on_cpu(op, *args):
    return op.run(args)


def assert_pooling_matches_ref(op, x, run=run_on_cpu):
    actual, expected = run(op, x), run_reference(op, x)
    if op.mode == "max":
        for actual_array, expected_array in zip(as_tuple(actual), as_tuple(expected), strict=True):
            np.testing.assert_array_equal(
                actual_array.astype("f4") if actual_array.dtype == BFLOAT16 else actual_array,
                expected_array,
                strict=actual_array.dtype != BFLOAT16,
            )
    elif x.dtype.kind in "iu":
        assert_rounded(actual, np.nan_to_num(run_reference(op, x.astype("f8"))), x.dtype)
    else:
        assert_close(
            actual, expected, max(1, np.nanmax(np.abs(expected.astype("f8")), initial=1, where=np.isfinite(expected)))
        )


def assert_resize_matches_ref(op, x, run=run_on_cpu):
    if op.mode == "nearest":
        assert_same_bits(run(op, x), run_reference(op, x))
    elif x.dtype.kind in "iu":
        assert_rounded(run(op, x), np.nan_to_num(run_reference(op, x.astype("f8"))), x.dtype)
    else:
        assert_close(run(op, x), run_reference(op, x), 4)


def capture_outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error), str(error)
