"""Fig. 2."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dksvd.base.storage import replacing
from dksvd_cli.paper.results import Distances, Errors, Results, Spread
from dksvd_cli.paper.setting import DIGITS

_COLOURS = ("#56b4e9", "#0072b2", "#e69f00", "#009e73", "#999999")  # Okabe and Ito's


def draw_figure(results: Results, folder: Path) -> list[Path]:
    balanced, unbalanced = results.errors.values()
    figures = {
        "fig2a.png": _errors(balanced, "(a) Equal shares of the rows"),
        "fig2b.png": _errors(
            unbalanced, "(b) 80% of the rows at half of the sites, classes uneven"
        ),
        "fig2c.png": _distances(results.distances),
    }
    for name, figure in figures.items():
        with replacing(folder / name) as temporary:
            figure.savefig(temporary, format="png", dpi=110)
    return [folder / name for name in figures]


def _figure(title: str, panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="0.9")
        panel.set_axisbelow(True)
    return figure, axes


def _errors(methods: dict[str, Errors], title: str) -> Figure:
    figure, (axes,) = _figure(title)
    places, width = np.arange(len(DIGITS) + 1), 0.8 / len(methods)
    for number, (name, errors) in enumerate(methods.items()):
        best, mean, worst = (
            100 * np.append(digits, getattr(errors, site)) for site, digits in errors.digits
        )
        reach = np.abs([mean - best, worst - mean]) if len(errors.folds[0]) > 1 else None
        axes.bar(
            places + (number - (len(methods) - 1) / 2) * width,
            mean,
            width,
            yerr=reach,
            error_kw={"linewidth": 1, "capsize": 2},
            color=_COLOURS[number],
            label=name,
        )
    axes.set_xticks(places, [*DIGITS, "all"])
    axes.set_xlabel("digit (bar: mean of the sites; whisker: best to worst site)")
    axes.set_ylabel("test error, %")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _distances(distances: Distances) -> Figure:
    figure, panels = _figure("(c) Distance between cloud D-KSVD's dictionaries, eq. 14", 2)
    _band(panels[0], distances.iterations, distances.to_centralised, "to centralised D-KSVD")
    _band(panels[1], distances.iterations, distances.between_sites, "to the first site")
    panels[0].set_ylabel("distance (2 for orthogonal atoms)")
    panels[1].legend(loc="upper right", frameon=False)
    return figure


def _band(axes: Axes, iterations: tuple[int, ...], spread: Spread, title: str) -> None:
    axes.axvspan(iterations[0], 0, color="0.94", label="K-SVD warm-up", zorder=0)
    axes.fill_between(
        iterations, spread.best, spread.worst, color=_COLOURS[0], alpha=0.5, label="least to most"
    )
    axes.plot(iterations, spread.mean, color=_COLOURS[1], linewidth=1.2, label="mean of the sites")
    axes.set(xlabel="iteration", xlim=(iterations[0], iterations[-1]), ylim=(0, None))
    axes.set_title(title, fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
