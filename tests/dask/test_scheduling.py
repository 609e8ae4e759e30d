"""Peak memory under Dask's local schedulers, in layers of the chunk grid."""

import collections
import functools
import itertools
import math
import threading

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_same_bits
from tests.helpers.environment import import_optional

dask = import_optional("dask")
da = import_optional("dask.array")

CHUNK_LENGTH = 8
LAYER_COUNT = 32
LONG = LAYER_COUNT * CHUNK_LENGTH
SHAPES = [(LONG, 24, 16), (16, 24, LONG), (LONG, 64), (64, LONG)]


@pytest.fixture(autouse=True)
def halos_for_small_layers(monkeypatch):
    monkeypatch.setattr(migx.dask.source, "MIN_HALO_LAYER_BYTES", 0)


class Dataset:
    """An HDF5-like array of ones. Each read allocates, and writes are discarded."""

    def __init__(self, shape):
        self.shape, self.ndim, self.dtype = shape, len(shape), np.dtype("f4")

    def __getitem__(self, index):
        return np.broadcast_to(np.float32(1), self.shape)[index].copy()

    def __setitem__(self, index, values):
        pass


def create_mapped_array(shape, chunks=CHUNK_LENGTH):
    return da.zeros(shape, chunks=chunks, dtype="f4").map_blocks(np.ones_like, dtype="f4")


def create_random_array(shape, chunks=CHUNK_LENGTH):
    return da.random.default_rng(0).random(shape, np.float32, chunks=chunks)


def create_delayed_stack(shape, axis=None):
    """Return a rechunked stack of slabs along `axis`, by default the longest. All depend on one task."""
    axis = np.argmax(shape) if axis is None else axis
    slab_shape = (*shape[:axis], CHUNK_LENGTH // 2, *shape[axis + 1 :])
    dataset, read_slab = dask.delayed(Dataset)(slab_shape), dask.delayed(lambda dataset: dataset[...])
    slabs = [da.from_delayed(read_slab(dataset), slab_shape, "f4") for _ in range(shape[axis] // slab_shape[axis])]
    return da.concatenate(slabs, axis).rechunk(CHUNK_LENGTH)


def resize(array, scale=0.5, antialias=True):
    return migx.dask.interpolate(array, scale, "linear", axes=tuple(range(array.ndim)), antialias=antialias)


SOURCES = {
    "map_blocks": create_mapped_array,
    "elementwise": lambda shape: 2 * create_mapped_array(shape) + create_random_array(shape),
    "dataset": lambda shape: da.from_array(Dataset(shape), CHUNK_LENGTH, name=False, lock=True),
    "delayed": create_delayed_stack,
    "rechunked": lambda shape: create_mapped_array(shape, 6).rechunk(CHUNK_LENGTH),
    "transposed": lambda shape: create_mapped_array(shape[::-1]).T,
}
OPERATIONS = {
    "antialiased": resize,
    "downsampled": lambda array: resize(array, 0.7, antialias=False),
    "upsampled": lambda array: resize(array, 1.25, antialias=False),
    "max_pool": lambda array: migx.dask.max_pool(array[None, None], 3, 2, 1, return_indices=True)[0][0, 0],
    "average_pool": lambda array: migx.dask.average_pool(array[None, None], 3, 1, 1)[0, 0],
}
CONSUMERS = {
    "sum": lambda array: array.sum(),
    "projection": lambda array: array.max(axis=np.argmax(array.shape), split_every=2),
    "store": lambda array: da.store(array, Dataset(array.shape), lock=False, compute=False),
}


def measure_peak_bytes(result, worker_count=1, **options):
    """Return the peak bytes of the arrays that the scheduler holds while it computes `result`.

    By default the scheduler has `worker_count` tasks in flight, which finish in the order of their submission.
    """
    peak_bytes = 0

    def record_bytes(key, value, graph, state, worker_id):
        nonlocal peak_bytes
        peak_bytes = max(peak_bytes, sum(item.nbytes for item in state["cache"].values() if type(item) is np.ndarray))

    scheduler = functools.partial(dask.local.get_async, dask.local.synchronous_executor.submit, worker_count)
    with dask.callbacks.Callback(posttask=record_bytes):
        dask.compute(result, **{"scheduler": scheduler} | options)
    return peak_bytes


def get_layer_bytes(shape):
    return 4 * math.prod(shape) // LAYER_COUNT


@pytest.mark.parametrize(("shape", "worker_count", "max_layers"), [(SHAPES[0], 2, 4.5), (SHAPES[3], 8, 8)])
@pytest.mark.parametrize("source", SOURCES)
def test_peak_memory_is_bounded_for_each_source(source, shape, worker_count, max_layers):
    result = CONSUMERS["projection"](resize(SOURCES[source](shape)))
    assert measure_peak_bytes(result, worker_count) <= max_layers * get_layer_bytes(shape)


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize(("operation", "shape"), list(zip(OPERATIONS, [*SHAPES, SHAPES[1]], strict=True)))
def test_peak_memory_is_bounded_for_each_operation_and_consumer(operation, shape, consumer):
    result = CONSUMERS[consumer](OPERATIONS[operation](create_mapped_array(shape)))
    assert measure_peak_bytes(result, 2) <= 4.5 * get_layer_bytes(shape)


@pytest.mark.parametrize(
    "build",
    [
        lambda array: array - resize(resize(array), 2.0),
        lambda array: (result := resize(array)) + create_random_array(result.shape, result.chunks),
        lambda array: resize(array) - resize(create_random_array(array.shape)),
    ],
    ids=["chained", "second_operand", "two_sources"],
)
def test_peak_memory_is_bounded_in_a_pipeline(build):
    result = CONSUMERS["projection"](build(create_mapped_array(SHAPES[2])))
    assert measure_peak_bytes(result, 2) <= 10 * get_layer_bytes(SHAPES[2])


def test_halos_release_the_previous_layer():
    array = create_mapped_array((8 * 32, 16 * 32), 32)
    assert measure_peak_bytes(resize(array).sum()) < 2 * array.nbytes / 16


@pytest.mark.parametrize("chunks", [(9, 11, 8), ((8, 0, 12, 9, 1, 20), (4, 0, 19), 8), (50, 23, 4)], ids=str)
def test_halos_preserve_the_result(chunks):
    x = make_random_array((1, 1, 50, 23, 32))
    array = da.from_array(x.astype(">f4"), (1, 1, *chunks)).map_blocks(np.copy)
    results = migx.dask.max_pool(array, 3, 1, 1, return_indices=True)
    assert any(key[0].startswith("halo-") for key in results[0].dask if type(key) is tuple)
    assert_same_bits(dask.compute(*results), migx.max_pool(x, 3, 1, 1, return_indices=True))


def test_chunks_are_computed_once_and_only_if_required():
    load_counts = collections.Counter()

    def load_chunk(block_id=None):
        load_counts[block_id] += 1
        return np.ones((CHUNK_LENGTH, CHUNK_LENGTH), "f4")

    array = da.map_blocks(load_chunk, chunks=create_mapped_array(SHAPES[2]).chunks, meta=np.empty((0, 0), "f4"))
    result = OPERATIONS["average_pool"](array)
    result.blocks[10:12, 0].compute()
    assert load_counts == dict.fromkeys(itertools.product(range(9, 13), range(2)), 1)
    load_counts.clear()
    dask.compute(result.sum(), resize(array).sum(), array.sum())
    assert load_counts == dict.fromkeys(np.ndindex(array.numblocks), 1)


def test_peak_memory_is_bounded_for_roi_align():
    corners = np.random.default_rng(0).random((300, 2)) * (50, LONG - 10)
    array, rois = create_mapped_array((1, 1, *SHAPES[2])), np.hstack([corners, corners + 10])
    result = migx.dask.roi_align(array, rois, [0] * len(rois), 1, 1.0)
    assert measure_peak_bytes(result.sum(), 2) <= 4.5 * get_layer_bytes(array.shape)


def test_batch_axes_are_outermost():
    array = create_mapped_array((3, 3, 128, 32), (1, 1, CHUNK_LENGTH, CHUNK_LENGTH))
    result = migx.dask.interpolate(array, 0.5, "linear", antialias=True)
    assert measure_peak_bytes(result.sum()) <= 4.5 * array[0, 0, :CHUNK_LENGTH].nbytes


def test_independent_arrays_are_processed_consecutively():
    results = [CONSUMERS["projection"](resize(da.full((LONG, 32), index, dtype="f4", chunks=8))) for index in range(5)]
    assert measure_peak_bytes(results) <= 5 * get_layer_bytes((LONG, 32))


def test_sweep_follows_the_slabs_of_the_source():
    array = create_delayed_stack((160, 192), axis=0)
    assert measure_peak_bytes(CONSUMERS["projection"](resize(array))) <= array.nbytes / 4


def test_dask_order_is_kept_if_it_retains_fewer_results():
    frames = create_mapped_array((40, 32, 32), (1, 32, 32)).rechunk((1, CHUNK_LENGTH, CHUNK_LENGTH))
    gain = migx.dask.interpolate(create_mapped_array((32, 8)), size=(32, 32), mode="linear")
    result = CONSUMERS["store"](frames * gain)
    assert measure_peak_bytes(result) <= frames.nbytes / 8


def test_slow_chunk_neither_blocks_other_chunks_nor_retains_them():
    x, load_counts, last_chunk_loaded = make_random_array(SHAPES[2]), collections.Counter(), threading.Event()

    def load_chunk(block_id=None):
        load_counts[block_id] += 1
        if block_id == (1, 1):
            assert last_chunk_loaded.wait(timeout=60)
        elif len(load_counts) == array.npartitions:
            last_chunk_loaded.set()
        return x[tuple(slice(i * CHUNK_LENGTH, (i + 1) * CHUNK_LENGTH) for i in block_id)].copy()

    array = da.map_blocks(load_chunk, chunks=da.empty(x.shape, chunks=CHUNK_LENGTH).chunks, meta=x[:0])
    result = resize(array)
    actual = np.empty(result.shape, result.dtype)
    store = da.store(result, actual, lock=False, compute=False)
    assert measure_peak_bytes(store, scheduler="threads", num_workers=2) <= 7 * get_layer_bytes(x.shape)
    assert set(load_counts.values()) == {1}
    assert_same_bits(actual, migx.interpolate(x, 0.5, "linear", axes=(0, 1), antialias=True))
