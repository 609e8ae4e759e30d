"""Time migx beside its peers, and print a Markdown table.

Each engine has a process of its own, so that no thread pool spins on another's cores. They alternate;
an engine's time is its best round's median. A peer counts only where its values agree with migx's.
"""

import argparse
import functools
import math
import os
from typing import Any

import numpy as np

from benchmarks import families
from benchmarks.engines import ENGINES, Call
from benchmarks.runner import EngineRunner
from benchmarks.workloads import Case, jitter_sizes, load_workloads, make_inputs
from migx.device.launch_cache import clear_launches

FIRST_CALL_SUFFIX = ", first call"


def sample_result(case: Case, result: Any) -> np.ndarray:
    result = result[-1] if isinstance(result, tuple | list) else result
    values = np.asarray(result.detach() if hasattr(result, "detach") else result)
    if case["op"] == "nms" and values.ndim == 2:
        values = values[values[:, 2] >= 0, 2]
    if case.get("indices"):
        values = values % math.prod(case["shape"][2:])  # PyTorch counts within a plane
    return values.flat[np.random.default_rng(1).integers(0, values.size, 20000)].astype(np.float64)


def results_agree(case: Case, engine: str, peer_result: np.ndarray, migx_result: np.ndarray) -> bool:
    tolerance, min_fraction = {"uint8": (2, 0.99), "float16": (1e-2, 1)}.get(case.get("dtype", ""), (2e-3, 1))
    return engine in ("scipy", "copy") or np.mean(np.abs(peer_result - migx_result) <= tolerance) >= min_fraction


def call_with_empty_caches(call: Call) -> Any:
    """Time a shape's first call. That includes freeing the previous launch, as a full cache would."""
    clear_launches()
    return call()


def prepare_call(engine: str, case: Case, threads: int) -> tuple[Call, np.ndarray]:
    call = ENGINES[engine.removesuffix(FIRST_CALL_SUFFIX)](case, make_inputs(case), threads)
    if engine.endswith(FIRST_CALL_SUFFIX):
        call = functools.partial(call_with_empty_caches, call)
    return call, sample_result(case, call())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    parser.add_argument("--fresh", type=int, help="a seed with which to change every size by up to 30%%")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each round")
    parser.add_argument("--chart", help="an image file in which to draw the speed-ups")
    args, speed_ups, first_speed_ups = parser.parse_args(), {}, {}
    print("| Workload | migx, ms | First call | Copy, ms | Fastest other | Its ms | Speed-up | Over PyTorch |")
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    with EngineRunner([*ENGINES, f"migx{FIRST_CALL_SUFFIX}"], prepare_call, args.threads) as engines:
        for base_case in load_workloads(args.only):
            case = base_case if args.fresh is None else jitter_sizes(base_case, args.fresh)
            times = engines.measure_milliseconds(
                case, functools.partial(results_agree, case), args.rounds, args.seconds
            )
            migx_time, copy = times.pop("migx"), f"{times.pop('copy'):.3g}" if "copy" in times else ""
            first_time = times.pop(f"migx{FIRST_CALL_SUFFIX}")
            peer = min(times, key=times.__getitem__, default=None)
            peer_columns = f"{peer} | {times[peer]:.3g} | {times[peer] / migx_time:.1f}x" if peer else "none agrees | |"
            over_torch = f"{times['torch'] / migx_time:.1f}x" if "torch" in times else ""
            migx_columns = f"{migx_time:.3g} | {first_time:.3g} | {copy}"
            print(f"| {case['name']} | {migx_columns} | {peer_columns} | {over_torch} |", flush=True)
            first_speed_ups |= {case["name"]: times[peer] / first_time} if peer else {}
            speed_ups |= {case["name"]: times[peer] / migx_time} if peer else {}
    families.print_table(families.group_by_family(speed_ups), families.group_by_family(first_speed_ups))
    if args.chart:
        families.draw_chart(families.group_by_family(speed_ups), args.chart)


if __name__ == "__main__":
    main()
