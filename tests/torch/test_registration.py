"""Enabling and disabling the overrides."""

import os
import subprocess
import sys

import pytest

import migx
from tests.helpers.environment import ROOT, import_optional, run_python
from tests.helpers.torch_calls import make_tensor

torch = import_optional("torch")
F = torch.nn.functional


def test_enable_and_disable_are_safe_while_other_threads_call():
    import_optional("torchvision")
    code = """
        import concurrent.futures, torch, torchvision, migx.torch
        F, x, rois = torch.nn.functional, torch.rand(1, 16, 32, 32), torch.tensor([[0, 1.0, 1, 9, 9]])
        def compute():
            return torchvision.ops.roi_align(F.avg_pool2d(F.max_pool2d(x, 2), 2), rois, 4)
        expected = compute()
        def run(index):
            for _ in range(200):
                if index == 0:
                    migx.torch.enable()
                    migx.torch.disable()
                with migx.torch.enabled() if index == 1 else torch.inference_mode(index == 2):
                    torch.testing.assert_close(compute(), expected)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(run, range(4)))
    """
    run_python(code)


def test_migx_stays_enabled_until_the_last_block_ends():
    first, second = migx.torch.enabled(), migx.torch.enabled()
    counts = []
    for step in (
        first.__enter__,
        second.__enter__,
        lambda: first.__exit__(*[None] * 3),
        lambda: second.__exit__(*[None] * 3),
    ):
        step()
        migx.torch.report(reset=True)
        torch.nn.functional.avg_pool2d(torch.ones(1, 8, 32, 32), 2)
        counts.append(len(migx.torch.report()))
    assert counts == [1, 1, 1, 0]


def test_enabled_blocks_nest():
    with migx.torch.enabled():
        with migx.torch.enabled():
            pass
        migx.torch.report(reset=True)
        F.avg_pool2d(make_tensor(), 2)
    F.avg_pool2d(make_tensor(), 2)
    assert migx.torch.report() == {("avg_pool2d", "taken"): 1}


WORKER_SCRIPT = """
import sys
import torch

class Reports(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        import migx.torch

        torch.nn.functional.avg_pool2d(torch.ones(1, 8, 32, 32), 2)
        return len(migx.torch.report()), migx.current_device().threads

if __name__ == "__main__":
    import migx.torch

    loader = torch.utils.data.DataLoader(Reports(), None, num_workers=1, multiprocessing_context=sys.argv[1])
    with migx.torch.enabled():
        print(*loader)
    print(*loader)
"""


@pytest.mark.parametrize("start_method", ["forkserver", "fork"])
def test_data_loader_workers_inherit_the_state_and_use_one_thread(start_method, tmp_path):
    (tmp_path / "train.py").write_text(WORKER_SCRIPT)
    command = [sys.executable, tmp_path / "train.py", start_method]
    output = subprocess.check_output(command, text=True, timeout=120, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert output.splitlines() == ["[1, 1]", "[0, 1]"]
