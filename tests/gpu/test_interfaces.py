"""GPU tensors through the functions, `migx.torch` and programs."""

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_close
from tests.helpers.environment import import_optional, run_python
from tests.helpers.gpu import DEVICE_TYPE, download, to_gpu, torch

X = make_random_array((2, 3, 6, 7))
requires_gpu = pytest.mark.skipif(DEVICE_TYPE == "cpu", reason="it needs a GPU")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: migx.interpolate(x, size=(9, 4), mode="linear"),
        lambda x: migx.interpolate(x[:, :, ::2, 1:], 2),
        lambda x: migx.average_pool(x, 3, padding=1),
        lambda x: migx.average_pool_grad(x, x, 3, padding=1),
        lambda x: migx.adaptive_max_pool(x, 2),
    ],
)
def test_functions_take_and_return_tensors(call):
    for _ in range(2):  # the second call is cached
        result = call(to_gpu(X))
        assert result.device.type == DEVICE_TYPE
        assert_close(download(result), call(X), 4)


def test_out_receives_the_result():
    out = to_gpu(np.zeros((2, 3, 3, 3), "f4"))
    assert migx.max_pool(to_gpu(X), 2, 2, out=out) is out
    assert_close(download(out), migx.max_pool(X, 2, 2))
    with pytest.raises(migx.ArgumentError, match=r"out: expected .*\(2, 3, 5, 6\)"):
        migx.max_pool(to_gpu(X), 2, out=out)


def test_invalid_calls_get_the_errors_of_the_cpu():
    with pytest.raises(migx.ShapeError, match="dy"):
        migx.average_pool_grad(to_gpu(X), to_gpu(X), 3)
    with pytest.raises(migx.ProgramError, match=r"lpnorm.* has no GPU kernel"):
        migx.lp_pool(to_gpu(X), 2)


def build_program():
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("float32", ("N", 3, 6, 7)))
    size = module.add_parameter("size", migx.Shape("int64", (2,)))
    y = migx.interpolate(migx.average_pool(x, 2) * 2 + 1, size=size, mode="linear")
    with migx.Device(threads=1) as device:
        norms = migx.lp_pool(migx.to_device(y, device), 2)
    module.add_return([y, norms, x])
    return program


@pytest.mark.parametrize("convert", [to_gpu, np.asarray])
def test_program_matches_the_cpu_and_runs_placed_instructions_there(convert):
    program, x = build_program(), convert(X)
    expected = program.run({"x": X, "size": [8, 5]})
    program.compile("gpu")
    results = program.run({"x": x, "size": [8, 5]})
    assert [type(result) for result in results] == [torch.Tensor, np.ndarray, torch.Tensor]
    for actual, array in zip(results, expected, strict=True):
        assert_close(download(actual), array, 10)
    results[2].zero_()
    assert_close(download(x), X)


def test_feeds_are_validated():
    program = build_program()
    program.compile("gpu")
    with pytest.raises(migx.ShapeError, match="parameter 'x'"):
        program.run({"x": to_gpu(X[:, :2]), "size": [8, 5]})
    with pytest.raises(migx.DTypeError, match="parameter 'x'"):
        program.run({"x": to_gpu(X).double(), "size": [8, 5]})


def test_an_operator_without_a_kernel_is_named_at_compile_time():
    program = migx.Program()
    migx.interpolate_labels(program.get_main_module().add_parameter("x", migx.Shape("int32", (4, 4))), (8, 8))
    with pytest.raises(migx.ProgramError, match=r"resize_labels.* has no GPU kernel"):
        program.compile("gpu")


def test_the_target_names_its_extra_without_triton():
    code = """
        sys.modules["triton"] = None
        try:
            migx.get_target("gpu")
        except migx.MissingDependencyError as error:
            print(error)
    """
    assert "[gpu]" in run_python(code)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_custom_operators_run_on_the_gpu(memory_format, monkeypatch):
    migx_torch = import_optional("migx.torch")

    def run_with_gradient(x):
        y = migx_torch.average_pool(migx_torch.interpolate(x.requires_grad_(), 1.5, "cubic"), 2)
        return y.detach(), *torch.autograd.grad(y, x, y.detach())

    expected = run_with_gradient(torch.from_numpy(X).contiguous(memory_format=memory_format))
    monkeypatch.setattr("migx.torch.operators.execution.is_gpu_tensor", torch.is_tensor)
    monkeypatch.setattr("migx.torch.operators.execution.get_cache_entry", None)  # the CPU's path would call it
    actual = run_with_gradient(to_gpu(X).contiguous(memory_format=memory_format))
    torch.testing.assert_close(actual, expected, check_device=False, check_stride=True)


def test_custom_operators_reject_tensors_on_two_devices():
    migx_torch = import_optional("migx.torch")
    with (
        torch._subclasses.FakeTensorMode(),
        pytest.raises(migx.ArgumentError, match="input 1: expected a tensor on cpu"),
    ):
        migx_torch.grid_sample(torch.empty(1, 1, 4, 4), torch.empty(1, 2, 2, 2, device="cuda"))


@requires_gpu
def test_a_call_can_be_captured_in_a_cuda_graph():
    x, graph = to_gpu(X), torch.cuda.CUDAGraph()
    migx.interpolate(x, 2, "linear")
    with torch.cuda.graph(graph):
        y = migx.interpolate(x, 2, "linear")
    migx.empty_cache()
    x.neg_()
    graph.replay()
    assert_close(download(y), migx.interpolate(-X, 2, "linear"), 4)


@requires_gpu
def test_offsets_exceed_31_bits():
    x = torch.zeros((3, 1, 1 << 15, 1 << 15), dtype=torch.float16, device=DEVICE_TYPE)
    x[2, 0, -1, -1] = 8
    assert migx.average_pool(x, 2, 2)[2, 0, -1, -1].item() == 2
