"""`plan --plot`: each source's share and laps, and the batch size, over a run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import numerals, printable
from shardeck._cli.steps import Course
from shardeck._cli.timelines import Timeline
from shardeck._orders import Order
from shardeck._recipes import Leg

_POINTS = 1000
# One for each of matplotlib's colours. Beyond that, the smallest sources are drawn as one.
_MOST_SOURCES = 10

_Lines = dict[str, NDArray[np.float64]]


@contextmanager
def _figure(path: Path) -> Iterator[Any]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    figure = Figure(layout="constrained")
    if (suffix := path.suffix[1:].lower()) not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot {path} must end in a picture's type, such as .png, .svg or .pdf")
    yield figure
    figure.savefig(path, format=suffix, dpi=120)


def draw(run: Timeline, path: Path) -> None:
    with _figure(path) as figure:
        sources = len(run.order.sources.sizes) if run.order.sources else 1
        # A point costs a pass over the sources.
        course = run.course(max(min(_POINTS, 10**6 // sources), 10))
        _draw_panels(figure, course, *_lines(run.order, course))


def draw_recipe(legs: list[Leg], sources: Iterable[str], path: Path) -> None:
    """Every stage is equally wide, since the later ones would otherwise be slivers."""
    names = [name for name in sources if any(name in leg.uses for leg in legs)]
    # Each stage has a point at either end, as laps may jump between two stages.
    tokens, laps = np.zeros((2, len(names), 2 * len(legs)))
    sizes = []
    for number, leg in enumerate(legs):
        for row, name in enumerate(names):
            if use := leg.uses.get(name):
                tokens[row, 2 * number : 2 * number + 2] = use.tokens
                since = 2 * number if laps[row].any() else 0
                laps[row, since:], laps[row, 2 * number + 1 :] = use.before.laps, use.after.laps
        before = leg.schedule.samples_before
        for first, size in leg.sizes:
            time = number + (before(first) - before(leg.start)) / leg.rows
            sizes.append((time, size * leg.stage.seq_len))
    times = [end for number in range(len(legs)) for end in (number, number + 1)]
    shares = (tokens / tokens.sum(0))[:, :-1]
    lines = _largest(list(map(printable, names)), shares, laps, shares.sum(1))
    with _figure(path) as figure:
        top, _, bottom = _draw_panels(figure, Course("", times, (), sizes), *lines)
        top.set_ylabel("share of tokens (%)")
        bottom.set_ylabel("tokens an update")
        bottom.yaxis.set_major_formatter(lambda size, _: numerals.brief(size))
        labels = (
            f"{_literal(printable(leg.stage.name))}\n{numerals.brief(leg.tokens)} tokens\n"
            f"of length {leg.stage.seq_len:,}"
            for leg in legs
        )
        bottom.set_xticks(np.arange(len(legs)) + 0.5, list(labels))
        for panel in figure.axes:
            panel.tick_params(axis="x", length=0)
            for number in range(1, len(legs)):
                panel.axvline(number, color="black", linewidth=0.5)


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
    return _largest(names, shares, laps, weights[:, -1])


def _largest(names: list[str], shares: Any, laps: Any, sizes: Any) -> tuple[_Lines, _Lines]:
    if len(names) <= _MOST_SOURCES:
        return dict(zip(names, shares, strict=True)), dict(zip(names, laps, strict=True))
    kept, rest = np.split(np.argsort(-sizes, kind="stable"), [_MOST_SOURCES - 1])
    others = f"{len(rest):,} others\n(laps: the most)"
    return (
        {names[at]: shares[at] for at in kept} | {others: shares[rest].sum(0)},
        {names[at]: laps[at] for at in kept} | {others: laps[rest].max(0)},
    )


def _draw_panels(figure: Any, course: Course, shares: _Lines, laps: _Lines) -> Any:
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
    return panels


def _literal(name: str) -> str:
    """matplotlib takes $ for mathematics, and hides a label that starts with _."""
    return " " * name.startswith("_") + name.replace("$", r"\$")
