"""The labelled picture sheet."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .trial import Trial

MIN_TILE = 256  # smaller pictures are enlarged by whole pixels
MAX_FRAMES = 4
GAIN = 10  # of the difference picture


def draw_sheet(prompt: str, trial: Trial) -> Image.Image:
    """A column each for stock, cfgcache and their difference. A video gets a row for each of a few frames."""
    count, height, width, _ = trial.stock.shape
    zoom = -(-MIN_TILE // width)
    width, height = width * zoom, height * zoom
    picks = np.linspace(0, count - 1, min(count, MAX_FRAMES)).round().astype(int)
    stock, ours = trial.stock[picks], trial.cfgcache[picks]
    columns = {
        f"stock, {trial.stock_seconds:.2f} s": stock,
        f"cfgcache, {trial.cfgcache_seconds:.2f} s ({trial.speedup:.2f}x)": ours,
        f"difference x{GAIN} (black: none)": GAIN * np.abs(stock - ours),
    }

    text_size = width // 16
    gap, line = text_size // 2 + 4, text_size * 3 // 2
    font = ImageFont.load_default(text_size)
    title = textwrap.wrap(prompt, width=76, max_lines=3, placeholder=" ...")
    top = gap + line * (len(title) + 1)
    sheet = Image.new("RGB", (gap + len(columns) * (width + gap), top + len(picks) * (height + gap)), "white")
    draw = ImageDraw.Draw(sheet)
    for index, text in enumerate(title):
        draw.text((gap, gap + index * line), text, "black", font)
    for column, (label, frames) in enumerate(columns.items()):
        left = gap + column * (width + gap)
        draw.text((left, top - line), label, "dimgray", font)
        for row, frame in enumerate(frames):
            pixels = (frame.clip(0, 1) * 255).round().astype(np.uint8)
            tile = Image.fromarray(pixels[..., :3] if pixels.shape[-1] > 1 else pixels[..., 0])
            sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), (left, top + row * (height + gap)))
    return sheet
