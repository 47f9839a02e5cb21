"""The four kinds of chart, drawn with Matplotlib for the report and as SVG or PDF files."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lm_eval_icl_select.analysis.text import printable, short_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The Okabe-Ito palette. Each series also gets its own marker, for colour-blind readers.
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
    """A figure that has not been drawn yet. `render` draws it."""

    name: str
    """The stem of the figure's file name."""
    description: str
    """The image's alternative text."""
    draw: Callable[[Axes], None]
    height: float = _HEIGHT
    """The height in inches, without the legend."""


class ChartPoint(NamedTuple):
    """One plotted value with its interval."""

    series: str
    level: str
    """The category on the axis. Empty for a baseline, which is a line across all levels."""
    value: float
    interval: Sequence[float]
    x: float | None = None


def render(chart: Chart, format: str) -> bytes:
    """Draw the chart, and return the content of an `svg` or `pdf` file."""
    # Imported here, so that commands which draw nothing do not wait for Matplotlib.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # In an SVG, the viewer's fonts supply the missing glyphs.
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
    name: str,
    points: Sequence[ChartPoint],
    value_name: str,
    level_name: str,
    series_height: float = 0.13,
) -> Chart:
    """Return a dot plot with intervals, one row for each level. Very many levels are subsampled."""
    all_levels = list(dict.fromkeys(point.level for point in points if point.level))
    levels = all_levels[:: max(math.ceil(len(all_levels) / _MAX_LEVELS), 1)]
    if levels != all_levels:
        level_name += f" ({len(levels)} of {len(all_levels):,})"
    labels = [_wrapped(level, 24) for level in levels]
    all_series = _styled_series([point for point in points if point.level in levels])

    def draw(axes: Axes) -> None:
        for index, (series, style) in enumerate(all_series):
            shift = 0.7 * ((index + 0.5) / len(all_series) - 0.5)
            positions = [levels.index(point.level) + shift for point in series]
            lows, highs = np.transpose([point.interval for point in series])
            axes.hlines(positions, lows, highs, style["color"])
            axes.plot([point.value for point in series], positions, linestyle="", **style)
        for baseline in (point for point in points if not point.level):
            axes.axvline(baseline.value, color=_GREY, linestyle="--", label=baseline.series)
            axes.axvspan(*baseline.interval, color=_GREY, alpha=0.1, linewidth=0)
        axes.set_yticks(range(len(levels)), labels)
        axes.set(ylim=(len(levels) - 0.5, -0.5), ylabel=level_name)
        axes.set_xlabel(_wrapped(value_name, 32))
        axes.locator_params("x", nbins=5)
        axes.grid(axis="x")

    text_height = 0.36 if any("\n" in label for label in labels) else 0.24
    height = max(0.7 + len(levels) * max(text_height, series_height * len(all_series)), 1.9)
    return Chart(name, f"{value_name} by {level_name.lower()}", draw, height)


def line_chart(name: str, points: Sequence[ChartPoint], value_name: str, x_name: str) -> Chart:
    """Return a line chart with a logarithmic x axis. A series with no `x` is a horizontal line."""
    all_series = _styled_series(points)

    def draw(axes: Axes) -> None:
        for index, (series, style) in enumerate(all_series):
            if series[0].x is None:
                color, label = style["color"], style["label"]
                axes.axhline(series[-1].value, linestyle="--", color=color, label=label)
                continue
            shift = 1.03 ** (index - (len(all_series) - 1) / 2)
            xs = [shift * (point.x or 0) for point in series]
            lows, highs = np.transpose([point.interval for point in series])
            axes.vlines(xs, lows, highs, style["color"], alpha=0.45)
            axes.plot(xs, [point.value for point in series], **style)
        _log_axis(axes, [point.x for point in points if point.x])
        axes.set(xlabel=x_name, ylabel=_wrapped(value_name, 32))
        axes.grid(axis="y")

    return Chart(name, f"{value_name} against {x_name.lower()}", draw)


def scatter_chart(
    name: str, xs: ArrayLike, ys: ArrayLike, x_name: str, y_name: str, is_log: bool = False
) -> Chart:
    """Return a scatter plot with its least-squares line."""
    x, y = np.asarray(xs), np.asarray(ys)

    def draw(axes: Axes) -> None:
        is_dense = len(x) > _MAX_VECTOR_POINTS
        size, alpha = (2, 0.25) if is_dense else (4, 0.6)
        axes.plot(x, y, "o", c=_COLOURS[0], ms=size, mew=0, alpha=alpha, rasterized=is_dense)
        fit_x = np.log(x) if is_log else x
        if np.ptp(fit_x) > 1e-9:
            line = np.polynomial.Polynomial.fit(fit_x, y, 1)
            axes.plot([x.min(), x.max()], line(np.array([fit_x.min(), fit_x.max()])), c=_COLOURS[1])
        if is_log:
            _log_axis(axes, [x.min(), x.max()], ticks_at_values=False)
        else:
            axes.locator_params("x", nbins=5)
        axes.set(xlabel=_wrapped(x_name, 48), ylabel=_wrapped(y_name, 32))

    return Chart(name, f"{y_name} against {x_name.lower()}", draw)


def histogram(name: str, values: ArrayLike, x_name: str, noise: float | None) -> Chart:
    """Return a histogram, overlaid with the normal curve N(0, noise²) if `noise` is given."""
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

    return Chart(name, f"Histogram of {x_name.lower()}", draw, _HEIGHT - 0.2 if noise else _HEIGHT)


def _styled_series(points: Sequence[ChartPoint]) -> list[tuple[list[ChartPoint], dict[str, Any]]]:
    """Group the points by series, and give each series its Matplotlib style."""
    colours, markers, styled = cycle(_COLOURS), cycle(_MARKERS), []
    for name in dict.fromkeys(point.series for point in points):
        colour = _GREY if name == "random" else next(colours)
        style = {"color": colour, "marker": next(markers), "markersize": 5, "label": name}
        styled.append(([point for point in points if point.series == name], style))
    return styled


def _log_axis(axes: Axes, values: Sequence[float], ticks_at_values: bool = True) -> None:
    """Make the x axis logarithmic, with plain tick labels because math text is turned off."""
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
    """Wrap a label to at most two lines."""
    lines = textwrap.wrap(printable(text), width)
    return "\n".join(lines[:2]) + ("…" if len(lines) > 2 else "")
