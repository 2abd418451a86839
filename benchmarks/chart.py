"""Draws the race's result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cell:
    model: str
    precision: str
    speedup: float  # over the fastest peer


def draw(cells: Sequence[Cell], setting: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(cell.model for cell in cells))
    precisions = list(dict.fromkeys(cell.precision for cell in cells))
    figure, width = (
        Figure((max(8, 1.3 * len(models)), 3.2), layout="constrained"),
        0.8 / len(precisions),
    )
    axes = figure.subplots()
    for at, precision in enumerate(precisions):
        own = [cell for cell in cells if cell.precision == precision]
        places = [models.index(cell.model) + (at + 0.5) * width - 0.4 for cell in own]
        bars = axes.bar(places, [cell.speedup for cell in own], width * 0.9, label=precision)
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(models)), models)
    axes.set_title(f"Speed over the faster of ONNX Runtime and OpenVINO\n{setting}", fontsize=10)
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tvmprec"}):
        figure.savefig(path, metadata={"Date": None})
