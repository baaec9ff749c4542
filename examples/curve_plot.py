"""The figure of same_curve.py."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLORS = ("#d3d7de", "#56b4e9", "#f0a030", "#8c1d40", "#009e73", "#222222")


def plot_curves(curves: dict[str, dict[str, np.ndarray]], reference: np.ndarray, path: Path) -> None:
    """One column per method: the loss under each cut, and below it the distance from `reference`."""
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25})
    figure, axes = plt.subplots(
        2, len(curves), figsize=(10, 5.8), sharex=True, sharey="row", height_ratios=(2, 1), layout="constrained"
    )
    steps = np.arange(1, len(reference) + 1)
    for (top, bottom), (method, cuts) in zip(axes.T, curves.items(), strict=True):
        # Each line is thinner than the one before, so that all stay in sight where they coincide.
        widths = np.geomspace(5, 0.9, len(cuts))
        for (cut, losses), width, color in zip(cuts.items(), widths, itertools.cycle(COLORS)):
            top.plot(steps, losses, color=color, linewidth=width, label=cut)
            bottom.plot(steps, losses - reference, color=color, linewidth=width)
        gap = max(np.abs(losses - reference).max() for losses in cuts.values())
        top.set_title(method, fontweight="bold", fontsize=14)
        top.legend(title="devices × micro-batches", frameon=False, ncols=2)
        bottom.set_title(f"largest gap: {gap:.2g}", loc="right", fontsize=11)
        bottom.set_xlabel("step")
    axes[0, 0].set_ylabel("training loss")
    axes[1, 0].set_ylabel("gap from one device")
    figure.savefig(path, dpi=130)
