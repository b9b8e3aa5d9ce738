"""Colours, new axes and literal text, shared by all plots. Nothing here sets an rcParam."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# From Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILLION, GREEN, ORANGE, GREY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#666666"
REFERENCE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1}
BAND: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}
TIME = "Hours since the stay began"
SIZE = (5.0, 3.9)
LONGEST_NAME = 32


def sized_figure(figure: Figure | None, size: tuple[float, float]) -> Figure:
    """The caller's figure at this size, or a new one of pyplot's, which a notebook shows."""
    if figure is None:
        # Imported late: pyplot holds global state, and the report, which passes its own figures, must not touch it.
        from matplotlib import pyplot

        figure = pyplot.figure()
    figure.set_size_inches(*size)
    figure.set_layout_engine("constrained")
    return figure


def prepared(ax: Axes | None, xlabel: str, ylabel: str, size: tuple[float, float] = SIZE) -> Axes:
    """The caller's axes, or new ones of this size, with their labels."""
    ax = sized_figure(None, size).subplots() if ax is None else ax
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def size_for_rows(rows: int, width: float = 7.0) -> tuple[float, float]:
    """A size that leaves room for this many lines of text."""
    return width, min(max(3.0, 1.6 + 0.22 * rows), 60.0)


def as_percent(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def add_legend(ax: Axes, style: dict[str, Any] | None = None, **options: Any) -> None:
    """Name each label once, so that a second model drawn on the same axes does not repeat the reference line.

    `style` is from `literal`, for labels that hold users' names.
    """
    handles, labels = ax.get_legend_handles_labels()
    # A repeated label takes its last place, which keeps the models together, ahead of their reference lines.
    if entries := {label: handles[at] for at, label in enumerate(labels) if label not in labels[at + 1 :]}:
        for text in ax.legend(entries.values(), entries.keys(), fontsize="small", edgecolor="none", **options).texts:
            text.set(**style or {"parse_math": False})


def name_ticks(axis: Axis, names: Iterable[Any], **options: Any) -> None:
    """Put users' names at 0, 1, 2 ..."""
    texts, style = literal(names)
    axis.set_ticks(np.arange(len(texts)), texts, **style, **options)


def literal(names: Iterable[Any]) -> tuple[list[str], dict[str, Any]]:
    """Users' names, and the text properties that show them as they are.

    matplotlib would read `a$b$` as mathematics, and would warn of and draw a box for a character that its font lacks.
    Such a character is taken from another installed font, or else spelled as its code point.
    """
    texts = [" ".join(str(name).split()) for name in names]
    families = {character: _family_with(character) for character in set("".join(texts)) if not character.isascii()}
    spelled = {ord(character): ascii(character)[1:-1] for character, family in families.items() if family is None}
    fallbacks = sorted({family for family in families.values() if family})
    style = {"parse_math": False, "usetex": False, "fontfamily": [*rcParams["font.family"], *fallbacks]}
    return [_shortened(text.translate(spelled)) for text in texts], style


def _shortened(text: str) -> str:
    # The middle goes, since names that share their start often differ at the end.
    half = LONGEST_NAME // 2
    return text if len(text) <= LONGEST_NAME else f"{text[:half]}…{text[1 - half :]}"


@cache
def _family_with(character: str) -> str | None:
    # "Last Resort" claims every character, and draws boxes.
    fonts = [
        font
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight in (400, "normal") and "Last Resort" not in font.name
    ]
    for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.name)):
        try:
            if font_manager.get_font(font.fname).get_char_index(ord(character)):
                return font.name
        except OSError, RuntimeError:  # matplotlib's list of fonts outlives the files.
            continue
    return None
