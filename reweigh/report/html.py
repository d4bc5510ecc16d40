"""The pieces of a self-contained page. Every plain string is escaped; only `Html` is not."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import jinja2
from markupsafe import Markup

from reweigh._support.files import PathLike, atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Html = Markup


def _cell(value: object) -> object:
    return f"{value:.4g}".replace("inf", "∞") if isinstance(value, float) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: "" if value is None else value,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["cell"] = _cell


def _piece(macro: str, *arguments: object) -> Html:
    return getattr(_TEMPLATES.get_template("pieces.html").module, macro)(*arguments)


def join(*parts: object) -> Html:
    """The parts in a row. None stands for nothing, here and in every other piece."""
    return _piece("join", parts)


def tag(name: str, *children: object, css: str = "") -> Html:
    return _piece("tag", name, children, css)


def section(title: str, *children: object) -> Html:
    return _piece("section", title, children)


def banner(headline: str, *lines: object, tone: str = "") -> Html:
    """The verdict that a page leads with. `tone` is "good", "caution", "bad" or ""."""
    return _piece("banner", headline, lines, tone)


def grid(*cells: object) -> Html:
    """Two abreast on a wide screen, and one on a narrow one."""
    return _piece("grid", cells)


def bullets(items: Iterable[object]) -> Html:
    return _piece("bullets", items)


def table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table that scrolls sideways where it must. Floats get four significant digits."""
    return _piece("table", columns, rows)


def facts(pairs: Iterable[tuple[object, object]]) -> Html:
    return _piece("facts", pairs)


def cards(figures: Iterable[tuple[str, str, str]]) -> Html:
    """Large figures side by side, each with a title above it and a note below."""
    return _piece("cards", figures)


def bar(share: float) -> Html:
    return _piece("bar", round(100 * share))


def panel(draw: Callable[..., None], caption: str, *data: object) -> Html:
    from reweigh.report.plots.style import new_figure

    plot, (axes,) = new_figure(height=3.0)
    draw(axes, *data)
    return figure(plot, caption)


def figure(plot: "Figure", caption: str) -> Html:
    """A figure as an embedded SVG image, whose ids and styles cannot meet those of the page."""
    from matplotlib import rc_context

    image = io.BytesIO()
    # Text stays text, so the reader's fonts draw the scripts that matplotlib's lacks.
    settings = rc_context({"svg.fonttype": "none", "svg.hashsalt": "reweigh"})
    with settings, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        plot.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    drawing = re.sub(rb"[\x00-\x08\x0b-\x1f]", b" ", image.getvalue())  # XML forbids these
    return _piece("figure", base64.b64encode(drawing).decode(), caption)


def write_page(path: PathLike, title: str, *body: object) -> None:
    """Write a page that needs no other file, runs no script and makes no request."""
    page = _TEMPLATES.get_template("page.html").render(title=title, body=body)
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
