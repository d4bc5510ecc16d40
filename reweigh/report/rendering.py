"""The look of every plot and page. Nothing here touches pyplot or matplotlib's global settings."""

import base64
import io
import re
import warnings
from typing import Any

import jinja2
import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from reweigh._support.figures import LabelledFigure
from reweigh._support.files import PathLike, atomic_path

# Okabe and Ito's palette, which colour-blind readers can tell apart, and two more.
COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"),
    *("#d55e00", "#f0e442", "#5d4a9c", "#8c6d31", "#1b3a4b"),
)
BLUE, ORANGE, GREEN, RED = COLOURS[0], COLOURS[1], COLOURS[2], COLOURS[5]
INK, GREY, PALE = "#1f2933", "#6b7480", "#e3e6ea"


def new_figure(
    rows: int = 1, columns: int = 1, *, width: float = 5.2, height: float = 3.2, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A figure of that many inches, and its axes row by row. `options` go to `subplots`."""
    figure = LabelledFigure(figsize=(width, height), layout="constrained", facecolor="white")
    panels = list(np.ravel(figure.subplots(rows, columns, **options)))
    for axes in panels:
        axes.set_prop_cycle(color=COLOURS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=9)
        axes.grid(color=PALE, linewidth=0.7)
        axes.set_axisbelow(True)
    return figure, panels


def literal(value: object, width: int = 28) -> str:
    """A user's text for a plot: short, on one line, and never read as mathtext.

    Matplotlib leaves a label that starts with "_" out of a legend, so an invisible mark leads it.
    """
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    if len(text) > width:
        text = f"{text[: width - width // 3 - 1]}…{text[-(width // 3) :]}"
    return "\N{ZERO WIDTH NON-JOINER}" * text.startswith("_") + text.replace("$", r"\$")


def legend(axes: Axes, **options: Any) -> None:
    axes.legend(**{"frameon": False, "fontsize": 9, "labelcolor": INK, **options})


def label_rounds(axes: Axes) -> None:
    """Make a linear x axis count rounds, as 20k and 1.5M."""
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(short_number))


def short_number(value: float, _position: object = None) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def write_page(path: PathLike, template: str, **data: object) -> None:
    """Write a page that needs no other file, runs no script and makes no request.

    `data` holds text, numbers and figures. The template escapes all text.
    """
    page = _TEMPLATES.get_template(template).render(data)
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")


def _svg(figure: Figure) -> str:
    """In base64, as an image whose ids and styles cannot meet those of the page."""
    image = io.BytesIO()
    # Text stays text, so the reader's fonts draw the scripts that matplotlib's lacks.
    settings = rc_context({"svg.fonttype": "none", "svg.hashsalt": "reweigh"})
    with settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    drawing = re.sub(rb"[\x00-\x08\x0b-\x1f]", b" ", image.getvalue())  # XML forbids these
    return base64.b64encode(drawing).decode()


def _table_cell(value: object) -> object:
    return f"{value:.4g}".replace("inf", "∞") if isinstance(value, float) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: "" if value is None else value,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(
    svg=_svg, cell=_table_cell, percent="{:.0%}".format, thousands="{:,}".format
)
