"""Paths, optional packages and subprocesses."""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def import_optional(name):
    """Import `name`. If it is missing, skip the test, or fail it when MIGX_PEERS is set."""
    return importlib.import_module(name) if os.environ.get("MIGX_PEERS") else pytest.importorskip(name)


def run_python(*code, timeout=120, **environment):
    """Run the `code` fragments in a new process and return its stdout. An `environment` value of None unsets it.

    `timeout` only turns a hang into a failure.
    """
    script = "\n".join(["import os, sys\nimport numpy as np\nimport migx", *map(textwrap.dedent, code)])
    variables = {name: value for name, value in (os.environ | environment).items() if value is not None}
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=timeout, env=variables
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
