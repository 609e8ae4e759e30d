import pytest

from tests.helpers.environment import import_optional


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with import_optional("dask").config.set(scheduler="synchronous"):
        yield
