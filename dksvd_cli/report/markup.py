"""The page is a tree of elements. Strings enter it only as text or values, which are escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from dksvd_cli.output import printable

Content = Element | str | None

_BLUE, _ORANGE = np.array([0, 90, 160]), np.array([205, 85, 0])


def tag(name: str, /, *contents: Content, **attributes: str | float) -> Element:
    """In an attribute's name, _ stands for - and may end it, as in class_."""
    element = Element(name)
    for key, value in attributes.items():
        text = value if isinstance(value, str) else f"{value:.5g}"
        element.set(key.rstrip("_").replace("_", "-"), printable(text))
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif content and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(content)
        elif content:
            element.text = (element.text or "") + printable(content)
    return element


def section(title: str, *contents: Content) -> Element:
    return tag("section", tag("h2", title), *contents)


def aside(text: str) -> Element:
    return tag("p", text, class_="aside")


def columns(*contents: Content) -> Element:
    return tag("div", *contents, class_="columns")


def folded(summary: str, content: Element) -> Element:
    return tag("details", tag("summary", summary), content)


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], kind: str = "") -> Element:
    """Each row begins with its name. A cell may be a td of its own."""
    head = tag("thead", tag("tr", *(tag("th", name, scope="col") for name in header)))
    body = tag("tbody")
    for name, *cells in rows:
        made = (c if isinstance(c, Element) and c.tag == "td" else tag("td", c) for c in cells)
        body.append(tag("tr", tag("th", name, scope="row"), *made))
    return tag("div", tag("table", head if header else None, body, class_=kind), class_="scroll")


def meter(share: float, text: str) -> Element:
    bar = tag("span", tag("span", style=f"width:{share:.1%}"), class_="meter")
    return tag("span", text, bar, class_="metered")


def tiles(*figures: tuple[str, str]) -> Element:
    made = (tag("div", tag("b", value), tag("span", name)) for value, name in figures)
    return tag("div", *made, class_="tiles")


def shades(values: np.ndarray) -> np.ndarray:
    """Red, green and blue from 0 to 255: orange at −1, white at 0 and blue at 1."""
    values = values.clip(-1, 1)[..., None]
    return 255 + np.abs(values) * (np.where(values < 0, _ORANGE, _BLUE) - 255)


def png_address(pixels: np.ndarray) -> str:
    """(height, width, 3) from 0 to 255, as an address that holds the picture itself."""
    file = io.BytesIO()
    Image.fromarray(np.rint(pixels).astype(np.uint8)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def shortened(text: str, most: int) -> str:
    """The middle is cut, since names often differ only at their ends."""
    end = (most - 1) // 2
    return text if len(text) <= most else f"{text[: most - 1 - end]}…{text[len(text) - end :]}"


def counted(count: float, thing: str) -> str:
    return f"{count:,.0f} {thing}{'' if count == 1 else 's'}"
