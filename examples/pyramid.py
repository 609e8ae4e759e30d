"""Builds a multi-resolution pyramid of a Zarr image: each level is half the size of the one before.

    python examples/pyramid.py slide.zarr pyramid.zarr --axes 0 1
    python examples/pyramid.py slide.zarr pyramid.zarr --scheduler tcp://scheduler:8786

On a cluster, every worker must have migx and see both paths. Needs `pip install '.[dask]' zarr distributed`.
"""

import argparse
import contextlib
import os

import dask.array as da
import zarr
from dask.diagnostics import ProgressBar

import migx.dask


def write_level(level: da.Array, path: str, client: object) -> None:
    store_array = zarr.create_array(path, shape=level.shape, chunks=level.chunksize, dtype=level.dtype)
    store_task = da.store(level.rechunk(level.chunksize), store_array, lock=False, compute=False)
    if client is None:
        with ProgressBar():
            store_task.compute()
    else:
        from distributed import progress

        progress(store_task := store_task.persist())
        store_task.compute()  # raises what a worker raised


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", help="a Zarr array")
    parser.add_argument("pyramid", help="a new Zarr group, whose arrays 1, 2, ... are the levels")
    parser.add_argument("--axes", type=int, nargs="+", help="those to halve (default: all longer than 4)")
    parser.add_argument("--smallest", type=int, default=256, help="stop once no halved axis is longer")
    parser.add_argument("--scheduler", help="the address of a Dask scheduler (default: this machine's threads)")
    args = parser.parse_args()
    if os.path.exists(args.pyramid):
        parser.error(f"{args.pyramid} already exists")
    with contextlib.ExitStack() as stack:
        client = None
        if args.scheduler:
            from distributed import Client

            client = stack.enter_context(Client(args.scheduler))
        level, level_index = da.from_zarr(args.image), 1
        axes = args.axes or [axis for axis, length in enumerate(level.shape) if length > 4]
        if not all(-level.ndim <= axis < level.ndim for axis in axes):
            parser.error(f"--axes: the image has the shape {level.shape}")
        zarr.create_group(args.pyramid)
        while max((level.shape[axis] for axis in axes), default=0) > max(args.smallest, 1):
            size = [-(-level.shape[axis] // 2) for axis in axes]
            next_level = migx.dask.interpolate(level, size=size, axes=axes, mode="linear", antialias=True)
            print(f"level {level_index}: {next_level.shape}")
            write_level(next_level, f"{args.pyramid}/{level_index}", client)
            level, level_index = da.from_zarr(f"{args.pyramid}/{level_index}"), level_index + 1


if __name__ == "__main__":
    main()
