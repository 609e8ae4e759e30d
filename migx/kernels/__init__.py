"""The compiled kernels, by family. Each `*_ukernels` module is built once per instruction set and compute dtype."""

try:
    from migx.kernels.runtime import executor as executor
except ImportError as error:
    if "libgomp" in str(error):
        raise ImportError(
            "migx needs the OpenMP runtime: install libgomp1 (Debian, Ubuntu) or libgomp (Fedora, Alpine, conda)"
        ) from error
    raise ImportError(
        "migx's kernels are not built for this Python. In the checkout, run `make build` and use "
        ".venv/bin/python, or run `pip install .` and import migx from another directory."
    ) from error
