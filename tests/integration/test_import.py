"""`import migx` in a new process."""

import os
import shutil
import subprocess
import sys

from tests.helpers.environment import ROOT


def run_script(code, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=60
    )


def test_import_needs_only_numpy():
    process = run_script("import sys, migx; print({'torch', 'onnx', 'dask', 'ml_dtypes'} & set(sys.modules))")
    assert process.stdout == "set()\n", process.stderr


def test_unknown_isa_error_lists_the_choices():
    assert "expected one of 'baseline'" in run_script("import migx", MIGX_ISA="sse9").stderr


def test_unbuilt_checkout_error_gives_the_build_command(tmp_path):
    shutil.copytree(ROOT / "migx", tmp_path / "migx", ignore=shutil.ignore_patterns("*.so"))
    assert "make build" in run_script("import migx", cwd=tmp_path).stderr
