"""Learning curves."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from dksvd.model import Model
from dksvd_cli.report.markup import aside, columns, section, tag

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 424, 10, 190
_MOST_POINTS = 1000


def curves_section(model: Model) -> Element | None:
    charts = [_chart(name, values) for name, values in model.curves.items() if values]
    if not charts:
        return None
    noise = ", with the noise that protects them" if model.job.protected else ""
    return section(
        "Learning curves",
        columns(*charts),
        aside(f"Means over the rows of each iteration{noise}. Rows have a squared length of one."),
    )


def _ticks(top: float, least_step: float = 0) -> np.ndarray:
    """Round numbers from zero to top or just past it."""
    unit = 10 ** math.floor(math.log10(top / 5))
    step = max(least_step, next(unit * n for n in (1, 2, 5, 10) if 5.01 * unit * n >= top))
    return step * np.arange(math.ceil(top / step) + 1)


def _chart(name: str, values: Sequence[float]) -> Element:
    across, up = _ticks(len(values), least_step=1), _ticks(max(values) or 1)

    def x(iteration: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * iteration / across[-1]

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / up[-1]

    chart = tag("svg", viewBox="0 0 440 228", role="img", aria_label=name)
    for tick in up:
        chart.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick), class_="grid"))
        chart.append(tag("text", f"{tick:.3g}", x=_LEFT - 8, y=y(tick) + 4, text_anchor="end"))
    for tick in across:
        chart.append(tag("text", f"{tick:,.0f}", x=x(tick), y=_BOTTOM + 17, text_anchor="middle"))
    chart.append(tag("text", "iteration", x=(_LEFT + _RIGHT) / 2, y=224, text_anchor="middle"))
    shown = np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).round().astype(int)
    points = " ".join(f"{x(place + 1):.1f},{y(values[place]):.1f}" for place in shown)
    chart.append(tag("polyline", points=points, class_="curve"))
    chart.append(tag("circle", cx=x(len(values)), cy=y(values[-1]), r=3.5, class_="site"))
    return tag("figure", tag("figcaption", tag("b", name), f" ends at {values[-1]:.3g}"), chart)
