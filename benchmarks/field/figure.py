"""The README's picture: the first few samples of each method, and their difference from stock's."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from tests.fixtures.trained import psnr

COUNT, TILE, GAP, MARGIN, GAIN = 5, 84, 3, 190, 10


def draw(stock: Tensor, rows: dict[str, Tensor], path: Path) -> None:
    """A label gives the mean over all of a method's samples."""
    labels = {"stock": stock} | {f"{name}\n{psnr(images, stock):.1f} dB": images for name, images in rows.items()}
    sheet = Image.new("L", (MARGIN + 2 * COUNT * (TILE + GAP) + 3 * GAP, len(labels) * (TILE + GAP)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for place, (label, images) in enumerate(labels.items()):
        top, differences = place * (TILE + GAP), GAIN * (images - stock)[:COUNT].abs()
        pen.multiline_text((GAP, top + TILE // 2), label, "black", font, "lm")
        for column, image in enumerate([*images[:COUNT], *(differences if place else ())]):
            tile = Image.fromarray((image.mean(-1).clamp(0, 1) * 255).round().byte().numpy())
            left = MARGIN + column * (TILE + GAP) + (3 * GAP if column >= COUNT else 0)
            sheet.paste(tile.resize((TILE, TILE), Image.Resampling.NEAREST), (left, top))
    caption = f"difference from stock, x{GAIN} (black: none)"
    pen.text((MARGIN + COUNT * (TILE + GAP) + 3 * GAP, TILE - GAP), caption, "black", font, "ls")
    sheet.save(path, optimize=True)
