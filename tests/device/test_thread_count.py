"""The default thread count. Each case runs in a new process."""

import os

import pytest

from migx import machine
from tests.helpers.environment import import_optional, run_python

CORE_COUNT = min(len(os.sched_getaffinity(0)), machine.read_cpu_quota() or 1024)
needs_two_cores = pytest.mark.skipif(CORE_COUNT < 2, reason="requires two cores")
PREAMBLE = """
def count_started_threads():
    before = len(os.listdir("/proc/self/task"))
    migx.max_pool(np.ones((8, 64, 128, 128), np.float32), 3)
    return len(os.listdir("/proc/self/task")) - before
def get_thread_count():
    return migx.current_device().threads
"""


def run_with_default_threads(code, **environment):
    return run_python(PREAMBLE, code, **{"OMP_NUM_THREADS": None} | environment).split()


@needs_two_cores
@pytest.mark.parametrize("variable", [{}, {"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_openmp_binding_keeps_every_core(variable):
    counts = run_with_default_threads("print(get_thread_count(), count_started_threads() > 0)", **variable)
    assert counts == [str(CORE_COUNT), "True"]


@needs_two_cores
def test_threadpoolctl_limits_the_threads_while_it_is_active():
    code = """
        import threadpoolctl
        with threadpoolctl.threadpool_limits(1):
            print(count_started_threads())
        print(count_started_threads() > 0)
    """
    assert run_with_default_threads(code) == ["0", "True"]


@needs_two_cores
def test_pytorch_thread_limit_applies_in_every_thread():
    import_optional("torch")
    code = """
        import concurrent.futures, torch
        for count in (1, 2):
            torch.set_num_threads(count)
            print(get_thread_count(), concurrent.futures.ThreadPoolExecutor().submit(get_thread_count).result())
    """
    assert run_with_default_threads(code) == ["1", "1", "2", "2"]


@needs_two_cores
def test_affinity_is_read_again():
    code = """
        cores = os.sched_getaffinity(0)
        count_started_threads()
        if not os.fork():
            os.sched_setaffinity(0, [min(cores)])
            print(count_started_threads(), get_thread_count())
            os.sched_setaffinity(0, cores)
            print(get_thread_count(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_with_default_threads(code) == ["0", "1", str(CORE_COUNT)]


@needs_two_cores
def test_new_affinity_overrides_the_binding():
    code = f"os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}]); print(get_thread_count())"
    assert run_with_default_threads(code, OMP_PROC_BIND="true") == ["1"]


def test_omp_thread_limit_applies():
    assert run_with_default_threads("print(get_thread_count())", OMP_THREAD_LIMIT="1") == ["1"]


@needs_two_cores
def test_active_device_applies_to_pytorch_calls():
    import_optional("torch")
    code = """
        import torch, migx.torch
        x = torch.from_numpy(np.ones((8, 64, 128, 128), np.float32))
        before = len(os.listdir("/proc/self/task"))
        with migx.torch.enabled(), migx.Device(threads=1):
            torch.nn.functional.avg_pool2d(x, 3)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_with_default_threads(code) == ["0"]
