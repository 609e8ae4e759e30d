"""Times engines alternately, each in a process of its own, so that no thread pool spins on another's cores."""

import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self

Call = Callable[[], Any]
# From an engine's name, a workload and a thread count to a call, and a sample of its result.
Prepare = Callable[[str, Any, int], tuple[Call, Any]]


def measure_median_seconds(call: Call, seconds: float) -> float:
    start = time.perf_counter()
    call()
    if (first_seconds := time.perf_counter() - start) > 10 * seconds + 0.1:  # far too slow to be worth repeating
        return first_seconds
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _serve(engine: str, prepare: Prepare, threads: int, pipe: Connection) -> None:
    """Reply to a workload with a sample of its result, and to a duration in seconds with the median time."""
    call: Any = None
    while (message := pipe.recv()) is not None:
        if isinstance(message, float):
            pipe.send(measure_median_seconds(call, message))
            continue
        try:
            call, sample = prepare(engine, message, threads)
        except Exception as error:
            if isinstance(error, ImportError) or (engine.startswith("migx") and type(error) is not NotImplementedError):
                raise
            sample = None
        pipe.send(sample)


class EngineRunner:
    """Runs each engine in its own process. The others' results must agree with the first engine's."""

    def __init__(self, names: Sequence[str], prepare: Prepare, threads: int) -> None:
        os.environ.update(OMP_NUM_THREADS=str(threads), ORT_DISABLE_TELEMETRY="1")
        context, self.names, self._pipes = multiprocessing.get_context("spawn"), names, {}
        for name in names:
            self._pipes[name], child_pipe = context.Pipe()
            context.Process(target=_serve, args=(name, prepare, threads, child_pipe), daemon=True).start()
            child_pipe.close()

    def measure_milliseconds(
        self,
        workload: Any,
        results_agree: Callable[[str, Any, Any], bool],
        rounds: int,
        seconds: float,
        pause: float = 0.05,
    ) -> dict[str, float]:
        """Return the best round's median for each engine that supports `workload`. `pause` lets threads sleep."""
        samples = {}
        for name, pipe in self._pipes.items():
            pipe.send(workload)
            if (sample := pipe.recv()) is not None:
                samples[name] = sample
        times = {name: math.inf for name in samples if results_agree(name, samples[name], samples[self.names[0]])}
        for _ in range(rounds):
            for name in times:
                time.sleep(pause)
                self._pipes[name].send(float(seconds))
                times[name] = min(times[name], self._pipes[name].recv() * 1e3)
        return times

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for pipe in self._pipes.values() if error is None else ():
            pipe.send(None)
