"""`plan --plot`: each source's share and laps, and the batch size, over a run."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import printable
from shardeck._cli.timelines import Course, Timeline
from shardeck._orders import Order

_POINTS = 1000
# One for each of matplotlib's colours. Beyond that, the smallest sources are drawn as one.
_MOST_SOURCES = 10

_Lines = dict[str, NDArray[np.float64]]


def draw(run: Timeline, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    figure = Figure(layout="constrained")
    if (suffix := path.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot {path} must end in a picture's type, such as .png, .svg or .pdf")
    sources = len(run.order.sources.sizes) if run.order.sources else 1
    # A point costs a pass over the sources.
    course = run.course(max(min(_POINTS, 10**6 // sources), 10))
    _draw_panels(figure, course, *_lines(run.order, course))
    figure.savefig(path, format=suffix, dpi=120)


def _lines(order: Order, course: Course) -> tuple[_Lines, _Lines]:
    """By source: its intended share between two points, and its laps at each."""
    positions = np.array(course.positions, np.float64)
    usages = [order.usage_before(position) for position in course.positions[1:]]
    if not usages or not usages[0]:
        return {}, {"dataset": positions / max(order.dataset_size, 1)}
    names = ["source " * use.source.isdigit() + printable(use.source) for use in usages[0]]
    start = [0.0] * len(names)
    weights = np.array([start, *([use.weight for use in usage] for usage in usages)]).T
    laps = np.array([start, *([use.laps for use in usage] for usage in usages)]).T
    shares = (np.diff(weights * positions) / np.diff(positions)).clip(0, 1)
    if len(names) <= _MOST_SOURCES:
        return dict(zip(names, shares, strict=True)), dict(zip(names, laps, strict=True))
    kept, rest = np.split(np.argsort(-weights[:, -1], kind="stable"), [_MOST_SOURCES - 1])
    others = f"{len(rest):,} others\n(laps: the most)"
    return (
        {names[at]: shares[at] for at in kept} | {others: shares[rest].sum(0)},
        {names[at]: laps[at] for at in kept} | {others: laps[rest].max(0)},
    )


def _draw_panels(figure: Any, course: Course, shares: _Lines, laps: _Lines) -> None:
    count = 1 + bool(shares) + bool(course.batch_sizes)
    figure.set_size_inches(9, 1 + 2.2 * count)
    panels = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
    top, middle, bottom = panels[0], panels[1 if shares else 0], panels[-1]
    if shares:
        heights = [100 * np.append(share, share[-1]) for share in shares.values()]
        top.stackplot(course.times, heights, labels=list(map(_literal, shares)), step="post")
        top.set(ylabel="share of samples (%)", ylim=(0, 100))
    for name, line in laps.items():
        middle.plot(course.times, line, label=_literal(name))
    middle.set(ylabel="laps", ylim=(0, None))
    if course.batch_sizes:
        times, sizes = zip(*course.batch_sizes, strict=True)
        bottom.step([*times, course.times[-1]], [*sizes, sizes[-1]], where="post", color="black")
        bottom.set(ylabel="global batch size", ylim=(0, 1.1 * max(sizes)))
    for panel in panels:
        for at, (start, stop) in enumerate(course.skipped):
            panel.axvspan(start, stop, color="black", alpha=0.25, label=None if at else "skipped")
        if course.saved is not None:
            panel.axvline(course.saved, color="black", linestyle=":", label="saved state")
        panel.set_xlim(0, course.times[-1] or 1)
        panel.spines[["top", "right"]].set_visible(False)
    bottom.set_xlabel(course.axis)
    figure.legend(*top.get_legend_handles_labels(), loc="outside right upper", frameon=False)


def _literal(name: str) -> str:
    """matplotlib takes $ for mathematics, and hides a label that starts with _."""
    return " " * name.startswith("_") + name.replace("$", r"\$")
