"""Optional packages, imported on first use."""

import importlib
from types import ModuleType

from migx.errors import MissingDependencyError


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise MissingDependencyError naming the `extra` that installs it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"the package {error.name} is required; in migx's source directory, run: pip install '.[{extra}]'"
        ) from error
