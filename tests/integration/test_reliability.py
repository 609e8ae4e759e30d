"""Pickling, interrupts, huge tensors, limits and leaks."""

import functools
import os
import pickle

import numpy as np
import pytest

import migx
from migx.machine import get_memory_bytes
from tests.helpers.environment import ROOT, run_python

# Thread stacks count toward RLIMIT_DATA.
run_with_two_threads = functools.partial(run_python, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")


def test_every_operator_and_a_compiled_program_pickle():
    program = migx.load(ROOT / "tests" / "saved" / "version1.json")
    ops = [item.op for item in program.get_main_module() if isinstance(item.op, migx.Operation)]
    assert pickle.loads(pickle.dumps(ops)) == ops
    program.compile(migx.get_target("cpu", migx.Device(tiles=3)))
    assert str(pickle.loads(pickle.dumps(program)).get_compiled_module()) == str(program.get_compiled_module())


def test_keyboard_interrupt_stops_a_program_and_leaves_it_usable():
    run_with_two_threads("""
        import signal, threading
        program, trace = migx.Program(), []
        y = program.get_main_module().add_parameter("x", migx.Shape("float32", (1, 64, "H", 500)))
        for _ in range(5000):
            y = migx.max_pool(y, 3, padding=1)
        program.compile()

        def watch(*_):
            trace.append(None)
            if len(trace) == 3:
                threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            program.run({"x": np.ones((1, 64, 500, 500), np.float32)}, watch=watch)
        except KeyboardInterrupt:
            pass
        assert 3 <= len(trace) < 5000
        assert program.run({"x": np.ones((1, 64, 1, 500), np.float32)})[0].min() == 1
    """)


@pytest.mark.skipif(get_memory_bytes() < 3 << 30, reason="requires over 2 GiB of address space")
def test_tensor_of_more_than_2_to_the_31_elements():
    x = np.zeros((1, 2, 1 << 15, (1 << 15) + 64), np.uint8)
    x[0, 1, -3, -5] = 9
    values, indices = migx.max_pool(x, 64, 64, return_indices=True)
    assert (values.sum(), indices[0, 1, -1, -1]) == (9, x.size - 2 * x.shape[3] - 5)
    assert indices[0, 1, -1, -1] > 1 << 31
    assert migx.adaptive_max_pool(x, 1).ravel().tolist() == [0, 9]
    corners = migx.interpolate(x[..., :-2, :-4], size=2, coordinate_transformation_mode="align_corners")
    assert corners.ravel().tolist() == [0] * 7 + [9]


ONES_EXPRESSION = "np.ones((1, 1, 4, 4), np.float32)"
RESOURCE_LIMITS = """import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("migx.interpolate(np.ones((1,) * 9))", "at most 8 axes"),
        (f"migx.roi_align({ONES_EXPRESSION}, [[0, 0, 1, 1]], [0], 2, 1.0, 1025)", "at most 1024"),
        (f"migx.interpolate({ONES_EXPRESSION}, size=1 << 24)", "would need"),
        (f"migx.max_pool({ONES_EXPRESSION}, 1, padding=1 << 24)", "would need"),
        (f"migx.roi_align({ONES_EXPRESSION}, [[0, 0, 1, 1]], [0], 1 << 20, 1.0)", "would need"),
        ("print('[' * 10**6, file=open(PATH, 'w'), flush=True); migx.load(PATH)", "nested deeper than 64"),
    ],
)
def test_exceeding_a_limit_raises(call, message, tmp_path):
    """The process is limited to 1 GiB of memory and 30 seconds of CPU time."""
    code = f"""
        PATH = {str(tmp_path / "deep.json")!r}
        try:
            {call}
        except migx.Error as error:
            print(error)
    """
    assert message in run_with_two_threads(RESOURCE_LIMITS, code)


def test_cost_is_bounded_by_input_and_output_size():
    run_with_two_threads(
        RESOURCE_LIMITS
        + f"""
assert migx.interpolate(np.ones((2,) * 8), [2] * 8, "linear").shape == (4,) * 8
assert migx.roi_align({ONES_EXPRESSION}, [[0, 0, 4, 4]], [0], 2, 1.0, 1024).min() > 0.7
assert migx.roi_align({ONES_EXPRESSION}, [[-1e9, -1e9, 1e9, 1e9]], [0], 7, 1.0).max() < 1e-9
assert migx.max_pool({ONES_EXPRESSION}, 10**9, 10**9, 10**9 - 2).max() == 1
assert migx.average_pool(np.ones((1, 1, 2000, 2000), np.float32), 1001).min() > 0.999
"""
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="requires /proc")
def test_memory_is_bounded_over_100_000_calls_of_changing_shapes():
    run_with_two_threads(
        """
        x, rng, resident = np.ones((1, 3, 70, 70), np.float32), np.random.default_rng(0), []
        boxes = rng.uniform(0, 40, (70, 4))
        for iteration, (h, w, n) in enumerate(rng.integers(8, 70, (25_000, 3)).tolist()):
            view = x[:, :, :h, :w]
            migx.max_pool(view, 2 + n % 5)
            migx.interpolate(view, size=n, mode="linear")
            migx.roi_align(view, boxes[:n], [0] * n, 2, 1.0)
            migx.nms(boxes[:n], boxes[:n, 0], 0.5)
            if iteration % 2500 == 2499:
                resident.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        assert max(resident[5:]) - max(resident[:5]) < 4 << 20, resident
        """,
        timeout=600,
    )


def test_masked_elements_are_rejected_inside_lists():
    plane = np.ma.masked_less(np.arange(16.0).reshape(4, 4), 3)
    with pytest.raises(migx.DTypeError, match="masked elements"):
        migx.max_pool([[plane.filled(), plane]], 2)
