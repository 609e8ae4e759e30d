"""Looks for slow cases: random calls through each of migx's interfaces, beside the fastest peer."""

import argparse
import functools
import json
import math
import os
import re
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks import engines
from benchmarks.operators import results_agree, sample_result
from benchmarks.runner import Call, EngineRunner
from benchmarks.samplers import OPERATORS, draw_sampler_case, make_sampler_call
from benchmarks.workloads import Case, make_inputs

INTERFACES = {"migx": "a function", "migx program": "a program", "migx torch": "migx.torch"}
PEERS = ["torch", "onnxruntime", "openvino", "opencv"]
TYPICAL_ELEMENT_COUNT = 1_000_000
SAMPLER_FRACTION = 0.4


def draw_case(rng: np.random.Generator) -> Case:
    def choose(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    if rng.random() < SAMPLER_FRACTION:
        return draw_sampler_case(choose(*OPERATORS), TYPICAL_ELEMENT_COUNT * 10 ** rng.uniform(-3, 1), rng)
    op = choose(*["max_pool", "avg_pool"] * 2, *["resize"] * 4, "roi_align", "roi_align", "lp_pool", "nms")
    elements = TYPICAL_ELEMENT_COUNT * 10 ** rng.uniform(-3, 1)
    if op == "nms":
        return {"op": op, "shape": [1, 3, 800, 1216], "rois": 5 + int(elements**0.6), "box_side": [32, 400], "iou": 0.5}
    rank = 2 if op == "roi_align" else choose(1, 2, 2, 2, 2, 2, 3)
    batch, channels = choose(1, 1, 1, 2, 8), choose(1, 3, 3, 4, 16, 21, 64, 96, 256, 512)
    side = (elements / batch / channels) ** (1 / rank)
    spatial_shape = [max(7, round(side * rng.uniform(0.7, 1.4))) for _ in range(rank)]
    case: Case = {
        "op": op,
        "shape": [batch, channels, *spatial_shape],
        "layout": choose("nchw", "nchw", "nhwc" * (rank > 1)),
    }
    case["dtype"] = choose(
        *["float32"] * 6, "float16", "float64", "uint8" if op in ("resize", "max_pool") else "float32"
    )
    if op == "roi_align":
        bins = choose(7, 7, 14, 28 if channels < 64 else 7)
        count = int(np.clip(elements / channels / bins**2, 1, 2000))
        sides = {"spatial_scale": 0.25, "box_side": [8, 3 * min(spatial_shape)], "sampling_ratio": choose(0, 2, 2)}
        return case | sides | {"rois": count, "output_size": [bins, bins], "grad": choose(False, False, True)}
    if op == "resize":
        mode, scale = (
            choose("nearest", "linear", "linear", "cubic" if rank == 2 else "linear"),
            2 ** rng.uniform(-2.5, 1.5),
        )
        scale = choose(0.5, 2, 2) if mode == "nearest" or rng.random() < 0.3 else scale
        case |= {"mode": mode, "size": [max(1, round(n * scale)) for n in spatial_shape]}
        if mode != "nearest":
            case |= choose({}, {}, {"align_corners": True}, {"antialias": True} if rank == 2 and scale < 1 else {})
    elif op != "lp_pool" and rng.random() < 0.2:
        case["adaptive"] = [choose(1, 1, 2, 6, 7)] * rank
    else:
        kernel = min(choose(2, 2, 3, 3, 3, 4, 5, 7, 9 if rank < 3 else 2), *spatial_shape)
        pad = 0 if op == "lp_pool" else choose(0, kernel // 2)
        case |= {"kernel": [kernel] * rank, "stride": [choose(1, 2, kernel)] * rank, "pad": [pad] * rank}
        case |= {"p": 2} if op == "lp_pool" else {"indices": op == "max_pool" and rng.random() < 0.15}
    differentiable = op != "lp_pool" and case["dtype"] != "uint8" and "adaptive" not in case and not case.get("indices")
    return (
        case | {"grad": "with search" if op == "max_pool" else True} if differentiable and rng.random() < 0.15 else case
    )


def make_program_call(call: Any) -> Call:
    """Return the function's `call`, with parameters in place of its arrays."""
    import migx

    program, feeds = migx.Program(), {f"in{i}": a for i, a in enumerate(call.args) if isinstance(a, np.ndarray)}
    add = program.get_main_module().add_parameter
    args = [add(f"in{i}", migx.Shape.of(a)) if f"in{i}" in feeds else a for i, a in enumerate(call.args)]
    call.func(*args, **call.keywords)
    for _ in range(2):
        program.run(feeds)
    return functools.partial(program.run, feeds)


def prepare_call(engine: str, case: Case, threads: int) -> tuple[Call, np.ndarray]:
    try:
        if engine == "migx torch":
            import migx.torch

            migx.torch.enable()
        name = "migx" if engine == "migx program" else engine.removeprefix("migx ")
        if case["op"] in OPERATORS:
            call = make_sampler_call(name, case, threads)
        else:
            call = engines.ENGINES[name](case, make_inputs(case), threads)
        call = make_program_call(call) if engine == "migx program" else call
        return call, sample_result(case, call())
    except RuntimeError as error:  # PyTorch lacks some types
        raise NotImplementedError from error


def print_summary(rows: list[tuple[Case, dict[str, float]]]) -> None:
    print("| Through | Calls | Geometric mean | At least 2x, or within 1.25 copies | 10% and 5 µs slower | And 10 µs |")
    print("|---|--:|--:|--:|--:|--:|")
    comparisons = [(engine, label, PEERS) for engine, label in INTERFACES.items()]
    for engine, label, peers in [*comparisons, ("migx torch", "migx.torch, beside PyTorch alone", ["torch"])]:
        compared = [times for _, times in rows if engine in times and get_fastest_time(times, peers) < math.inf]
        timed = [(times[engine], get_fastest_time(times, peers), times.get("copy", 0)) for times in compared]
        if not timed:
            continue
        mean = statistics.geometric_mean(peer / migx_time for migx_time, peer, _ in timed)
        target_fraction = np.mean([migx_time <= max(peer / 2, 1.25 * copy) for migx_time, peer, copy in timed])
        counts = [sum(time > max(peer + ms, 1.1 * peer) for time, peer, _ in timed) for ms in (0.005, 0.01)]
        print(f"| {label} | {len(timed)} | {mean:.1f}x | {target_fraction:.0%} | {counts[0]} | {counts[1]} |")


def get_fastest_time(times: dict[str, float], peers: Sequence[str] = PEERS) -> float:
    return min((times[peer] for peer in peers if peer in times), default=math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--worst", type=int, default=15, help="how many of the worst calls to list")
    parser.add_argument("--json", help="a file for every call's times")
    parser.add_argument("--torch", action="store_true", help="time only the functions, migx.torch and PyTorch")
    args = parser.parse_args()
    rng, rows = np.random.default_rng(args.seed), []
    engine_names = ["migx", "migx torch", "torch"] if args.torch else [*INTERFACES, *PEERS]
    with EngineRunner([*engine_names, "copy"], prepare_call, args.threads) as runner:
        for case in (draw_case(rng) for _ in range(args.calls)):
            if not re.search(args.only, case["op"]):
                continue
            times = runner.measure_milliseconds(
                case, functools.partial(results_agree, case), rounds=3, seconds=0.006, pause=0.012
            )
            rows += [(case, times)] if get_fastest_time(times) < math.inf else []
    if args.json:
        with open(args.json, "w") as file:
            json.dump(rows, file)
    print_summary(rows)
    print("\nThe smallest speed-ups of the functions:")
    for case, times in sorted(rows, key=lambda row: get_fastest_time(row[1]) / row[1]["migx"])[: args.worst]:
        print(f"{get_fastest_time(times) / times['migx']:.2f}x, {times['migx']:.3g} ms: {json.dumps(case)}")


if __name__ == "__main__":
    main()
