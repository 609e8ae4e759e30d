"""How each operator's plan divides among many cores, measured on one; and its gain from the cores that are present."""

import argparse
import functools
import os
import re
from typing import Any

import numpy as np

import migx
from benchmarks.engines import make_migx_call
from benchmarks.runner import measure_median_seconds
from benchmarks.samplers import OPERATORS, draw_sampler_case, make_sampler_call
from benchmarks.workloads import load_workloads, make_inputs

MIN_SECONDS = 2e-3  # on one thread


def capture_operator(call: Any) -> tuple[Any, list[np.ndarray]]:
    """Return the operator that `call` runs and its inputs, from the instruction that it adds to a module."""
    module = migx.Module()
    args = [module.add_literal(arg) if isinstance(arg, np.ndarray) else arg for arg in call.args]
    result = call.func(*args, **call.keywords)
    instruction = result[0].inputs[0] if isinstance(result, tuple) else result
    return instruction.op, [item.op.value for item in instruction.inputs]


def measure_on_device(call: Any, device: migx.Device) -> float:
    with device:
        return min(measure_median_seconds(call, 0.02) for _ in range(3))


def measure_planning(op: Any, inputs: list[np.ndarray], device: migx.Device) -> float:
    """Return the seconds that each call spends on its plan. RoiAlign builds some of its tables there, in parallel."""
    if not isinstance(op, migx.ops.TiledOperation):
        return measure_on_device(functools.partial(op.create_kernel_plan, inputs, device), device)
    arrays, launch = op.get_or_create_launch(inputs, device)
    return measure_on_device(functools.partial(launch.get_plan_for_values, arrays), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--tiles", type=int, default=16)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    cases = load_workloads(args.only)
    cases += [draw_sampler_case(op, 1e7, rng) | {"name": op} for op in OPERATORS if re.search(args.only, op)]
    print(f"| Workload | One thread, ms | Tiles | Balance | Work | Planning | Bound | {os.cpu_count()} threads |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for case in cases:
        is_sampler = case["op"] in OPERATORS
        call = make_sampler_call("migx", case, 0) if is_sampler else make_migx_call(case, make_inputs(case), 0)
        devices = migx.Device(tiles=1, threads=1), migx.Device(tiles=args.tiles, threads=1), migx.Device()
        single, divided, parallel = (measure_on_device(call, device) for device in devices)
        if single < MIN_SECONDS:
            continue
        op, inputs = capture_operator(call)
        plan, planning = op.plan(inputs, devices[1]), measure_planning(op, inputs, devices[1])
        bound = single / (planning + (divided - planning) / (plan.tiles_used * plan.balance))
        print(
            f"| {case['name']} | {1e3 * single:.3g} | {plan.tiles_used} | {plan.balance:.2f} | {divided / single:.2f}x "
            f"| {planning / divided:.1%} | {bound:.1f}x | {single / parallel:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
