"""The tests mirror the layout of `migx`.

The test directories have no `__init__.py`, so `torch`, `onnx` and `dask` cannot shadow the installed packages.
"""
