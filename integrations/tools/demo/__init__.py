"""The demo is a stock Sana pipeline of 4M parameters that draws simple scenes."""

import re
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent / "model"
SIZE = 128
WORDS = {
    "subjects": [
        *("lighthouse", "house", "tree", "boat", "balloon", "car", "rocket", "mushroom"),
        *("circle", "square", "triangle", "star"),
    ],
    "colours": ["red", "orange", "yellow", "green", "blue", "purple", "pink", "white", "black"],
    "grounds": ["grass", "sand", "snow", "sea"],
    "times": ["dawn", "noon", "dusk", "night"],
    "and": ["a", "an", "the", "at", "on", "in"],
}
VOCABULARY = [word for kind in ("and", "colours", "subjects", "grounds", "times") for word in WORDS[kind]]  # by token

# Sana's defaults are meant for 1024 px and for a text encoder that follows instructions.
SETTINGS = {"height": SIZE, "width": SIZE, "use_resolution_binning": False, "complex_human_instruction": None}


def load() -> Any:
    """Returns the demo pipeline, to be called with `**SETTINGS`."""
    from diffusers import SanaPipeline

    return SanaPipeline.from_pretrained(FOLDER, dtype=torch.float32, local_files_only=True)


def unknown_words(prompt: str) -> list[str]:
    return [word for word in re.findall(r"[^\s.,!]+", prompt.lower()) if word not in VOCABULARY]
