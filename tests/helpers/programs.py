"""Builds programs, and compares compiled programs with `ref`."""

from dataclasses import dataclass

import numpy as np

import migx
from migx import passes
from migx.targets.cpu import CpuTarget
from tests.helpers.arrays import make_random_array, make_random_boxes
from tests.helpers.assertions import assert_close, assert_same_bits

FEATURE_MAP = make_random_array((1, 3, 8, 8))


@dataclass(frozen=True)
class TargetWithPasses(CpuTarget):
    passes: tuple = ()


def build_program(function, **shapes):
    program = migx.Program()
    module = program.get_main_module()
    parameters = [module.add_parameter(name, migx.Shape("float32", shape)) for name, shape in shapes.items()]
    results = function(*parameters)
    module.add_return(results if isinstance(results, list) else [results])
    return program


def add_operator(name, *inputs, **attributes):
    module = next(item.module for item in inputs if isinstance(item, migx.Instruction))
    inputs = [item if isinstance(item, migx.Instruction) else module.add_literal(item) for item in inputs]
    return module.add_instruction(migx.op(name, **attributes), inputs)


def assert_program_matches_ref(program, feeds, target="cpu"):
    """Compare first and cached runs with `ref`, and assert that no run modifies `feeds` or an earlier result."""
    reference_program = migx.Program(program.get_main_module())
    original_feeds = {name: x.copy() for name, x in feeds.items()}
    reference_program.compile("ref")
    if target:
        program.compile(target)
    expected_outputs, runs = reference_program.run(feeds), [program.run(feeds) for _ in range(3)]
    program.run({name: x + 1 for name, x in feeds.items()})
    for results in runs:
        for actual, first, expected in zip(results, runs[0], expected_outputs, strict=True):
            assert_close(actual, expected, 100)
            assert_same_bits(actual, first)
    arrays = [*feeds.values(), *runs[1], *runs[2]]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])
    assert all(np.array_equal(feeds[name], original_feeds[name], equal_nan=True) for name in feeds)


def run_pass(apply, program, feeds):
    assert_program_matches_ref(program, feeds, TargetWithPasses(passes=(apply, passes.eliminate_dead_code)))
    return [item.name for item in program.get_compiled_module() if item.name[0] != "@"]


def add_sppf_block(x):
    pools = [x]
    for _ in range(3):
        pools.append(migx.max_pool(pools[-1], 5, padding=2))
    return add_operator("concat", *pools, axis=1)


def build_roi_program():
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("float32", FEATURE_MAP.shape))
    rois = module.add_parameter("rois", migx.Shape("float32", ("R", 4)))
    index = module.add_parameter("index", migx.Shape("int64", ("R",)))
    y = migx.roi_align(x, rois, index, 2, 1.0)
    module.add_return([y])
    return program, module, y


def make_feeds(count=3):
    return dict(zip(["x", "rois", "index"], [FEATURE_MAP, *make_random_boxes(count, (8, 8))], strict=True))
