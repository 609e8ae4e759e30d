"""Summarizes the workloads' speed-ups by family, in a table and in a chart."""

import re
from collections.abc import Mapping
from statistics import geometric_mean

FAMILIES = {
    "RoiAlign": "roi-(?!grad)",
    "RoiAlign's gradient": "roi-grad",
    "Pooling": "max|avg|lp",
    "Resizing": "resize-(?!cubic-volume)",  # there, only SciPy's spline compares
    "NMS": "nms",
}


def group_by_family(speed_ups: Mapping[str, float]) -> dict[str, list[float]]:
    groups = {
        family: [ratio for name, ratio in speed_ups.items() if re.match(pattern, name)]
        for family, pattern in FAMILIES.items()
    }
    return {family: ratios for family, ratios in groups.items() if ratios}


def print_table(families: Mapping[str, list[float]], first_calls: Mapping[str, list[float]]) -> None:
    print("\n| Family | Workloads | Minimum | Geometric mean | Maximum | Mean of first calls |")
    print("|---|--:|--:|--:|--:|--:|")
    for family, ratios in families.items():
        figures = min(ratios), geometric_mean(ratios), max(ratios), geometric_mean(first_calls[family])
        print(f"| {family} | {len(ratios)} | {' | '.join(f'{figure:.1f}x' for figure in figures)} |")


def draw_chart(families: Mapping[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    for row, ratios in enumerate(families.values()):
        mean = geometric_mean(ratios)
        axes.barh(row, mean - 1, left=1, height=0.7, color="#b9d5f0")
        axes.plot(ratios, [row] * len(ratios), "o", color="#1b5e9c", markersize=4, alpha=0.7)
        axes.text(1.01, row, f"{mean:.1f}x", va="center", weight="bold", transform=axes.get_yaxis_transform())
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(families)), list(families))
    axes.set_xlabel("Speed-up over the fastest other library. Dots are workloads; bars are their geometric means.")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None} if path.endswith(".png") else None)
