from collections.abc import Iterable
from typing import Any

from migx.dtypes import Array
from migx.ir.executable import Step, TraceCallback

class Runner:
    def __init__(
        self,
        parameter_names: Iterable[str],
        steps: list[Step],
        constants: list[Any],
        returns: list[tuple[int, bool]],
        may_warn: bool,
        uses_schedules: bool,
    ) -> None: ...
    def validate_feeds(self, feeds: Any) -> list[Array]: ...
    def run(self, feeds: Any, watch: TraceCallback | None = None) -> list[Array]: ...
