"""The figure of Dice against training minutes, with one panel for each data set."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy import AUTO, PEERS, Result

COLUMN_COUNT = 4
MIN_DICE_RANGE = 0.1  # A narrower axis would magnify the noise between seeds.
STYLES = {AUTO: "C0o-"} | {peer: f"C{index}s--" for index, peer in enumerate(PEERS, 1)}


def draw_results(results: Sequence[Result], path: Path) -> None:
    """Save the figure of the sorted `results` to `path`."""
    names = list(dict.fromkeys(result.data for result in results))
    row_count = math.ceil((len(names) + 1) / COLUMN_COUNT)
    figure = Figure((3 * COLUMN_COUNT, 2.6 * row_count), layout="constrained")
    panels = list(figure.subplots(row_count, COLUMN_COUNT).flat)
    lines = {}
    for (name, method), group in groupby(results, lambda result: (result.data, result.method)):
        panel = panels[names.index(name)]
        minutes, dice = zip(*((result.minutes, result.dice) for result in group), strict=True)
        (lines[method],) = panel.plot(minutes, dice, STYLES[method])
    for name, panel in zip(names, panels, strict=False):
        low, high = panel.get_ylim()
        margin = max(MIN_DICE_RANGE - (high - low), 0) / 2
        panel.set(title=name, xlabel="Minutes", ylabel="Dice", ylim=(low - margin, high + margin))
        panel.set_xlim(0, 1.05 * max(result.minutes for result in results))
        panel.grid(alpha=0.3)
    for panel in panels[len(names) :]:
        panel.set_axis_off()
    panels[len(names)].legend(lines.values(), lines.keys(), loc="center", frameon=False)
    figure.savefig(path, dpi=90)
