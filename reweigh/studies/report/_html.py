"""The pieces of a self-contained page. Every plain string is escaped; only `Html` is not."""

import base64
import html
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from reweigh._support.files import PathLike, atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
* { box-sizing: border-box; }
body { margin: 0; color: #1f2933; background: #fff; font: 16px/1.5 system-ui, sans-serif; }
main { max-width: 68rem; margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1rem; font-weight: 600; color: #59626d; margin: 0 0 .75rem; }
h2 { font-size: 1.2rem; margin: 2.25rem 0 .75rem; padding-top: .75rem;
     border-top: 1px solid #e3e6ea; }
p, li { max-width: 50rem; }
li { margin-bottom: .5rem; }
.banner { padding: 1rem 1.25rem; border-left: .4rem solid #6b7480; background: #f3f4f6; }
.banner strong { display: block; font-size: 1.45rem; line-height: 1.25; }
.banner p { margin: .5rem 0 0; }
.good { border-color: #009e73; background: #e9f7f1; }
.caution { border-color: #e69f00; background: #fdf5e2; }
.bad { border-color: #d55e00; background: #fcede4; }
.grid { display: grid; gap: 1.25rem 2rem; align-items: start;
        grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); }
.grid > * { min-width: 0; }
figure { margin: .5rem 0; }
img { display: block; max-width: 100%; height: auto; }
figcaption { color: #59626d; font-size: .875rem; max-width: 50rem; }
.scroll { overflow-x: auto; margin: .75rem 0; }
table { border-collapse: collapse; font-size: .925rem; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem 1.1rem .3rem 0; text-align: left; vertical-align: top;
         border-bottom: 1px solid #e3e6ea; overflow-wrap: break-word; max-width: 42rem; }
th { font-weight: 600; }
tbody th + td { overflow-wrap: anywhere; }
pre { padding: .75rem 1rem; background: #f3f4f6; font-size: .85rem; white-space: pre-wrap; }
summary { cursor: pointer; margin-top: .75rem; }
@media (max-width: 30rem) { table { font-size: .78rem; } th, td { padding-right: .5rem; } }
@media print { figure, table, .banner { break-inside: avoid; } }
"""


class Html(str):
    """Markup that is safe to place in a page as it is."""


def join(*parts: object) -> Html:
    """The parts in a row, each escaped unless it is Html. None stands for nothing."""
    return Html(
        "".join(
            part if isinstance(part, Html) else html.escape(str(part))
            for part in parts
            if part is not None
        )
    )


def tag(name: str, *children: object, css: str = "") -> Html:
    attribute = f' class="{html.escape(css)}"' if css else ""
    return Html(f"<{name}{attribute}>{join(*children)}</{name}>")


def section(title: str, *children: object) -> Html:
    return tag("section", tag("h2", title), *children)


def banner(headline: str, *lines: object, tone: str = "") -> Html:
    """The verdict that a page leads with. `tone` is "good", "caution", "bad" or ""."""
    paragraphs = (tag("p", line) for line in lines if line)
    return tag("div", tag("strong", headline), *paragraphs, css=f"banner {tone}".strip())


def grid(*cells: object) -> Html:
    """Two abreast on a wide screen, and one on a narrow one."""
    return tag("div", *(tag("div", cell) for cell in cells if cell), css="grid")


def bullets(items: Iterable[object]) -> Html:
    return tag("ul", *(tag("li", item) for item in items))


def table(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table that scrolls sideways where it must. Floats get four significant digits."""
    head = tag("thead", tag("tr", *(tag("th", column) for column in columns)))
    body = (tag("tr", *(tag("td", _cell(cell)) for cell in row)) for row in rows)
    return tag("div", tag("table", head, tag("tbody", *body)), css="scroll")


def facts(pairs: Iterable[tuple[object, object]]) -> Html:
    rows = (tag("tr", tag("th", name), tag("td", _cell(value))) for name, value in pairs)
    return tag("div", tag("table", tag("tbody", *rows)), css="scroll")


def _cell(value: object) -> object:
    return f"{value:.4g}".replace("inf", "∞") if isinstance(value, float) else value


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
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing).decode()}"
    picture = Html(f'<img alt="{html.escape(caption)}" src="{source}">')
    return tag("figure", picture, tag("figcaption", caption))


def write_page(path: PathLike, title: str, *body: object) -> None:
    """Write a page that needs no other file, runs no script and makes no request."""
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{_STYLE}</style></head>\n"
        f"<body>{tag('main', tag('h1', title), *body)}</body></html>\n"
    )
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="backslashreplace")
