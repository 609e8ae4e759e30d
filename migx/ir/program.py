"""A module together with its compiled executable."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from migx.dtypes import Array
from migx.ir.executable import Executable, TraceCallback, create_executable
from migx.ir.instruction import Instruction
from migx.ir.module import Module
from migx.ir.serialize import module_from_json, module_to_json
from migx.ir.target import Target, get_target
from migx.ops.attributes import integer
from migx.ops.operation import as_tuple
from migx.shape import Shape

WARMUP_RUN_COUNT = 2  # the first run records the layouts, and the second specializes the operators for them


class Program:
    """A graph of operators that can be compiled, run, printed and saved.

    `module` is the main module (default: a new, empty one). Several threads may run one program concurrently.
    """

    def __init__(self, module: Module | None = None) -> None:
        self._module = Module() if module is None else module
        self._executable: Executable | None = None

    def get_main_module(self) -> Module:
        """Return the module in which the program is built and edited."""
        return self._module

    def get_parameter_names(self) -> list[str]:
        """Return the parameter names, in the order in which they were added."""
        return list(self._module.parameters)

    def get_parameter_shapes(self) -> dict[str, Shape]:
        """Return the shape of each parameter, by name."""
        return {name: parameter.tensor_shape for name, parameter in self._module.parameters.items()}

    def get_output_shapes(self) -> list[Shape]:
        """Return the shape of each result, in the order in which `run` returns them."""
        return [shape for result in self._module.returns for shape in as_tuple(result.shape)]

    def compile(self, target: str | Target = "cpu") -> None:
        """Compile for `target`: a `Target`, or a registered name such as "cpu" or "ref".

        The target's passes run on a copy, so the main module is not modified.
        """
        self._executable = create_executable(self._module, target if isinstance(target, Target) else get_target(target))

    def get_compiled_module(self) -> Module:
        """Return a copy of the module that `run` executes: the main module after the target's passes."""
        return self._ensure_compiled().module.copy()

    def run(self, feeds: Mapping[str, Any] | None = None, *, watch: TraceCallback | None = None) -> list[Array]:
        """Run the program on `feeds`, which maps each parameter name to an array, and return its results.

        An uncompiled program is first compiled for "cpu", and an edited one is recompiled for its target.
        `watch(instruction, inputs, result)` is called after each instruction of the compiled module. The memory of
        `inputs` and `result` is reused, so `watch` must copy any array that it keeps.
        """
        return self._ensure_compiled().run({} if feeds is None else feeds, watch)

    def profile(self, feeds: Mapping[str, Any] | None = None, runs: int = 10) -> dict[Instruction, float]:
        """Return the median seconds of each instruction of the compiled module over `runs` runs, after a warm-up."""
        times: defaultdict[Instruction, list[float]] = defaultdict(list)
        start_time = 0.0

        def record_time(instruction: Instruction, *_: Any) -> None:
            nonlocal start_time
            times[instruction].append(time.perf_counter() - start_time)
            start_time = time.perf_counter()

        for _ in range(WARMUP_RUN_COUNT + integer(1)("profile: runs", runs)):
            start_time = time.perf_counter()
            self.run(feeds, watch=record_time)
        return {instruction: float(np.median(samples[WARMUP_RUN_COUNT:])) for instruction, samples in times.items()}

    def _ensure_compiled(self) -> Executable:
        """Return the executable, compiling first if it is missing or stale."""
        executable = self._executable
        if executable is None or executable.version != self._module.version:
            target = get_target("cpu") if executable is None else executable.target
            executable = self._executable = create_executable(self._module, target)
        return executable

    def __getstate__(self) -> tuple[dict[str, Any], Target | None]:
        return module_to_json(self._module), self._executable.target if self._executable else None

    def __setstate__(self, state: tuple[dict[str, Any], Target | None]) -> None:
        self._module, self._executable = module_from_json(state[0]), None
        if state[1] is not None:
            self.compile(state[1])

    def __str__(self) -> str:
        return str(self._module)
