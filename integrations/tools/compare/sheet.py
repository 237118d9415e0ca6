"""Draws the labelled image sheet, and for a video the same as an animation."""

import io
import textwrap
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

MIN_TILE = 256  # smaller images are enlarged by whole pixels
MAX_MOVING_TILE = 512  # larger frames of an animation are reduced
MAX_FRAMES = 4  # of a video or a batch, on the still sheet
FRAME_MILLISECONDS = 62
ANIMATED = (".webp", ".gif", ".apng")
GAIN = 10  # of the difference images
# Wide-ranging fonts of Linux, macOS and Windows, for prompts that Pillow's own Latin one cannot draw.
FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf")


class Column(NamedTuple):
    label: tuple[str, str]  # its two lines
    frames: np.ndarray  # [frames, height, width, channels], from 0 to 1
    less: np.ndarray | None = None  # makes it a difference

    def tile(self, index: int, size: tuple[int, int]) -> Image.Image:
        frame = self.frames[index] if self.less is None else GAIN * np.abs(self.frames[index] - self.less[index])
        pixels = (frame.clip(0, 1) * 255).round().astype(np.uint8)
        tile = Image.fromarray(pixels[..., :3] if pixels.shape[-1] > 1 else pixels[..., 0])
        return tile.resize(size, Image.Resampling.NEAREST if size[0] >= tile.width else Image.Resampling.BOX)


def check_name(path: Path) -> None:
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE or path.is_dir():
        raise ValueError(f"the sheet's path must name an image file, such as sheet.png, got {path}")
    try:
        _encoded(Image.new("RGB", (16, 16)), path)
    except (OSError, ValueError) as error:
        raise ValueError(f"a {path.suffix} file cannot hold a colour image ({error}); name a .png") from error


def sheet_files(sections: list[tuple[str, list[Column]]], is_video: bool, path: Path) -> dict[Path, bytes]:
    """Returns the content of the sheet and of its animation, by path. Each section has a title and its columns."""
    check_name(path)
    count = max(len(columns[0].frames) for _, columns in sections)
    moves = count > 1 and is_video
    files = {}
    if not (moves and path.suffix.lower() in ANIMATED):
        files[path] = _encoded(_draw(sections, np.linspace(0, 1, min(count, MAX_FRAMES)).tolist(), None), path)
    if moves:
        animation = path.with_suffix(ANIMATED[0]) if files else path
        first, *rest = (_draw(sections, [time], MAX_MOVING_TILE) for time in np.linspace(0, 1, count))
        files[animation] = _encoded(
            first, animation, save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0, lossless=True
        )
    return files


def _encoded(image: Image.Image, path: Path, **settings: Any) -> bytes:
    content = io.BytesIO()
    content.name = path.name  # Pillow takes the format from it
    image.save(content, **settings)
    return content.getvalue()


def _draw(sections: list[tuple[str, list[Column]]], times: Sequence[float], widest: int | None) -> Image.Image:
    """Each section has a line of tiles for each time, from 0 to 1."""
    width = max(columns[0].frames.shape[2] for _, columns in sections)
    width = min(width * -(-MIN_TILE // width), widest or 2**31)
    text_size = width // 16
    gap = text_size // 2 + 4
    line = text_size * 3 // 2
    font = ImageFont.load_default(text_size)
    most = max(len(columns) for _, columns in sections)
    parts = []
    last_title = ""
    for title, columns in sections:
        title_font, text = lettering(title if title != last_title else "", text_size)
        has_wide_letters = any(unicodedata.east_asian_width(letter) in "WF" for letter in text)
        lines = textwrap.wrap(text, width=most * (14 if has_wide_letters else 25), max_lines=3, placeholder=" ...")
        count, rows, across, _ = columns[0].frames.shape
        shown = times[:1] if count == 1 else times
        height = max(1, rows * width // across)
        top = gap + line * len(lines) + (gap if lines else 0)
        last_title = title
        part = Image.new("RGB", (gap + most * (width + gap), top + 2 * line + len(shown) * (height + gap)), "white")
        draw = ImageDraw.Draw(part)
        for index, text in enumerate(lines):
            draw.text((gap, gap + index * line), text, "black", title_font)
        for place, column in enumerate(columns):
            left = gap + place * (width + gap)
            draw.text((left, top), column.label[0], "black", font)
            draw.text((left, top + line), column.label[1], "dimgray", font)
            for row, time in enumerate(shown):
                tile = column.tile(round(time * (count - 1)), (width, height))
                part.paste(tile, (left, top + 2 * line + row * (height + gap)))
        parts.append(np.asarray(part))
    return Image.fromarray(np.concatenate(parts))


def lettering(text: str, size: int) -> tuple[Any, str]:
    """Returns the font that has most of the text's letters, and the text with escapes for those that it lacks."""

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
