"""Fixtures of the PyTorch adapter's tests."""

import pytest

import migx


@pytest.fixture
def takes_slower_calls(monkeypatch):
    """Make migx take the calls that it leaves to PyTorch only for speed."""
    monkeypatch.setattr("migx.torch.fallback.declines_slower_calls", False)
    migx.empty_cache()
    yield
    migx.empty_cache()
