"""Builds the extension modules: each `*_ukernels.pyx` once per instruction set and compute dtype, the others once.

MIGX_BUILD_ISA lists the instruction sets to build, separated by commas; `native` is the best one of this CPU. The
default is all of them, which is portable. `none` builds no extension module, for an editable install.
"""

import itertools
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512_FLAGS = [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ISA_FLAGS = {"baseline": []}
if platform.machine() == "x86_64":
    ISA_FLAGS |= {"avx2": AVX2_FLAGS, "avx512": AVX512_FLAGS}

BUILD_ISAS = set(os.environ.get("MIGX_BUILD_ISA", ",".join(ISA_FLAGS)).split(","))
if not {*ISA_FLAGS, "native", "none"} >= BUILD_ISAS:
    sys.exit(f"MIGX_BUILD_ISA: expected native, none or any of {', '.join(ISA_FLAGS)}; got {', '.join(BUILD_ISAS)}")

# An implicit fused multiply-add would change sample positions.
FLAGS = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi", "-Wno-unused-function"]
UKERNEL_FLAGS = ["-O3", "-fno-wrapv", "-Wno-tautological-compare", "-Wno-array-bounds"]
# Ukernels specialize an inline function by calling it with constants, which takes most of the build time.
FORCE_INLINE = "-DCYTHON_INLINE=inline __attribute__((always_inline))"
GCC_UKERNEL_FLAGS = [
    "-fno-inline-functions-called-once",  # the other functions must not be inlined, or their loops run out of registers
    "-falign-loops=32",  # the speed of a short loop otherwise varies by 15% with its address
]
# These passes take up to half of the separable ukernels' compile time, and do not speed them up.
GCC_QUICK_FLAGS = ["-fno-thread-jumps", "-fno-gcse-after-reload", "-fno-split-paths", "-fno-tree-partial-pre"]

if SANITIZED_ISA := os.environ.get("MIGX_SANITIZE"):
    ISA_FLAGS = {SANITIZED_ISA: ISA_FLAGS[SANITIZED_ISA]}
    # Kernels address a region of a tensor from the tensor's origin, so pointers do leave their arrays.
    UKERNEL_FLAGS.remove("-O3")
    FLAGS += ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize=pointer-overflow", "-fno-sanitize-recover"]

DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "binding": False,
}
SIMD_DIRECTORY = Path("migx/kernels/simd")


def translate_source(source: Path) -> Extension:
    extension = Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), str(SIMD_DIRECTORY)],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=list(FLAGS),
    )
    return cythonize([extension], build_dir="build/generated", compiler_directives=DIRECTIVES, quiet=True)[0]


def list_variants(source: Path) -> list[tuple[str, str]]:
    """Return the pairs of instruction set and compute dtype for which `source` is compiled."""
    if (dtype := source.stem.removesuffix("_ukernels")) in ("float32", "float64"):
        return [(isa, dtype) for isa in ISA_FLAGS]
    variants = list(itertools.product(ISA_FLAGS, ("float32", "float64")))
    if source.parent.name == "separable":  # for the maxima of 64-bit integers, which no float represents
        variants.append(("baseline", "int64"))
    return variants


def create_variant(module: Extension, isa: str, dtype: str) -> Extension:
    """Return `module` under a name of its own, so that all its variants can be loaded together."""
    stem, source = module.name.rpartition(".")[2], Path(module.sources[0])
    name = f"{stem}_{isa}_{dtype}"
    wrapper = source.with_stem(name)
    text = f'#define PyInit_{stem} PyInit_{name}\n#define COMPUTE_{dtype}\n#include "{source.name}"\n'
    if not wrapper.exists() or wrapper.read_text() != text:
        wrapper.write_text(text)
    flags = [*FLAGS, *UKERNEL_FLAGS, *ISA_FLAGS.get(isa, [])]
    # Few calls on x86-64 run the baseline, and the sanitizers check as much in one copy of each loop.
    if not (isa == "baseline" and "avx2" in ISA_FLAGS) and not SANITIZED_ISA:
        flags.append(FORCE_INLINE)
    return Extension(
        f"{module.name}_{isa}_{dtype}",
        [str(wrapper)],
        include_dirs=[str(SIMD_DIRECTORY)],
        depends=[str(source), str(SIMD_DIRECTORY / "vector.h")],
        extra_compile_args=flags,
    )


def create_extensions() -> list[Extension]:
    """Return the extension modules, ukernels first: starting the longest compilations early balances the cores."""
    ukernels, others = [], []
    for source in sorted(Path("migx").rglob("*.pyx")):
        module = translate_source(source)
        if source.stem.endswith("_ukernels"):
            ukernels += [create_variant(module, *variant) for variant in list_variants(source)]
        else:
            others.append(module)
    return ukernels + others


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        self.parallel = self.parallel or os.cpu_count()
        skipped = tuple(f"_{isa}_float{bits}" for isa in ISA_FLAGS.keys() - self.select_isas() for bits in (32, 64))
        self.extensions = [module for module in self.extensions if not module.name.endswith(skipped)]
        if self.can_compile("int main(void) { return 0; }", [*GCC_UKERNEL_FLAGS, *GCC_QUICK_FLAGS, "-Werror"]):
            for module in self.extensions:
                module.extra_compile_args.append("-Wno-maybe-uninitialized")
                if "_ukernels_" in module.name:
                    module.extra_compile_args += GCC_UKERNEL_FLAGS
                if ".separable." in module.name and "_ukernels_" in module.name:
                    module.extra_compile_args += GCC_QUICK_FLAGS
        if self.can_compile("#include <omp.h>\nint main(void) { return omp_pause_resource_all(2); }", ["-fopenmp"]):
            for module in self.extensions:
                if module.name.endswith((".executor", ".thread_count")):
                    module.extra_compile_args.append("-fopenmp")
                    module.extra_link_args.append("-fopenmp")
        else:
            print("migx: this compiler has no OpenMP, so the kernels will use one thread", file=sys.stderr)
        self.finished_count = itertools.count(1)
        super().build_extensions()

    def build_extension(self, module: Extension) -> None:
        path = Path(self.get_ext_fullpath(module.name))
        previous_mtime = path.exists() and path.stat().st_mtime_ns
        super().build_extension(module)
        position = next(self.finished_count)
        if path.stat().st_mtime_ns != previous_mtime:
            print(f"[{position}/{len(self.extensions)}] compiled {module.name}\n", end="", flush=True)

    def select_isas(self) -> set[str]:
        """Return the requested instruction sets, and those that are already built, which must stay up to date."""
        isas = BUILD_ISAS | {isa for isa in ISA_FLAGS if any(Path("migx").rglob(f"*_ukernels_{isa}_float*.so"))}
        if "native" in isas:
            command = [*self.compiler.compiler, "-march=native", "-dM", "-E", "-x", "c", os.devnull]
            macros = subprocess.run(command, capture_output=True, text=True).stdout
            isas.add("avx512" if "__AVX512VL__" in macros else "avx2" if "__AVX2__" in macros else "baseline")
        return isas

    def can_compile(self, program: str, flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as directory:
            source = Path(directory, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], directory, extra_postargs=flags)
                self.compiler.link_executable(objects, "probe", directory, extra_postargs=flags)
            except CCompilerError:
                return False
        return True


setup(ext_modules=[] if "none" in BUILD_ISAS else create_extensions(), cmdclass={"build_ext": BuildKernels})
