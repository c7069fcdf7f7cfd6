"""The README's chart of the headline ratios."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benches.harness import Row, figure

STYLES = {
    "beside the familiar peer": {"facecolor": "#a9c6d8"},
    "beside the fastest peer": {"facecolor": "#2a6f97"},
    "modelled, not measured": {"facecolor": "white", "edgecolor": "#2a6f97", "hatch": "///"},
}
FAMILIAR, FASTEST, MODELLED = STYLES.values()


def draw(rows: list[Row], path: Path) -> None:
    tasks: dict[str, list[Row]] = {}
    for row in sorted((row for row in rows if row.headline), key=lambda row: row.is_modelled):
        tasks.setdefault(str(row.headline), []).append(row)
    chart = Figure(figsize=(8, 0.55 * len(tasks) + 1.2), dpi=110, layout="constrained")
    axes = chart.subplots()
    for place, own in enumerate(tasks.values()):
        for turn, row in enumerate(sorted(own, key=lambda row: -row.peer)):
            style = MODELLED if row.is_modelled else FASTEST if turn == len(own) - 1 else FAMILIAR
            ratio, at = row.peer / row.ours, place + 0.4 * (turn - (len(own) - 1) / 2)
            axes.barh(at, ratio - 1, 0.38, left=1, **style)
            label = f" {figure(ratio)}x beside {row.peer_name}"
            axes.text(max(ratio, 1), at, label, va="center", fontsize=9)
    axes.set_yticks(range(len(tasks)), list(tasks))
    axes.set(xscale="log", xlim=(0.2, 400), xlabel="times as fast as the peer")
    axes.set_xticks(ticks := [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(label=label, **style) for label, style in STYLES.items()]
    chart.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    chart.savefig(path)
