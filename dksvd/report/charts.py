"""Charts as SVG, whose text stays text, and pictures as PNG. Both go inside the page."""

import base64
import io
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import cast

import matplotlib.style
import networkx as nx
import numpy as np
from markupsafe import Markup, escape
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from dksvd.models.explanation import Effect
from dksvd.models.metrics import CalibrationBin
from dksvd.pipeline.run_record import RunRecord
from dksvd.report.prototypes import HeatMap
from dksvd.report.text import printable, shortened

_BLUE, _ORANGE, _GREY, _LINE = "#005aa0", "#cd5500", "#5a6675", "#dde2e8"
_SHADES = LinearSegmentedColormap.from_list("signed", [_ORANGE, "white", _BLUE], 255)
_METADATA = "Creator", "Date", "Format", "Type"  # which matplotlib would add to each chart
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, so every script has a font.
    "svg.hashsalt": "dksvd",  # The same model gives the same page.
    "text.parse_math": False,  # A $ in a name is a dollar sign.
    "figure.constrained_layout.use": True,
    "font.size": 9,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _GREY),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 0),
}
# Beyond these, names overlap, links merge into a blot, and the layout takes many seconds.
_MAX_NAMED_SITES, MAX_LINKS, _MAX_LAID_OUT = 24, 600, 250
_MAX_PIXELS = 64  # along a picture's side, which is about the size that the page gives it
_MAP_LETTERS = 90  # that fit across a heat map
_MAX_CATEGORIES, _MAX_MARKED = 10, 5  # the labels that fit down a small chart, and across it


def styled() -> AbstractContextManager[None]:
    """Charts are drawn within this, so that the user's matplotlibrc does not change them."""
    return matplotlib.style.context(["default", _STYLE])


def learning_curve(values: Sequence[float]) -> Markup:
    axes = Figure((4.6, 2.4)).subplots()
    axes.plot(range(1, len(values) + 1), values, "o-", color=_BLUE, markevery=[-1], clip_on=False)
    axes.set(xlabel="iteration", xlim=0, ylim=(0, 1.05 * max(values) or 1))
    axes.locator_params("x", integer=True, nbins=6)
    axes.grid(axis="y", color=_LINE)
    return _svg(axes, {})


def _unit_square(across: str, up: str) -> Axes:
    axes = Figure((3.3, 3.0)).subplots()
    axes.set(xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, 1))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(color=_LINE)
    return axes


def curve(
    points: Sequence[tuple[float, float]], across: str, up: str, chance: tuple[float, float]
) -> Markup:
    """chance is the line that guessing would give, by its height at each end."""
    axes = _unit_square(across, up)
    axes.plot([0, 1], chance, "--", color=_GREY, linewidth=0.8)
    axes.plot(*zip(*points, strict=True), color=_BLUE, clip_on=False)
    return _svg(axes, {})


def calibration(groups: Sequence[CalibrationBin]) -> Markup:
    axes = _unit_square("predicted probability", "observed share")
    predicted, observed, low, high = np.array(
        [(own.predicted, own.observed.value, *own.observed.interval) for own in groups]
    ).T
    top = min(1, 1.1 * max(high.max(), predicted.max()))  # a rare outcome would fill one corner
    axes.set(xlim=(0, top), ylim=(0, top))
    axes.plot([0, 1], [0, 1], "--", color=_GREY, linewidth=0.8)
    axes.vlines(predicted, low, high, _BLUE, linewidth=0.8)
    axes.plot(predicted, observed, "o", color=_BLUE, ms=4, clip_on=False)
    return _svg(axes, {})


def class_colours(count: int) -> list[str]:
    palette = colormaps["tab10" if count <= 10 else "tab20"]
    return [_BLUE] if count == 1 else [to_hex(palette(place)) for place in range(count)]


def effect(data: Effect, limit: float, dates: bool) -> Markup:
    """All of a page's effects share the limit of their axis, so that they can be compared."""
    axes = Figure((3.2, 2.1)).subplots()
    titles: dict[Artist, str] = {}
    lines = zip(data.log_odds.values(), class_colours(len(data.log_odds)), strict=False)
    if data.categories:
        sizes = np.abs([*data.log_odds.values()]).max(axis=0)
        shown = np.sort(np.argsort(-sizes, kind="stable")[:_MAX_CATEGORIES])
        names = [data.categories[place] for place in shown]
        for odds, colour in lines:
            axes.plot(np.take(odds, shown), range(len(shown)), "o", color=colour, ms=5)
        axes.set_yticks(range(len(shown)), [_label(name, 20) for name in names])
        axes.set(xlim=(-limit, limit), ylim=(len(shown) - 0.5, -0.5))
        axes.axvline(0, color=_GREY, linewidth=0.8)
        titles = dict(zip(axes.get_yticklabels(), names, strict=True))
    else:
        values = np.array(data.values).astype("datetime64[s]" if dates else float)
        for odds, colour in lines:
            axes.plot(values, odds, ".-" if len(values) <= _MAX_MARKED else "-", color=colour)
        axes.set(ylim=(-limit, limit))
        axes.axhline(0, color=_GREY, linewidth=0.8)
        if dates:
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        elif len(values) <= _MAX_MARKED:
            axes.set_xticks(values, [f"{value:.4g}" for value in values])
    axes.grid(axis="y", color=_LINE)
    return _svg(axes, titles)


def heat_map(data: HeatMap) -> Markup:
    axes, rows = Figure((9.6, 0.35 + len(data.rows) / 6)).subplots(), len(data.rows)
    values = np.hstack(list(data.blocks.values()))
    limit = np.quantile(np.abs(values), 0.99) or 1  # A few outliers must not bleach the rest.
    titles: dict[Artist, str] = {}
    left = 0.0
    for name, block in data.blocks.items():
        share = block.shape[1] / values.shape[1]
        extent = left, left + share - 0.004, rows - 0.5, -0.5
        axes.imshow(shades(block / limit), extent=extent, aspect="auto", interpolation="none")
        label = _label(name, max(2, int(share * _MAP_LETTERS)))
        titles[axes.text(left, -0.7, label, va="bottom")] = name
        left += share
    axes.set(xlim=(0, 1), xticks=[])
    axes.set_yticks(range(rows), [_label(name, 30) for name in data.rows])
    return _svg(axes, titles | dict(zip(axes.get_yticklabels(), data.rows, strict=True)))


def topology(run: RunRecord) -> Markup:
    links = run.edges if len(run.edges) <= MAX_LINKS else ()
    graph = nx.empty_graph(run.sites)
    graph.add_edges_from([*links, *run.tree.items()])
    named = len(graph) <= _MAX_NAMED_SITES
    in_circle = named or len(graph) > _MAX_LAID_OUT or not nx.is_connected(graph)
    layout = nx.circular_layout(graph) if in_circle else nx.kamada_kawai_layout(graph)
    # The layout is turned so that the first site is at the top, and the others follow clockwise.
    at = {site: (y, x) for site, (x, y) in layout.items()}

    axes = Figure((4.8, 3.3)).subplots()
    axes.set(xlim=(-1.75, 1.75), ylim=(-1.2, 1.2), aspect="equal", xticks=[], yticks=[])
    for edges, colour in (links, "#ccd3db"), (run.tree.items(), "#3d8bc9"):
        nx.draw_networkx_edges(graph, at, list(edges), 1.5 if named else 0.5, colour, ax=axes)
    titles: dict[Artist, str] = {}
    for site, (x, y) in at.items():
        fill, edge = ("white", _ORANGE) if site in run.dropped else (_BLUE, "white")
        titles[axes.plot(x, y, "o", ms=11 if named else 5, mfc=fill, mec=edge)[0]] = site
        if named:
            side = "center" if abs(x) < 0.1 else "left" if x > 0 else "right"
            height = 1.13 * y if len(at) > 1 else -0.15
            titles[axes.text(1.1 * x, height, _label(site, 13), ha=side, va="center")] = site
    return _svg(axes, titles)


def _label(name: str, length: int) -> str:
    return shortened(printable(name), length)


def _svg(axes: Axes, titles: dict[Artist, str]) -> Markup:
    """A title shows when the pointer rests on its artist. Matplotlib itself writes none."""
    for number, artist in enumerate(titles):
        artist.set_gid(f"title{number}")
    file, figure = io.StringIO(), cast(Figure, axes.figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata=dict.fromkeys(_METADATA))
    svg = file.getvalue()
    for number, title in enumerate(titles.values()):
        svg = svg.replace(
            f'<g id="title{number}">', f"<g><title>{escape(printable(title))}</title>"
        )
    return Markup(svg[svg.index("<svg") :])


def shades(values: np.ndarray) -> np.ndarray:
    """Red, green and blue as bytes: orange at −1, white at 0 and blue at 1."""
    return _SHADES((values + 1) / 2, bytes=True)[..., :3]


def picture(image: np.ndarray) -> str:
    """An image (height, width, channels) of values about zero, at full contrast."""
    step = -(-max(image.shape[:2]) // _MAX_PIXELS)
    planes = (image if image.shape[2] == 3 else image.mean(axis=2))[::step, ::step]
    planes = planes / (np.abs(planes).max() or 1)
    return png_url(np.rint(127.5 * (1 + planes)) if planes.ndim == 3 else shades(planes))


def png_url(pixels: np.ndarray) -> str:
    """(height, width, 3) from 0 to 255, as a URL that holds the picture itself."""
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
