"""This module lays out every curve of a training as coordinates for an SVG.

A run redraws some twenty of them while it trains, and matplotlib is several times too slow for that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

COLOURS = ("#1f6fc5", "#e07b00", "#2a9147", "#c93434", "#8557b8", "#8a564a", "#d45fb0", "#12a0ad")
GREY = "#9aa3b2"
"""For what a run is held against. page.html draws these lines wide and pale."""
_MAX_POINTS = 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 16, 8, 22  # pixels of margin
_LOG_RATIO = 20  # of the largest value to the smallest, from which a logarithmic axis shows more


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    colour: str = COLOURS[0]
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """The `plot` macro of page.html draws one of these. Positions are in pixels."""

    title: str
    width: int
    height: int
    lines: list[tuple[Line, list[tuple[float, float]]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    logarithmic: bool
    left: int = _LEFT


def line_chart(
    title: str,
    lines: Sequence[Line],
    *,
    size: tuple[int, int] = (330, 190),
    percent: bool = False,
    may_be_logarithmic: bool = False,
) -> Chart | None:
    """Return None if no line has a finite value. With `percent`, the y axis runs from 0 to 100%."""
    drawn = [(line, points) for line in lines if len(points := _thinned(line))]
    if not drawn:
        return None
    x, y = np.concatenate([points for _, points in drawn]).T
    logarithmic = bool(may_be_logarithmic and y.min() > 0 and y.max() > _LOG_RATIO * y.min())
    scale = np.log10 if logarithmic else np.asarray
    if percent:
        y_ticks: np.ndarray = np.linspace(0, 1, 5)
    elif logarithmic:
        low, high = math.floor(math.log10(y.min())), math.ceil(math.log10(y.max()))
        stride = math.ceil((high - low) / 5)
        y_ticks = 10.0 ** np.arange(low, high + stride, stride)
    else:
        y_ticks = _round_ticks(y.min(), y.max())
    last = max(x.max(), 1)
    x_ticks = [tick for tick in _round_ticks(0, last) if tick <= last and tick == int(tick)]
    width, height = size

    def across(values: Sequence[float] | np.ndarray) -> list[float]:
        return np.interp(np.asarray(values), (0, last), (_LEFT, width - _RIGHT)).round(1).tolist()

    def down(values: np.ndarray) -> list[float]:
        return np.interp(scale(values), scale(y_ticks[[0, -1]]), (height - _BOTTOM, _TOP)).round(1).tolist()

    y_labels = [f"{tick:.0%}" if percent else f"{tick:.4g}" for tick in y_ticks]
    placed = [(line, list(zip(across(own[:, 0]), down(own[:, 1]), strict=True))) for line, own in drawn]
    x_axis = list(zip(across(x_ticks), (f"{tick:,.0f}" for tick in x_ticks), strict=True))
    y_axis = list(zip(down(y_ticks), y_labels, strict=True))
    return Chart(title, width, height, placed, x_axis, y_axis, logarithmic)


def _round_ticks(low: float, high: float) -> np.ndarray:
    """Return two to six multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    span = max(high - low, 0.01 * max(abs(low), abs(high)))
    span = span if span > 1e-30 else 1.0
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if 4 * factor * power >= span)
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * step


def _thinned(line: Line) -> np.ndarray:
    """Return points x 2. A long line becomes the means of equal bins, so a page's size has a bound."""
    points = np.column_stack([line.x, line.y]).astype(float)
    points = points[(np.abs(points) < 1e100).all(1)]  # which NaN is not
    if len(points) <= _MAX_POINTS:
        return points
    starts = np.linspace(0, len(points), _MAX_POINTS, endpoint=False).astype(int)
    return np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
