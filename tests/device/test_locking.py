"""A KeyboardInterrupt leaves no lock held."""

from tests.helpers.environment import import_optional, run_python

INTERRUPT_REPEATEDLY = """
import faulthandler, itertools, random, signal, threading
def interrupt_repeatedly(call, count):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    faulthandler.dump_traceback_later(100, exit=True)
    for _ in range(count):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            for _ in range(1000):
                call()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            pass
    thread = threading.Thread(target=call)  # blocks if the main thread still holds a lock
    thread.start()
    thread.join()
"""


def test_interrupt_does_not_leave_the_launch_cache_locked():
    code = """
        x, sizes = np.ones(4, np.float32), itertools.cycle(range(1, 1500))
        interrupt_repeatedly(lambda: migx.interpolate(x, size=[next(sizes)]), 5000)
        cache = migx.device.launch_cache
        assert cache._table_bytes == sum(launch.table_bytes for launch in cache._entries.values())
    """
    run_python(INTERRUPT_REPEATEDLY, code)


def test_interrupt_leaves_pytorch_registration_consistent():
    import_optional("torch")
    code = """
        import torch, migx.torch
        x = torch.rand(1, 16, 64, 64)
        def call():
            with migx.torch.enabled():
                return torch.nn.functional.interpolate(x, scale_factor=2)
        call()
        interrupt_repeatedly(call, 2000)
        migx.torch.report(reset=True)
        call()
        assert migx.torch.report() == {("upsample_nearest2d", "taken"): 1}
        migx.torch.disable()
        assert "migx" not in torch._C._dispatch_dump("aten::upsample_nearest2d")
    """
    run_python(INTERRUPT_REPEATEDLY, code)
