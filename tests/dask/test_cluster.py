"""Runs on a local Dask cluster."""

import os
import signal
import subprocess
import sys
import time

import pytest

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_same_bits
from tests.helpers.environment import ROOT, import_optional

da = import_optional("dask.array")
distributed = import_optional("distributed")
zarr = import_optional("zarr")


@pytest.fixture
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


def test_computation_survives_worker_termination(client):
    x = make_random_array((1, 2, 120, 120))
    slow_array = da.from_array(x, (1, 1, 30, 30)).map_blocks(lambda block: time.sleep(0.1) or block, dtype=x.dtype)
    future = client.compute(migx.dask.max_pool(migx.dask.interpolate(slow_array, 0.7, "cubic"), 3, 2))
    address, worker_pid = next(iter(client.run(os.getpid).items()))
    for _ in range(3000):
        if len(client.has_what().get(address, ())) >= 2:
            break
        time.sleep(0.01)
    assert not future.done()
    os.kill(worker_pid, signal.SIGKILL)
    assert_same_bits(future.result(timeout=120), migx.max_pool(migx.interpolate(x, 0.7, "cubic"), 3, 2))
    assert worker_pid not in client.run(os.getpid).values()


@pytest.mark.parametrize("uses_cluster", [False, True])
def test_pyramid_example(uses_cluster, request, tmp_path):
    image = make_random_array((301, 450, 3), "u1")
    zarr.create_array(tmp_path / "image", data=image, chunks=(64, 64, 3))
    cluster = ["--scheduler", request.getfixturevalue("client").scheduler.address] if uses_cluster else []
    command = [ROOT / "examples" / "pyramid.py", tmp_path / "image", tmp_path / "levels", "--smallest", "120"]
    assert (
        "100%"
        in subprocess.run([sys.executable, *command, *cluster], check=True, capture_output=True, text=True).stdout
    )
    levels = zarr.open_group(tmp_path / "levels")
    for name, size in (("1", (151, 225)), ("2", (76, 113))):
        image = migx.interpolate(image, size=size, axes=(0, 1), mode="linear", antialias=True)
        assert_same_bits(levels[name][:], image)
    assert len(levels) == 2
