"""The ratios as bars in an SVG. It brings its own background, so it reads the same on a light page and a dark one."""

import io
import math
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from .cases import CASES
from .results import Row

WIN, LOSS, BOUND, INK = "#2f6fbd", "#c8551b", "#8a9099", "#1f2328"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "pullback",  # the same results give the same file
    "text.parse_math": False,
    "font.size": 9,
}


def svg(rows: list[Row]) -> str:
    """Draws the rows that have a ratio, of which there must be one."""
    pairs = [(row, row.peer, row.ratio) for row in rows if row.peer and row.ratio]
    cards = sorted({row.card or "" for row, _, _ in pairs})
    ratios = [ratio for _, _, ratio in pairs]
    with rc_context(STYLE):
        figure = Figure((9, 1.1 + 0.26 * len(pairs)), layout="constrained")
        axes = figure.subplots()
        names, peers = [], []
        for y, (row, peer, ratio) in enumerate(pairs):
            planned = CASES[row.case].peer
            assert planned
            colour = BOUND if planned.is_bound else WIN if ratio >= 1 else LOSS
            axes.barh(y, ratio - 1, left=1, height=0.68, color=colour)
            axes.text(max(ratio, 1) * 1.03, y, f"{ratio:.2f}×", va="center")
            names.append(f"{CASES[row.case].benchmark}, {row.phase}")
            card = f", on {row.card}" if len(cards) > 1 else ""
            peers.append(peer.name + (" *" if planned.faster else "") + card)
        axes.axvline(1, color=INK, linewidth=0.8)
        axes.set_xscale("log", base=2)
        low, high = min(*ratios, 1) / 1.15, max(*ratios, 1) * 1.5
        powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
        axes.set_xticks([2.0**p for p in powers], [f"{2.0**p:g}×" for p in powers])
        axes.set(xlim=(low, high), ylim=(len(pairs) - 0.4, -0.6))
        axes.set_yticks(range(len(pairs)), names)
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(len(pairs)), peers)
        for side in axes, right:
            side.tick_params(axis="y", length=0)
            side.spines[["left", "right", "top"]].set_visible(False)
        axes.set_title(f"The peer's time over pullback's: {', '.join(cards)}")
        legend = "Right of the line, pullback is faster."
        if any(" *" in peer for peer in peers):
            legend += "   * A faster peer exists, and was not timed."
        axes.set_xlabel(legend)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
