"""Draws docs/performance.png from the first table of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
PANELS = {
    "BERT-base, short": (1, 0),
    "BERT-base, long": (1, 1),
    "Default model, short": (2, 0),
    "Default model, long": (2, 1),
}


def run(arguments):
    lines = [line for line in (DOCS / "performance.md").read_text("utf-8").splitlines() if line.startswith("|")]
    *rows, limit = [[cell.strip(" *") for cell in line.split("|")[1:]] for line in lines[2:8]]
    figure, panels = plt.subplots(1, len(PANELS), figsize=(11, 2.8), sharey=True, layout="constrained")
    for axes, (title, (column, place)) in zip(panels, PANELS.items()):
        *rates, most = (float(row[column].split(", ")[place]) for row in [*rows, limit])
        bars = axes.barh([row[0] for row in rows], rates, color=["#1f5fbf"] + ["#b9c2cf"] * (len(rows) - 1))
        axes.bar_label(bars, padding=2, fontsize=8, bbox={"color": "white", "pad": 0.5})
        axes.axvline(most, color="black", linestyle=":")
        axes.set(title=title, xlabel="texts/s; dotted: the limit")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=90)
