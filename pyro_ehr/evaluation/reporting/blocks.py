"""The pieces that the page is built from: pictures, tables and sections."""

import math
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from pyro_ehr.evaluation.plots.style import SIZE, sized_figure

DPI = 130
CSS_PIXELS_PER_INCH = 96


@dataclass(frozen=True)
class Picture:
    title: str
    reading: str
    png: str
    width: int
    kind = "picture"

    @classmethod
    def of_plot(
        cls, title: str, reading: str, plot: Callable, *args: Any, size: tuple[float, float] = SIZE, **options: Any
    ) -> "Picture":
        """Draw a plot that takes `ax`. A bare Figure needs no display, and pyplot never hears of it."""
        figure = sized_figure(Figure(dpi=DPI), size)
        plot(*args, ax=figure.subplots(), **options)
        return cls._of_figure(title, reading, figure)

    @classmethod
    def of_panels(cls, title: str, reading: str, plot: Callable, *args: Any, **options: Any) -> "Picture":
        """Draw a plot that takes `figure`."""
        figure = Figure(dpi=DPI)
        plot(*args, figure=figure, **options)
        return cls._of_figure(title, reading, figure)

    @classmethod
    def _of_figure(cls, title: str, reading: str, figure: Figure) -> "Picture":
        png = BytesIO()
        # `savefig` would go through the drawing twice.
        FigureCanvasAgg(figure).print_png(png, metadata={"Software": None})
        return cls(
            title, reading, b64encode(png.getvalue()).decode(), round(figure.get_figwidth() * CSS_PIXELS_PER_INCH)
        )


@dataclass(frozen=True)
class Table:
    """`cells` holds text, and its index names the rows."""

    title: str
    reading: str
    cells: pd.DataFrame
    kind = "table"


@dataclass(frozen=True)
class Section:
    title: str
    introduction: str
    blocks: list[Picture | Table]


def number(value: float, form: str = ".3f") -> str:
    return format(value, f"z{form}") if math.isfinite(value) else "n/a"


def with_intervals(table: pd.DataFrame) -> pd.Series:
    """Columns estimate, low and high, as "0.861 (0.845 to 0.876)"."""
    texts = [
        number(row.estimate) + (f" ({number(row.low)} to {number(row.high)})" if math.isfinite(row.low) else "")
        for row in table.itertuples()
    ]
    return pd.Series(texts, table.index)
