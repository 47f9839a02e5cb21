"""The four kinds of figure, drawn for the page and for a paper alike."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lm_eval_icl_select.analysis.text import printable, short_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours. Each has a marker too, for those who cannot tell them apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvP<X>*h"
_GREY = "#666666"
_WIDTH, _HEIGHT = 4.2, 3.0
_MAX_VECTOR_POINTS = 1000
_MAX_LEVELS = 64
_STYLE = {
    "text.parse_math": False,  # A `$` in a label is a dollar sign.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "icl-select",
    "pdf.fonttype": 42,  # Many journals refuse Type 3 fonts.
}


@dataclass(frozen=True)
class Chart:
    name: str
    """For its file."""
    description: str
    draw: Callable[[Axes], None]
    height: float = _HEIGHT
    """In inches, without the legend."""


class ChartPoint(NamedTuple):
    series: str
    level: str
    """Empty for a baseline, which is drawn as a line across all levels."""
    value: float
    interval: Sequence[float]
    x: float | None = None


def render(chart: Chart, format: str) -> bytes:
    # Here, so that only what draws pays for loading it.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # In an SVG, the viewer's own fonts supply them.
        warnings.filterwarnings("ignore" if format == "svg" else "once", "Glyph .* missing")
        figure = Figure(figsize=(_WIDTH, chart.height), layout="constrained")
        chart.draw(axes := figure.add_subplot())
        handles, names = axes.get_legend_handles_labels()
        if len(names) > 1:
            columns = max(min(len(names), 50 // (7 + max(map(len, names)))), 1)
            figure.set_figheight(chart.height + 0.2 * math.ceil(len(names) / columns))
            figure.legend(handles, names, loc="outside lower center", ncols=columns)
        file = io.BytesIO()
        undated = {"Date" if format == "svg" else "CreationDate": None}
        figure.savefig(file, format=format, dpi=200, metadata=undated)
    return file.getvalue()


def interval_chart(
    name: str, points: Sequence[ChartPoint], value_name: str, level_name: str
) -> Chart:
    """A line for each level, from the top, or for an even sample of very many."""
    all_levels = list(dict.fromkeys(point.level for point in points if point.level))
    levels = all_levels[:: max(math.ceil(len(all_levels) / _MAX_LEVELS), 1)]
    level_name += f" ({len(levels)} of {len(all_levels):,})" * (levels != all_levels)
    labels = [_wrapped(level, 24) for level in levels]
    all_series = _by_series([point for point in points if point.level in levels])

    def draw(axes: Axes) -> None:
        for number, (series_points, style) in enumerate(
            zip(all_series, _styles(all_series), strict=True)
        ):
            shift = 0.7 * ((number + 0.5) / len(all_series) - 0.5)
            positions = [levels.index(point.level) + shift for point in series_points]
            lows, highs = np.transpose([point.interval for point in series_points])
            axes.hlines(positions, lows, highs, style["color"])
            axes.plot([point.value for point in series_points], positions, linestyle="", **style)
        for baseline in (point for point in points if not point.level):
            axes.axvline(baseline.value, color=_GREY, linestyle="--", label=baseline.series)
            axes.axvspan(*baseline.interval, color=_GREY, alpha=0.1, linewidth=0)
        axes.set_yticks(range(len(levels)), labels)
        axes.set(ylim=(len(levels) - 0.5, -0.5), ylabel=level_name)
        axes.set_xlabel(_wrapped(value_name, 32))
        axes.locator_params("x", nbins=5)
        axes.grid(axis="x")

    text_height = 0.36 if any("\n" in label for label in labels) else 0.24
    height = max(0.7 + len(levels) * max(text_height, 0.13 * len(all_series)), 1.9)
    return Chart(name, f"{value_name} by {level_name.lower()}", draw, height)


def line_chart(name: str, points: Sequence[ChartPoint], value_name: str, x_name: str) -> Chart:
    """Over a logarithmic axis. A series with no `x` is a level line."""
    all_series = _by_series(points)

    def draw(axes: Axes) -> None:
        for number, (series_points, style) in enumerate(
            zip(all_series, _styles(all_series), strict=True)
        ):
            if series_points[0].x is None:
                axes.axhline(
                    series_points[-1].value,
                    linestyle="--",
                    color=style["color"],
                    label=style["label"],
                )
                continue
            shift = 1.03 ** (number - (len(all_series) - 1) / 2)
            xs = [shift * (point.x or 0) for point in series_points]
            lows, highs = np.transpose([point.interval for point in series_points])
            axes.vlines(xs, lows, highs, style["color"], alpha=0.45)
            axes.plot(xs, [point.value for point in series_points], **style)
        _log_axis(axes, [point.x for point in points if point.x])
        axes.set(xlabel=x_name, ylabel=_wrapped(value_name, 32))
        axes.grid(axis="y")

    return Chart(name, f"{value_name} against {x_name.lower()}", draw)


def scatter_chart(
    name: str, xs: ArrayLike, ys: ArrayLike, x_name: str, y_name: str, is_log: bool = False
) -> Chart:
    """With the least-squares line."""
    x, y = np.asarray(xs), np.asarray(ys)

    def draw(axes: Axes) -> None:
        is_dense = len(x) > _MAX_VECTOR_POINTS
        size, alpha = (2, 0.25) if is_dense else (4, 0.6)
        axes.plot(x, y, "o", c=_COLOURS[0], ms=size, mew=0, alpha=alpha, rasterized=is_dense)
        along = np.log(x) if is_log else x
        if np.ptp(along) > 1e-9:
            line = np.polynomial.Polynomial.fit(along, y, 1)
            axes.plot([x.min(), x.max()], line(np.array([along.min(), along.max()])), c=_COLOURS[1])
        if is_log:
            _log_axis(axes, [x.min(), x.max()], ticks_at_values=False)
        else:
            axes.locator_params("x", nbins=5)
        axes.set(xlabel=_wrapped(x_name, 48), ylabel=_wrapped(y_name, 32))

    return Chart(name, f"{y_name} against {x_name.lower()}", draw)


def histogram(name: str, values: ArrayLike, x_name: str, noise: float | None) -> Chart:
    """With the bell that a standard deviation of `noise` around zero would give."""
    scores = np.asarray(values)

    def draw(axes: Axes) -> None:
        bins = min(max(round(len(scores) ** 0.5), 8), 50)
        counts, edges = np.histogram(scores.round(9), bins)
        axes.stairs(counts, edges, fill=True, color=_COLOURS[5], label="measured")
        if noise:
            x = np.linspace(min(edges[0], -3 * noise), max(edges[-1], 3 * noise), 200)
            density = np.exp(-((x / noise) ** 2) / 2) / (noise * np.sqrt(2 * np.pi))
            bell = density * len(scores) * (edges[1] - edges[0])
            axes.plot(x, bell, color="black", linestyle="--", label="noise alone")
        axes.set(xlabel=_wrapped(x_name, 48), ylabel="Examples")
        axes.locator_params("x", nbins=5)
        axes.locator_params("y", integer=True)

    return Chart(name, f"Histogram of {x_name.lower()}", draw, _HEIGHT - 0.2 * bool(noise))


def _by_series(points: Sequence[ChartPoint]) -> list[list[ChartPoint]]:
    names = dict.fromkeys(point.series for point in points)
    return [[point for point in points if point.series == name] for name in names]


def _styles(series: Sequence[Sequence[ChartPoint]]) -> Iterator[dict[str, Any]]:
    colours = cycle(_COLOURS)
    for series_points, marker in zip(series, cycle(_MARKERS), strict=False):
        colour = _GREY if series_points[0].series == "random" else next(colours)
        yield {"color": colour, "marker": marker, "markersize": 5, "label": series_points[0].series}


def _log_axis(axes: Axes, values: Sequence[float], ticks_at_values: bool = True) -> None:
    """With plain numbers, since powers of ten would need the math text that is turned off."""
    from matplotlib.ticker import LogLocator

    axes.set_xscale("log")
    axes.minorticks_off()
    low, high = axes.get_xlim()
    ticks = sorted(set(values))
    if not ticks_at_values or len(ticks) > 8 or high > 200:
        steps = (1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5)
        round_ticks = LogLocator(subs=steps).tick_values(low, high)
        inside = [float(tick) for tick in round_ticks if low <= tick <= high]
        ticks = inside if len(inside) > 1 else [ticks[0], ticks[-1]]
    axes.set_xticks(ticks, [short_count(tick) if tick >= 10 else f"{tick:.3g}" for tick in ticks])


def _wrapped(text: str, width: int) -> str:
    lines = textwrap.wrap(printable(text), width)
    return "\n".join(lines[:2]) + "…" * (len(lines) > 2)
