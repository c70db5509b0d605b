"""The page that `improve` writes: success against the operator's time, and what each round took."""

from pathlib import Path
from typing import Any

from robotstack.reporting.pages import figure_uri, new_figure, write_page


def write_improvement_page(path: Path, improvement: Any) -> None:
    """`improvement` is a `training.improvement.results.Improvement` with at least one round."""
    points = [
        (number, minutes, score)
        for number, (minutes, score) in enumerate(improvement.curve)
        if score and score.rate is not None
    ]
    best = max(points, key=lambda point: (point[2].rate, point[0]), default=None)
    write_page(
        path, "improvement.html", improvement=improvement, points=points, best=best, plot=_plot(points)
    )


def _plot(points: list[tuple[int, float, Any]]) -> str:
    figure = new_figure(height=3.6)
    axes = figure.subplots()
    minutes, rates = [point[1] for point in points], [100 * point[2].rate for point in points]
    axes.plot(minutes, rates, "o-", color="#2f6db5", clip_on=False)
    for (number, spent, score), rate in zip(points, rates, strict=True):
        axes.vlines(spent, *(100 * bound for bound in score.ci95), color="#2f6db5", alpha=0.4, linewidth=3)
        label = f"round {number}" if number else "start"
        axes.annotate(
            label, (spent, rate), (7, -13 if rate > 10 else 6), textcoords="offset points", color="#586274"
        )
    axes.set(xlabel="Minutes in the operator's hands", ylabel="Success, with no help (%)", ylim=(0, 100))
    axes.margins(x=0.09)
    axes.grid(axis="y", color="#e2e6ec")
    return figure_uri(figure)
