"""A view of the vertices that the executor runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from migx.device.device import Device
from migx.kernels.runtime.executor import KernelPlan

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Vertex:
    """One task of a `Plan`: on tile number `tile`, it computes `output[output_box]` from `input[input_box]`.

    `input_box` refers to the first input. `scratch_bytes` is the tile memory that the task needs. `cost` is the
    planner's estimate of its run time; only ratios of costs are meaningful. `level` is the index of the feature map
    that the boxes refer to, for operators with several.
    """

    tile: int
    output_box: Box
    input_box: Box
    scratch_bytes: int
    cost: int
    level: int

    def __str__(self) -> str:
        boxes = [", ".join(f"{span.start}:{span.stop}" for span in box) for box in (self.output_box, self.input_box)]
        return f"tile {self.tile}: [{boxes[0]}] from [{boxes[1]}], {self.scratch_bytes:,} bytes of scratch"


@dataclass(frozen=True, repr=False)
class Plan:
    """The partition of a call of operator `name` into `vertices` on `device`.

    The output boxes of the vertices are disjoint and cover the output. `kernel` names the selected kernel.

    RoiAlign reorders its ROIs: index i along the ROI axis of a vertex refers to row `row_order[i]`.
    """

    name: str
    device: Device
    vertices: Sequence[Vertex]
    row_order: Sequence[int] | None
    kernel: str

    @classmethod
    def from_kernel_plan(
        cls, name: str, device: Device, kernel_plan: KernelPlan, output_rank: int, input_rank: int
    ) -> "Plan":
        """Convert the vertex table of `kernel_plan`, with boxes of `output_rank` and `input_rank` axes."""

        def make_box(region: Any, rank: int) -> Box:
            return tuple(map(slice, region["begin"][:rank].tolist(), region["end"][:rank].tolist()))

        vertices = [
            Vertex(
                int(row["tile"]),
                make_box(row["output"], output_rank),
                make_box(row["input"], input_rank),
                int(row["scratch"]),
                int(row["cost"]),
                int(row["level"]),
            )
            for row in kernel_plan.get_vertex_table()
        ]
        return cls(name, device, vertices, kernel_plan.get_row_order(), kernel_plan.describe_kernel())

    @property
    def tiles_used(self) -> int:
        """The number of tiles that have at least one vertex."""
        return len({vertex.tile for vertex in self.vertices})

    @property
    def peak_scratch(self) -> int:
        """The maximum `scratch_bytes` of any vertex."""
        return max((vertex.scratch_bytes for vertex in self.vertices), default=0)

    @property
    def balance(self) -> float:
        """The mean cost of the used tiles divided by the maximum; 1 is a perfect load balance."""
        costs: Counter[int] = Counter()
        for vertex in self.vertices:
            costs[vertex.tile] += vertex.cost
        return costs.total() / (len(costs) * max(costs.values())) if costs.total() else 1.0

    def __repr__(self) -> str:
        return (
            f"{self.name}: {len(self.vertices)} vertices on {self.tiles_used} of {self.device.tiles} tiles, "
            f"balance {self.balance:.2f}, peak scratch {self.peak_scratch:,} of {self.device.tile_bytes:,} bytes, "
            f"kernel {self.kernel}"
        )

    def __str__(self) -> str:
        omitted = [f"and {len(self.vertices) - 16} more"] if len(self.vertices) > 16 else []
        return "\n  ".join([repr(self), *map(str, self.vertices[:16]), *omitted])
