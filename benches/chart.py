"""The README's chart of the headline ratios."""

from pathlib import Path

from matplotlib.figure import Figure

from benches.harness import Row, figure


def draw(rows: list[Row], path: Path) -> None:
    shown = sorted((row.peer / row.ours, row.headline) for row in rows if row.headline)
    chart = Figure(figsize=(7, 0.55 * len(shown) + 0.9), dpi=110, layout="constrained")
    axes = chart.subplots()
    bars = axes.barh([label for _, label in shown], [ratio for ratio, _ in shown], color="#2a6f97")
    axes.bar_label(bars, [f"{figure(ratio)}x" for ratio, _ in shown], padding=4)
    axes.set_xlabel("times faster than the peer")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path)
