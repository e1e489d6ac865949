"""Draws the figures that the benchmarks kept. docs/images/benchmarks.png is a copy."""

import json

from matplotlib.figure import Figure

from benchmarks._harness import PANELS

COLUMNS = 2


def main():
    panels = [json.loads(path.read_text()) for path in sorted(PANELS.glob("*.json"))]
    if not panels:
        return
    rows = -(-len(panels) // COLUMNS)
    figure = Figure(figsize=(12, 2.2 * rows), layout="constrained")
    for number, (title, figures) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, COLUMNS, number)
        colours = ["tab:blue" if name == "safeclient" else "silver" for name in figures]
        bars = axes.barh(list(figures), list(figures.values()), color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set_title(title, loc="left", fontsize=11)
        axes.set(xticks=[], xmargin=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(PANELS / "benchmarks.png", dpi=90)
    print(f"\nThe plot is in {PANELS / 'benchmarks.png'}")


if __name__ == "__main__":
    main()
