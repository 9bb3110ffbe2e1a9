"""Turn cost and database size against turns, for `chat`."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import FLOOR, OURS, PEERS, Results

Points = dict[float, float]

_NAMES = {**PEERS, OURS: "deerflow-threads", FLOOR: "floor: no server, the text alone"}
_COLOURS = dict(zip(_NAMES, ["#d55e00", "#e69f00", "#0072b2", "#777777"], strict=True))


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    cost, size = figure.subplots(1, 2)
    text: Points = {}
    for server, name in _NAMES.items():
        _line(cost, _turn_costs(results, server), name, _COLOURS[server], server == FLOOR)
        _line(size, _megabytes(results, server, "stored_bytes"), name, _COLOURS[server], False)
        text |= _megabytes(results, server, "text_bytes")
    _line(size, text, _NAMES[FLOOR], _COLOURS[FLOOR], True)
    for axes, title in [(cost, "A turn, streaming updates (ms)"), (size, "Whole database (MB)")]:
        axes.set(title=title, xlabel="Turns", xscale="log", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("")
    if lines := {line.get_label(): line for line in [*cost.lines, *size.lines]}:
        figure.legend(handles=lines.values(), loc="outside lower center", ncols=4, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stable"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _line(axes: Axes, points: Points, name: str, colour: str, dashed: bool) -> None:
    if points:
        turns, values = zip(*sorted(points.items()), strict=True)
        axes.plot(turns, values, "--" if dashed else "o-", label=name, color=colour, markersize=4)


def _turn_costs(results: Results, server: str) -> Points:
    points = {
        float(turn[1]): value
        for name, value in results.figures.get(f"long/{server}/chat", {}).items()
        if (turn := re.fullmatch(r"turn_(\d+)_ms", name))
    }
    if last := results.get(f"growth/{server}/chat", "old_ms"):
        points[results.settings["growth_turns"]] = last
    return points


def _megabytes(results: Results, server: str, figure: str) -> Points:
    keys = [f"size/{server}/{turns}" for turns in results.settings["sized_turns"]]
    keys += [f"long/{server}/chat", f"growth/{server}/chat"]
    found = (results.figures.get(key, {}) for key in keys)
    return {figures["turns"]: figures[figure] / 1e6 for figures in found if figure in figures}
