"""Without a GPU, these tests run the kernels in Triton's interpreter, on CPU tensors."""

import pytest

from tests.helpers.environment import import_optional


@pytest.fixture(autouse=True)
def gpu_environment(monkeypatch):
    """Make the functions take the interpreter's tensors for a GPU's."""
    gpu = import_optional("tests.helpers.gpu")
    if gpu.DEVICE_TYPE == "cpu":
        monkeypatch.setattr("migx.functional.dispatch.is_gpu_tensor", gpu.torch.is_tensor)
