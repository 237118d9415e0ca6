"""The labelled image sheet."""

import textwrap
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .trial import Take, Trial

MIN_TILE = 256  # smaller images are enlarged by whole pixels
MAX_FRAMES = 4
GAIN = 10  # of the difference images
# Wide-ranging fonts of Linux, macOS and Windows, for prompts that Pillow's own Latin one cannot draw.
FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf")

Section = list[tuple[str, np.ndarray]]  # a label and its frames for each column


def draw_sheet(prompt: str, trial: Trial) -> Image.Image:
    """A row for stock and cfgcache, and one for each budget. A video repeats each row for a few of its frames."""
    count, height, width, _ = trial.stock.frames.shape
    zoom = -(-MIN_TILE // width)
    width, height = width * zoom, height * zoom
    picks = np.linspace(0, count - 1, min(count, MAX_FRAMES)).round().astype(int)
    sections = _sections(trial, picks)

    text_size = width // 16
    gap, line = text_size // 2 + 4, text_size * 3 // 2
    font = ImageFont.load_default(text_size)
    title_font, text = _lettering(" ".join(prompt.split()), text_size)
    has_wide_letters = any(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    title = textwrap.wrap(text, width=44 if has_wide_letters else 76, max_lines=3, placeholder=" ...")
    top, section_height = gap + line * len(title), line + len(picks) * (height + gap)
    sheet = Image.new("RGB", (gap + len(sections[0]) * (width + gap), top + len(sections) * section_height), "white")
    draw = ImageDraw.Draw(sheet)
    for index, text in enumerate(title):
        draw.text((gap, gap + index * line), text, "black", title_font)
    for section in sections:
        for column, (label, frames) in enumerate(section):
            left = gap + column * (width + gap)
            draw.text((left, top), label, "dimgray", font)
            for row, frame in enumerate(frames):
                sheet.paste(_tile(frame, width, height), (left, top + line + row * (height + gap)))
        top += section_height
    return sheet


def _lettering(text: str, size: int) -> tuple[Any, str]:
    """The font that has most of the text's letters, and the text with escapes for those that it lacks."""

    def lacking(font: Any) -> set[str]:
        blank = bytes(font.getmask("\U0010ffff"))
        return {letter for letter in set(text) - {" "} if bytes(font.getmask(letter)) == blank}

    fonts = [ImageFont.load_default(size)]
    for name in FONTS if lacking(fonts[0]) else ():
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    font = min(fonts, key=lambda font: len(lacking(font)))
    missing = lacking(font)
    return font, "".join(ascii(letter)[1:-1] if letter in missing else letter for letter in text)


def _sections(trial: Trial, picks: np.ndarray) -> list[Section]:
    stock, exact = trial.stock, trial.exact

    def scored(take: Take) -> tuple[str, np.ndarray]:
        return f"{take.name}: {trial.decibels(take)}, {trial.speedup(take):.2f}x", take.frames[picks]

    def difference(label: str, take: Take) -> tuple[str, np.ndarray]:
        return label, GAIN * np.abs(stock.frames[picks] - take.frames[picks])

    first = [
        (f"stock, {stock.seconds:.2f} s", stock.frames[picks]),
        (f"cfgcache, {exact.seconds:.2f} s ({trial.speedup(exact):.2f}x)", exact.frames[picks]),
        difference(f"difference x{GAIN} (black: none)", exact),
    ]
    label = f"the budget's difference x{GAIN}"
    return [first, *([scored(shorter), scored(take), difference(label, take)] for take, shorter in trial.budgets)]


def _tile(frame: np.ndarray, width: int, height: int) -> Image.Image:
    pixels = (frame.clip(0, 1) * 255).round().astype(np.uint8)
    tile = Image.fromarray(pixels[..., :3] if pixels.shape[-1] > 1 else pixels[..., 0])
    return tile.resize((width, height), Image.Resampling.NEAREST)
