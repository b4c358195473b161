"""Drawing a row's label, with fonts that are on this machine."""

import contextlib
import functools
import math
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.media.values import Pixels

LABEL_HEIGHT = 16
_MOST_CHARACTERS = 60
_SIZE, _FALLBACK_SIZE, _BASELINE = 11, 13, 12  # Chinese characters need the larger size


def one_line(label: str) -> str:
    """Return a label as it is drawn: on one line, and cut if it is long."""
    text = " ".join(label.split())
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"


def can_draw(text: str) -> bool:
    """Whether this machine has a font for each character."""
    return all(map(_font_for, text))


def draw_label(text: str, background: Pixels) -> Pixels:
    """Return a strip of ``3 h w`` pixels that shows a text, of which ``can_draw`` is true."""
    from PIL import Image, ImageDraw

    runs = [(font, "".join(characters)) for font, characters in groupby(text, _font_for)]
    width = math.ceil(sum(font.getlength(run) for font, run in runs)) + 6
    strip, x = Image.new("RGB", (width, LABEL_HEIGHT), tuple(background.ravel().tolist())), 3
    for font, run in runs:
        colour = "white" if background.mean() < 140 else "black"
        ImageDraw.Draw(strip).text((x, _BASELINE), run, colour, font, anchor="ls")
        x += font.getlength(run)
    return np.asarray(strip).transpose(2, 0, 1)


@functools.cache
def _font_for(character: str) -> Any:
    """Return matplotlib's own font if it has the character, else an installed one that has, or None."""
    # Finding this file imports nothing, which spares plain labels the import of matplotlib.
    spec = find_spec("matplotlib")
    usual = str(
        Path(spec.origin if spec and spec.origin else "").parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    )
    if character.isascii() or _has(usual, character):
        return _loaded(usual, _SIZE)
    for file in _installed_fonts():
        if _has(file, character):
            with contextlib.suppress(OSError):  # a font of colour emoji comes in one size only
                return _loaded(file, _FALLBACK_SIZE)
    return None


@functools.cache
def _installed_fonts() -> list[str]:
    """Return the system's font files, regular sans-serif ones first. LastResort has a box for everything."""
    from matplotlib.font_manager import findSystemFonts

    files = [file for file in findSystemFonts() if "lastresort" not in file.lower()]
    return sorted(files, key=lambda file: ("sans" not in file.lower(), "regular" not in file.lower(), file))


def _has(file: str, character: str) -> bool:
    from matplotlib.ft2font import FT2Font

    try:
        return bool(FT2Font(file).get_char_index(ord(character)))
    except (OSError, RuntimeError):
        return False


@functools.cache
def _loaded(file: str, size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.truetype(file, size) if Path(file).exists() else ImageFont.load_default(size)
