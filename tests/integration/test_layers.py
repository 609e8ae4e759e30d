"""Modules import only from lower layers, and `import migx` requires only NumPy."""

import re
import subprocess
import sys

from tests.helpers.environment import ROOT

KERNEL_FAMILIES = {
    "kernels.pooling",
    "kernels.roi",
    "kernels.nms",
    "kernels.image",
    "kernels.sampling",
    "kernels.warp",
    "kernels.regions",
}
# A module may import from its own package and from lower layers.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"torch", "onnx", "dask", "ndimage", "opencv"},
    {"__init__"},
    {"functional"},
    {"targets"},
    {"gpu"},
    {"passes"},
    {"ir"},
    {"ops"},
    {"device"},
    {"kernels"},
    KERNEL_FAMILIES,
    {"kernels.separable"},
    {"kernels.simd", "kernels.runtime"},
    {"geometry"},
    {"shape", "arrays", "dtypes", "machine", "files", "extras", "errors", "constants", "arithmetic", "huge_pages"},
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}
IMPORT = re.compile(r"^\s*(?:from migx\.([\w.]+)|c?import migx\.([\w.]+)|from migx import (\w+)|import migx$)", re.M)


def get_layer(module):
    parts = module.split(".")
    return ".".join(parts[:2]) if ".".join(parts[:2]) in DEPTHS else parts[0]


def find_imports():
    """Return a pair of the importing module and the imported layer for each import of migx in migx."""
    imports = set()
    for path in (ROOT / "migx").rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd", ".pxi", ".pyi"):
            module = ".".join(path.relative_to(ROOT / "migx").with_suffix("").parts)
            imports |= {(module, get_layer("".join(match) or "__init__")) for match in IMPORT.findall(path.read_text())}
    return imports


def test_modules_import_only_from_lower_layers():
    imports = {(get_layer(module), imported) for module, imported in find_imports()}
    assert {("ir", "ops"), ("kernels.roi", "geometry")} <= imports
    assert [(layer, imported) for layer, imported in imports if DEPTHS[imported] < DEPTHS[layer]] == []


def test_kernel_families_do_not_import_each_other():
    imports = {(get_layer(module), imported) for module, imported in find_imports()}
    expected = {(family, family) for family in KERNEL_FAMILIES}
    assert {pair for pair in imports if set(pair) <= KERNEL_FAMILIES} == expected


def test_adapters_and_references_do_not_import_kernels():
    restricted = ("cli.", "torch.", "onnx.", "dask.", "ndimage", "opencv", "targets.ref.")
    imports = {pair for pair in find_imports() if pair[0].startswith(restricted)}
    assert ("targets.ref.resize", "ops") in imports
    assert [pair for pair in imports if pair[1].startswith(("kernels", "geometry"))] == []


def test_importing_migx_loads_no_optional_dependency():
    code = "import sys, numpy; before = set(sys.modules); import migx; print(*set(sys.modules) - before)"
    imported_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    packages = {
        name.partition(".")[0] for name in imported_modules if not name.startswith(("_cython", "cython_runtime"))
    }
    assert packages - sys.stdlib_module_names <= {"migx", "numpy"}
