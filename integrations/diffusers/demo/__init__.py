"""A stock Sana pipeline of 4M parameters that draws simple scenes. `train.py` made it."""

from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parent / "model"

# Sana's defaults are meant for 1024 px and for a text encoder that follows instructions.
SETTINGS = {"height": 128, "width": 128, "use_resolution_binning": False, "complex_human_instruction": None}


def load() -> Any:
    """The demo pipeline, to be called with `**SETTINGS`."""
    from diffusers import SanaPipeline

    return SanaPipeline.from_pretrained(FOLDER, dtype=torch.float32, local_files_only=True)
