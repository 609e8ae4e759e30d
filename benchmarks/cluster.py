"""migx.dask on a local cluster of two workers, limited to 1 GiB each, beside dask-image and Dask's own coarsen."""

import argparse
import contextlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import dask.array as da
import numpy as np
import psutil
import zarr
from dask_image.ndinterp import affine_transform
from distributed import Client, LocalCluster, wait
from scipy.spatial.transform import Rotation

import migx.dask

CHUNK = 128


def measure_seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextlib.contextmanager
def start_cluster() -> Iterator[tuple[Client, list[int]]]:
    """Yield a client of new workers, and samples of their maximum resident bytes."""
    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "1GiB", "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", silence_logs=40, **options) as local, Client(local) as client:
        workers, samples, done = [psutil.Process(w.pid) for w in local.workers.values()], [], threading.Event()

        def sample_memory() -> None:
            while not done.wait(0.02):
                with contextlib.suppress(psutil.NoSuchProcess):
                    samples.append(max(worker.memory_info().rss for worker in workers))

        threading.Thread(target=sample_memory, daemon=True).start()
        yield client, samples
        done.set()


def store_zarr(array: da.Array, directory: str) -> None:
    """Store `array` without compression or a check for empty chunks, as both take longer than the resizing."""
    options = {"compressors": None, "config": {"write_empty_chunks": True}}
    store_array = zarr.create_array(directory, shape=array.shape, chunks=array.chunksize, dtype=array.dtype, **options)
    da.store(array, store_array, lock=False)


def resize_with_migx(volume: da.Array, size: tuple[int, ...]) -> da.Array:
    return migx.dask.interpolate(volume, size=size, mode="linear")


def resize_with_dask_image(volume: da.Array, size: tuple[int, ...]) -> da.Array:
    steps = np.divide(volume.shape, size)
    options = {"output_shape": size, "output_chunks": (CHUNK,) * 3, "order": 1, "mode": "nearest"}
    return affine_transform(volume, np.diag(steps), offset=(steps - 1) / 2, **options)


def resize_with_cropping_alone(volume: da.Array, size: tuple[int, ...]) -> da.Array:
    """Crop each chunk, to measure the time that Dask needs to read the volume and write a result of `size`."""
    chunks = [tuple(round(n * size[0] / volume.shape[0]) for n in lengths) for lengths in volume.chunks]
    return volume.map_blocks(
        lambda block, block_info: block[tuple(map(slice, block_info[None]["chunk-shape"]))].copy(),
        chunks=chunks,
        meta=volume._meta,
    )


def create_rotation(shape: tuple[int, ...]) -> np.ndarray:
    """Return the matrix of a rotation by 20 degrees about an oblique axis through the center."""
    matrix, center = (
        Rotation.from_rotvec(np.radians(20) * np.array([2, 1, 2]) / 3).as_matrix(),
        np.subtract(shape, 1) / 2,
    )
    return np.column_stack([matrix, center - matrix @ center])


def rotate_with_migx(volume: da.Array, size: tuple[int, ...]) -> da.Array:
    return migx.dask.warp(volume, create_rotation(volume.shape), size)


def rotate_with_dask_image(volume: da.Array, size: tuple[int, ...]) -> da.Array:
    matrix = create_rotation(volume.shape)
    return affine_transform(volume, matrix[:, :3], matrix[:, 3], size, order=1, output_chunks=(CHUNK,) * 3)


def benchmark_volume(
    title: str, gibibytes: float, dtype: str, scale: float, methods: list[Callable[..., da.Array]]
) -> None:
    side = round((gibibytes * 2**30 / np.dtype(dtype).itemsize) ** (1 / 3))
    with tempfile.TemporaryDirectory() as directory:
        store_zarr(
            da.random.default_rng(0).integers(0, 255, (side,) * 3, np.uint8, chunks=CHUNK).astype(dtype),
            f"{directory}/in",
        )
        for method in methods:
            with start_cluster() as (_, samples), tempfile.TemporaryDirectory() as out:
                corner = da.from_zarr(f"{directory}/in")[: 2 * CHUNK, : 2 * CHUNK, : 2 * CHUNK]
                store_zarr(
                    method(corner, (2 * CHUNK - 1,) * 3), f"{out}/warm-up"
                )  # so that the workers' imports are not timed
                os.sync()  # nor the writing of the input
                start = time.perf_counter()
                store_zarr(method(da.from_zarr(f"{directory}/in"), (round(side * scale),) * 3), f"{out}/result")
                figures = f"{time.perf_counter() - start:.1f} s | {max(samples) / 2**20:.0f} MiB"
            name = method.__name__.partition("_with_")[2].replace("dask_", "dask-").replace("_", " ")
            print(
                f"| {title} of a {gibibytes:g} GiB Zarr volume of {dtype} | {name} | {figures} |",
                flush=True,
            )


def benchmark_mean() -> None:
    with start_cluster() as (client, _):
        volume = da.random.default_rng(0).random((1, 1, 512, 512, 512), np.float32, chunks=256).persist()
        wait(volume)
        methods = {
            "migx": lambda: migx.dask.average_pool(volume, 2, 2),
            "coarsen": lambda: da.coarsen(np.mean, volume, dict.fromkeys((2, 3, 4), 2)),
        }
        for name, method in methods.items():
            times = []
            for _ in range(7):
                times.append(measure_seconds(lambda method=method: wait(method().persist())))
                while sum(map(len, client.has_what().values())) > volume.npartitions:  # or the result would be reused
                    time.sleep(0.05)
            print(f"| 2x2x2 mean of 0.5 GiB in the workers' memory | {name} | {np.median(times):.3f} s | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, default=4)
    parser.add_argument("--scale", type=float, default=0.75)
    parser.add_argument("--dtype", default="uint16")
    parser.add_argument("--only", default="", help="a regular expression that selects resize or rotation")
    args = parser.parse_args()
    print("| Workload | Library | Time | A worker's peak |\n|---|---|--:|--:|")
    resizers = [resize_with_migx, resize_with_dask_image, resize_with_cropping_alone]
    for title, scale, methods in [
        (f"Linear resize by {args.scale}", args.scale, resizers),
        ("Linear rotation", 1, [rotate_with_migx, rotate_with_dask_image]),
    ]:
        if re.search(args.only, title):
            benchmark_volume(title, args.gibibytes / 10, args.dtype, scale, methods[:1])
            benchmark_volume(title, args.gibibytes, args.dtype, scale, methods)
    if args.only:
        return
    benchmark_mean()
    image = da.zeros((100 * 512, 100 * 512), chunks=512)
    graph_seconds = max(
        measure_seconds(lambda s=s: migx.dask.interpolate(image, (s, s), "cubic")) for s in (0.3, 0.75, 1)
    )
    print(f"| Building the graph for 10,000 chunks | migx | {graph_seconds:.2f} s | |")


if __name__ == "__main__":
    main()
