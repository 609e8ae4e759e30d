"""Lazy warps have the bits of in-memory ones, and read only what they need."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_same_bits
from tests.helpers.environment import import_optional
from tests.helpers.strategies.warp import make_matrix

dask = import_optional("dask")
da = import_optional("dask.array")
zarr = import_optional("zarr")


@given(st.integers(0, 2**32), st.sampled_from(["nearest", "linear", "cubic", "bspline"]))
def test_results_have_the_bits_of_in_memory_calls(seed, mode):
    rng = np.random.default_rng(seed)
    shape, axes = [
        ((70, 90), (0, 1)),
        ((60, 50, 3), (0, 1)),
        ((20, 41, 33), (0, 1, 2)),
        ((3, 2, 50, 60), (3, 2)),
        ((40, 50, 21), (0, 1)),
    ][rng.integers(5)]
    x = make_random_array(shape, rng.choice(["u1", "i2", "f4", "f8"]), seed)
    chunks = [int(rng.integers(length // 4 + 1, length + 1)) for length in shape]
    array = da.from_zarr(zarr.array(x, chunks=chunks)) if rng.random() < 0.2 else da.from_array(x, chunks)
    border_mode = rng.choice(["constant", "replicate", "reflect", "mirror", "wrap"])
    options = {"mode": mode, "axes": axes, "border_mode": border_mode, "border_value": rng.choice([5, 5, np.nan])}
    size = rng.integers(1, 50, len(axes))
    matrix = make_matrix(rng, len(axes), rng.random() < 0.4, rng.random() < 0.2)
    matrix[: len(axes), -1] *= rng.choice([1, 10])
    if rng.random() < 0.6:
        matrix = np.stack([matrix, 2 * matrix, -matrix]) if len(shape) == 4 and rng.random() < 0.5 else matrix
        actual, expected = migx.dask.warp(array, matrix, size, **options), migx.warp(x, matrix, size, **options)
    else:
        maps = np.tensordot(matrix[: len(axes)], [*np.indices(size), np.ones(size)], 1).astype(
            rng.choice(["f4", "f8", "i4"])
        )
        if maps.dtype.kind == "f":
            maps[0, :3] = rng.choice([np.nan, np.inf, 1])
        lazy_maps = da.from_array(maps, 17) if rng.random() < 0.5 else maps
        actual, expected = migx.dask.remap(array, lazy_maps, **options), migx.remap(x, maps, **options)
    assert_same_bits(actual.compute(scheduler="sync"), expected)


@pytest.mark.parametrize(("mode", "max_chunk_count"), [("linear", 9), ("bspline", 16)])
@pytest.mark.parametrize("is_remap", [False, True])
def test_a_task_reads_only_nearby_chunks(mode, max_chunk_count, is_remap):
    reads, matrix = [], np.array([[0.9, 0.4, -100], [-0.4, 0.9, 150]])

    def record_read(chunk):
        reads.append(chunk.shape)
        return chunk

    array = da.ones((640, 640), chunks=64).map_blocks(record_read, meta=np.empty((0, 0)))
    maps = np.tensordot(matrix, [*np.indices(array.shape), np.ones(array.shape)], 1)
    result = migx.dask.remap(array, maps, mode) if is_remap else migx.dask.warp(array, matrix, mode=mode)
    np.testing.assert_allclose(result.blocks[5, 5].compute(), 1)
    assert 0 < len(reads) <= max_chunk_count
    reads.clear()
    assert not result.blocks[0, 0].compute().any()
    assert not reads


def test_strong_downsampling_shrinks_the_tasks():
    with dask.config.set({"array.chunk-size": "1MiB"}):
        assert migx.dask.warp(da.ones((8192, 8192), chunks=256), np.diag([8, 8, 1]), 1024).chunksize == (32, 64)


def test_errors_are_raised_when_the_graph_is_built():
    with pytest.raises(migx.ArgumentError, match="matrix: expected finite values"):
        migx.dask.warp(da.ones((9, 9)), np.full((2, 3), np.nan))


def test_chunks_grow_with_the_result_up_to_the_chunk_size():
    array = da.ones((8, 8), chunks=4)
    assert migx.dask.warp(array, np.eye(3), 400).chunksize == (200, 200)
    assert migx.dask.remap(array, np.zeros((2, 400, 6))).chunksize == (200, 4)
    with dask.config.set({"array.chunk-size": "128KiB"}):
        assert migx.dask.warp(array, np.eye(3), 400).chunksize == (128, 128)


def test_coordinates_may_be_a_list_of_lazy_maps():
    x, maps = make_random_array((20, 30)), 9 * make_random_array((2, 11, 12))
    actual = migx.dask.remap(da.from_array(x, 8), [da.from_array(maps[0], 5), maps[1]])
    assert_same_bits(actual.compute(), migx.remap(x, maps))
