"""For each workload: the gain from all threads over one, and the peak memory beyond the result (Linux only)."""

import argparse
import re
from pathlib import Path

import migx
from benchmarks.engines import make_migx_call
from benchmarks.runner import measure_median_seconds
from benchmarks.workloads import load_workloads, make_inputs


def read_resident_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the workloads' names")
    devices = migx.Device(threads=1), migx.Device()
    print(f"| Workload | {devices[1].threads} threads over 1 | MiB beyond the result |\n|---|--:|--:|")
    for case in load_workloads(parser.parse_args().only):
        call = make_migx_call(case, make_inputs(case), 0)
        migx.empty_cache()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, result = read_resident_mib("VmRSS"), call()
        size = sum(output.nbytes for output in result) if isinstance(result, tuple) else result.nbytes
        extra = max(0, read_resident_mib("VmHWM") - before - size / 2**20)
        del result
        times = [[], []]
        for _ in range(4):
            for device, samples in zip(devices, times, strict=True):
                with device:
                    samples.append(measure_median_seconds(call, 0.05))
        print(f"| {case['name']} | {min(times[0]) / min(times[1]):.2f}x | {extra:.1f} |", flush=True)


if __name__ == "__main__":
    main()
