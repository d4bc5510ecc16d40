"""The figure that every plot is drawn on. It is loaded with matplotlib, and only then."""

import io
from functools import cache

from matplotlib import font_manager
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.text import Text


class LabelledFigure(Figure):
    """Labels may be in any script, so each text falls back on a font that has its letters."""

    def draw(self, renderer: RendererBase) -> None:
        for axes in self.axes:
            axes.get_xticklabels(), axes.get_yticklabels()  # which brings their texts up to date
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                fallbacks = filter(None, map(_font_with, text.get_text()))
                text.set_fontfamily([*dict.fromkeys([*text.get_fontfamily(), *fallbacks])])
        super().draw(renderer)

    def _repr_png_(self) -> bytes:
        """A notebook draws a plain Figure only once pyplot has set up its backend."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


@cache
def _font_with(letter: str) -> str | None:
    """None where the default font has it, or no font does."""
    if font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_char_index(ord(letter)):
        return None
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)
    )
    usable = (font for font in fonts if "Last Resort" not in font.name)
    having = (f for f in usable if font_manager.get_font(f.fname).get_char_index(ord(letter)))
    return next((font.name for font in having), None)
