"""Plots as PNG bytes."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybridseg.metrics.ranking import Ranking
from hybridseg.metrics.statistics import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_training_curves(history: list[dict[str, float]]) -> bytes:
    titles = {
        "loss": "Training loss",
        "val_dice": "Validation Dice",
        "learning_rate": "Learning rate",
    }
    keys = [key for key in titles if any(key in record for record in history)]
    figure, panels = _create_panels(len(keys))
    for key, panel in zip(keys, panels, strict=True):
        points = [(record["epoch"], record[key]) for record in history if key in record]
        panel.plot(*zip(*points, strict=True), marker=".")
        panel.set(title=titles[key], xlabel="Epoch")
    return _encode_png(figure)


def plot_ranking_curves(rankings: Mapping[str, Ranking]) -> tuple[bytes, dict[str, list[int]]]:
    """Return the ROC and precision-recall curves, and each plotted class's RGB color.

    The legend belongs in the page, as matplotlib's font lacks many scripts.
    """
    from matplotlib import colormaps

    figure, (roc, recall) = _create_panels(2)
    palette = colormaps["tab10"]
    if len(rankings) > palette.N:
        palette = colormaps["turbo"].resampled(len(rankings))
    legend = {}
    for index, (name, ranking) in enumerate(rankings.items()):
        fp, tp = ranking.count_positives()
        if fp[-1] and tp[-1]:
            color, precision = palette(index), tp / np.maximum(tp + fp, 1)
            roc.plot(fp / fp[-1], tp / tp[-1], color=color)
            recall.plot(tp[tp > 0] / tp[-1], precision[tp > 0], color=color)
            legend[name] = [round(255 * component) for component in color[:3]]
    roc.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    recall.set(title="Precision and recall", xlabel="Sensitivity", ylabel="Precision")
    return _encode_png(figure), legend


def plot_intervals(scores: Mapping[str, tuple[Estimate, Sequence[float]]]) -> bytes:
    """Plot each network's per-patient Dice, with the mean and its confidence interval."""
    from matplotlib.figure import Figure

    figure = Figure((8.4, 0.9 + 0.4 * len(scores)), layout="constrained")
    panel = figure.subplots()
    for row, (estimate, patients) in enumerate(scores.values()):
        panel.plot(patients, np.linspace(-0.2, 0.2, len(patients)) + row, ".", color="#9db4cf")
        panel.plot(
            np.array([estimate.low, estimate.high], float), [row, row], color="black", linewidth=2
        )
        panel.plot(estimate.mean, row, "o", color="black")
    names = [_format_tick_label(name, row) for row, name in enumerate(scores, 1)]
    panel.set_yticks(range(len(scores)), names, parse_math=False)
    panel.set(xlabel="Dice of each patient, and the mean", ylim=(len(scores) - 0.5, -0.5))
    panel.grid(axis="x", alpha=0.3)
    return _encode_png(figure)


def _format_tick_label(name: str, row_number: int) -> str:
    """Return ``name``, or its row in the report's table if the font lacks one of its glyphs."""
    from matplotlib.font_manager import FontProperties, findfont, get_font

    font = get_font(findfont(FontProperties()))
    if not all(font.get_char_index(ord(character)) for character in name):
        return f"Row {row_number} of the table"
    return name if len(name) <= 40 else f"{name[:39]}…"


def _create_panels(count: int) -> tuple[Figure, Any]:
    from matplotlib.figure import Figure

    figure = Figure((4.2 * count, 3.4), layout="constrained")
    panels = figure.subplots(1, count)
    for panel in panels:
        panel.grid(alpha=0.3)
    return figure, panels


def _encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
