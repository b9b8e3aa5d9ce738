"""The pieces that the page is built from: pictures, tables and sections."""

import math
from base64 import b64encode
from collections.abc import Callable, Mapping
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
    ) -> Picture:
        """Draw a plot that takes `ax`. A bare Figure needs no display, and pyplot never hears of it."""
        figure = sized_figure(Figure(dpi=DPI), size)
        plot(*args, ax=figure.subplots(), **options)
        return cls._of_figure(title, reading, figure)

    @classmethod
    def of_panels(cls, title: str, reading: str, plot: Callable, *args: Any, **options: Any) -> Picture:
        """Draw a plot that takes `figure`."""
        figure = Figure(dpi=DPI)
        plot(*args, figure=figure, **options)
        return cls._of_figure(title, reading, figure)

    @classmethod
    def _of_figure(cls, title: str, reading: str, figure: Figure) -> Picture:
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


def with_intervals(table: pd.DataFrame, forms: Mapping[Any, str] | None = None) -> pd.Series:
    """Columns estimate, low and high, as "0.861 (0.845 to 0.876)". `forms` gives some rows another format."""
    texts = []
    for name, row in table[["estimate", "low", "high"]].iterrows():
        estimate, low, high = (number(value, (forms or {}).get(name, ".3f")) for value in row)
        texts.append(f"{estimate} ({low} to {high})" if math.isfinite(row["low"]) else estimate)
    return pd.Series(texts, table.index)


def breakdown(table: pd.DataFrame, heading: str, titles: Mapping[str, str]) -> pd.DataFrame:
    """A row for each hour or group, with its counts and the scores in `titles`."""
    rows = {title: table.xs(score, level="score") for score, title in titles.items()}
    counts = next(iter(rows.values())).filter(["stays", "steps", "events"]).map("{:,}".format)
    scores = {title: with_intervals(part) for title, part in rows.items()}
    return counts.rename(columns=str.capitalize).assign(**scores).rename_axis(heading)
