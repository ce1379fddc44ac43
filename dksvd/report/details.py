"""What a report shows of one kind of model, as plain data. The page knows no kind of model."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Pictures:
    """Strips of images (images, height, width, channels) by name, with values about zero."""

    strips: dict[str, np.ndarray]
    caption: str = ""


@dataclass(frozen=True)
class HeatMap:
    """Blocks of signed values (rows, stripes) by name, side by side."""

    rows: list[str]
    blocks: dict[str, np.ndarray]
    caption: str = ""


@dataclass(frozen=True)
class Details:
    summary: str = ""  # ends the sentence "Method M, with …"
    title: str = ""  # of the section that holds the figures
    figures: list[Pictures | HeatMap] = field(default_factory=list)
    per_class: dict[str, list[int]] = field(default_factory=dict)  # counts, by what is counted
    phase_names: dict[str, str] = field(default_factory=dict)
    curves_note: str = ""
