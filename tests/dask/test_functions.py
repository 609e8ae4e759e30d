import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import as_tuple, make_random_array, make_random_boxes
from tests.helpers.assertions import assert_same_bits
from tests.helpers.environment import import_optional, run_python
from tests.helpers.strategies.pooling import model_poolings, poolings
from tests.helpers.strategies.resize import resizes
from tests.helpers.strategies.roi import roi_calls

dask = import_optional("dask")
da = import_optional("dask.array")
zarr = import_optional("zarr")


def draw_chunked_array(data, x):
    """Return `x` as a Dask array with random, uneven and possibly empty chunks."""
    cuts = [sorted(data.draw(st.lists(st.integers(0, n), max_size=4 if x.ndim < 4 else 2))) for n in x.shape]
    chunks = [tuple(np.diff([0, *positions, n]).tolist()) for positions, n in zip(cuts, x.shape, strict=True)]
    return da.from_array(x, chunks).map_blocks(np.copy)  # a view would hide an out-of-bounds read


def apply_lazily(op, array):
    module = migx.Module()
    instruction = module.add_instruction(op, [module.add_parameter("t", migx.Shape.of(array))])
    return migx.dask.separable.resample_array(instruction, array)


@given(poolings() | poolings(has_long_windows=True) | model_poolings() | resizes(), st.data())
def test_result_is_bitwise_independent_of_chunking(isa, call, data):
    op, x = call
    actual = dask.compute(*as_tuple(apply_lazily(op, draw_chunked_array(data, x))))
    assert_same_bits(actual, op.run([np.ascontiguousarray(x)]))


@given(roi_calls(), st.data())
def test_roi_align_is_bitwise_independent_of_chunking(isa, call, data):
    op, x, rois, index = call.forward
    arguments = rois, index, op.bins, op.spatial_scale, op.sampling_ratio
    options = {"aligned": op.aligned, "mode": op.mode}
    actual = migx.dask.roi_align(draw_chunked_array(data, x), *arguments, **options).compute()
    assert_same_bits(actual, migx.roi_align(np.ascontiguousarray(x), *arguments, **options))


BOXES = make_random_boxes(9, (30, 40, 50))
CALLS = {
    "interpolate": ((0.6, "cubic"), {"antialias": True}),
    "average_pool": ((3, 2, 1), {"count_include_pad": True}),
    "max_pool": ((17, 3), {"return_indices": True}),
    "lp_pool": ((2,), {"p": 3}),
    "adaptive_average_pool": ((1,), {}),
    "adaptive_max_pool": (((7, None, 3),), {}),
    "roi_align": ((*BOXES, 3, 1.0), {}),
}


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_functions_accept_the_arguments_of_the_eager_functions(name, is_stored):
    x, (args, options) = make_random_array((1, 2, 30, 40, 50)), CALLS[name]
    array = da.from_zarr(zarr.array(x, chunks=(1, 1, 8, 9, 16))) if is_stored else da.from_array(x.astype(">f4"), 11)
    assert (migx.dask.source.InputArray(array).store is not None) == is_stored
    actual = dask.compute(*as_tuple(getattr(migx.dask, name)(array, *args, **options)))
    assert_same_bits(actual, getattr(migx, name)(x, *args, **options))


@pytest.mark.parametrize("name", ["adaptive_average_pool", "adaptive_max_pool"])
@pytest.mark.parametrize("spatial_shape", [(520, 530), (400_000,), (1, 400_000), (400_000, 1), (3, 1, 100_000)])
def test_global_pooling_of_large_planes_is_bitwise_equal_to_eager(name, spatial_shape):
    x = make_random_array((2, 3, *spatial_shape))
    array = da.from_array(x, (1, 2, *(n // 3 + 1 for n in spatial_shape))).map_blocks(np.copy)
    assert_same_bits(getattr(migx.dask, name)(array, 1).compute(), getattr(migx, name)(x, 1))


def make_recording_array(shape, chunks):
    read_chunks = set()

    def load_block(block_id=None):
        read_chunks.add(block_id[2:])
        return np.ones(chunks, np.float32)

    return da.map_blocks(
        load_block, chunks=da.empty(shape, chunks=chunks).chunks, meta=np.empty((0,) * 4, "f4")
    ), read_chunks


def test_only_overlapping_chunks_are_read():
    array, read_chunks = make_recording_array((1, 1, 1 << 13, 1 << 13), (1, 1, 128, 128))
    migx.dask.max_pool(array, 3, padding=1).blocks[0, 0, 0, 5].compute()
    assert read_chunks == set(itertools.product((0, 1), (4, 5, 6)))
    read_chunks.clear()
    migx.dask.roi_align(array, [[5, 5, 50, 50], [8000, 250, 8030, 260], [-90, -90, -50, -50]], [0] * 3, 7, 1).compute()
    assert read_chunks == {(0, 0), (1, 62), (2, 62)}


def test_indices_are_global_in_an_array_larger_than_memory():
    array = da.ones((1, 1, 1 << 20, 1 << 20), chunks=(1, 1, 1 << 18, 1 << 18), dtype="u1")
    array = da.broadcast_to(
        array[..., :1, :1], array.shape, chunks=(1, 1, (*[(1 << 18) - 2] * 4, 8), (8, *[(1 << 18) - 2] * 4))
    )
    _, indices = migx.dask.max_pool(array, 1, 1, (0, 0, 0, 0), return_indices=True)
    assert indices.blocks[0, 0, -1, 0].compute()[0, 0, -1, 3] == (1 << 40) - (1 << 20) + 3


@pytest.mark.parametrize("scale", [0.1, 0.5, 0.77, 1.3, 8])
def test_output_chunks_are_regular_and_similar_in_size_to_input_chunks(scale):
    result = migx.dask.interpolate(da.ones((20_000, 9000, 3), chunks=(500, 600, 3)), scale, axes=(0, 1))
    assert 0.55 <= np.prod(result.chunksize) / (500 * 600 * 3) <= 1 + (scale > 2)
    assert all(len(set(lengths[:-1])) <= 1 for lengths in result.chunks)


def test_upsampling_bounds_chunk_size_and_chunk_count():
    stack = migx.dask.interpolate(da.ones((8, 2048, 2048), chunks=-1, dtype="f4"), size=256, axes=0)
    assert stack.chunksize == (8, 2048, 2048)
    assert migx.dask.interpolate(da.ones((16, 16), chunks=2), (64, 64)).npartitions == 64


def test_invalid_arguments_raise_before_compute():
    array = da.ones((1, 1, 8, 8), chunks=4)
    for call, message in (
        (lambda: migx.dask.max_pool(array, 9), "would be empty"),
        (lambda: migx.dask.interpolate(array, -1.0), "positive"),
        (lambda: migx.dask.interpolate(array, 2.0, out=np.ones(1)), "out"),
        (lambda: migx.dask.roi_align(array, [[0, 0, np.nan, 1]], [0], 2, 1.0), "row 0"),
        (lambda: migx.dask.max_pool(array[array[:, 0, 0, 0] > 0], 2), "compute_chunk_sizes"),
        (lambda: migx.dask.max_pool(np.ones((1, 1, 8)), 2), "expected a Dask array"),
        (lambda: migx.max_pool(array, 2), "use migx.dask"),
    ):
        with pytest.raises(migx.Error, match=message):
            call()


def test_arrays_with_query_planning():
    code = """
        import dask.array as da, migx.dask
        x = np.random.default_rng(0).random((1, 2, 20, 20), np.float32)
        lazy, boxes = da.from_array(x, chunks=7) * 2, ([[9, 9, 18, 18], [0, 0, 4, 4], [8, 8, 19, 19]], [0, 0, 0])
        calls = [
            lambda module, t: module.max_pool(t, 3, return_indices=True)[1],
            lambda module, t: module.interpolate(module.interpolate(t, 0.5), 3, "cubic") + 1,
            lambda module, t: module.roi_align(t, *boxes, 2, 1.0),
            lambda module, t: module.interpolate(t, size=(0, 3)),
        ]
        for call in calls:
            result = call(migx.dask, lazy)
            assert type(result) is da.Array is not da.core.Array
            np.testing.assert_array_equal(result.compute(), call(migx, x * 2), strict=True)
    """
    run_python(code, DASK_ARRAY__QUERY_PLANNING="True")
