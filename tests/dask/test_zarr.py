"""Dask arrays that are backed by Zarr stores."""

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_same_bits
from tests.helpers.environment import import_optional

da = import_optional("dask.array")
zarr = import_optional("zarr")


def test_custom_getitem_or_lock_disables_direct_store_reads():
    store = zarr.array(np.ones((1, 1, 8), "f4"))
    doubled = da.from_array(store, getitem=lambda array, index, *_, **__: 2 * array[index], name="doubled")
    assert migx.dask.max_pool(doubled, 8).compute().item() == 2
    assert migx.dask.source.InputArray(da.from_array(store, lock=True)).store is None


@pytest.mark.parametrize("opens_by_path", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"compressors": None, "serializer": {"name": "bytes", "configuration": {"endian": "big"}}},
        {"shards": (1, 1, 32, 32)},
        {"zarr_format": 2, "order": "F"},
        {"name": "group/inner", "chunk_key_encoding": {"name": "v2", "separator": "."}},
    ],
    ids=str,
)
def test_direct_file_reads_match_zarr(options, opens_by_path, tmp_path):
    x = make_random_array((1, 2, 70, 90), "u2")
    x[..., :32, :48] = 7  # these chunks are never written
    stored = zarr.create_array(tmp_path / "a b", data=x, chunks=(1, 1, 16, 16), fill_value=7, **options)
    array = da.from_zarr(str(tmp_path / "a b"), options.get("name")) if opens_by_path else da.from_zarr(stored)
    from migx.dask.source import InputArray
    from migx.dask.zarr_files import reopen_with_buffer_pool

    assert type(reopen_with_buffer_pool(InputArray(array).store).store) is not type(InputArray(array).store.store)
    assert_same_bits(migx.dask.interpolate(array, 0.7, "cubic").compute(), migx.interpolate(x, 0.7, "cubic"))


@pytest.mark.parametrize(("size", "chunks"), [(968, (323, 323, 322)), (645, (256, 256, 133))])
def test_output_chunks_are_balanced_unless_aligned_with_the_store(size, chunks):
    array = da.from_zarr(zarr.zeros(1290, chunks=128, dtype="u2"))
    assert migx.dask.interpolate(array, size=[size], mode="linear").chunks == (chunks,)


def test_zarr_array_configuration_is_preserved(tmp_path):
    config = {"read_missing_chunks": False}
    stored = import_optional("zarr").create_array(tmp_path, shape=(64, 64), chunks=(32, 32), dtype="f4", config=config)
    stored[:] = 5
    (tmp_path / "c" / "1" / "1").unlink()
    with pytest.raises(import_optional("zarr.errors").ChunkNotFoundError):
        migx.dask.interpolate(da.from_zarr(stored), 0.5, "linear", axes=(0, 1)).compute()
