"""The command reads its prompts from a file, or takes a built-in set."""

import io
import random
from pathlib import Path

from cfgcache.cli import CommandError

from ..demo import WORDS

MAX_BYTES = 2**20
SAMPLES = 32  # for the demo, and for a pipeline that takes no prompt

BUILT_IN = [
    "a lighthouse on a rocky coast at dusk, with waves breaking below",
    "a close portrait of an old fisherman, soft window light",
    "a tabby cat asleep on a stack of books",
    "a crowded night market in the rain, neon signs reflected in puddles",
    "a watercolour of a mountain village in autumn",
    'a bakery shopfront with a painted sign that reads "Fresh Bread"',
    "a glass bottle of perfume on white marble, studio product photo",
    "two children flying a red kite on a windy beach",
    "an anime drawing of a girl waiting at a country railway station",
    "a macro photo of a dragonfly on a wet leaf",
    "a bright modern kitchen with a wooden table and a bowl of lemons",
    "a horse galloping through fresh snow",
    "a flat vector logo of a fox, orange on white",
    "an aerial view of a river winding through a dense forest",
    "an oil painting of a sailing ship in a storm",
    "a steaming bowl of noodle soup with herbs and a boiled egg",
    "an astronaut repairing a satellite, with the Earth behind",
    "a black and white street photo of a cyclist crossing a bridge",
    "a dragon coiled around a ruined tower, fantasy concept art, dramatic clouds, intricate scales, golden light",
    "a dancer in a flowing green dress, turning on a dark stage",
    "an isometric 3D render of a small cosy bedroom",
    "a pencil sketch of a pair of hands holding a teacup",
    "a vintage car parked by a desert road at noon",
    "fog",
]


def demo_prompts() -> list[str]:
    pick = random.Random(0).choice
    kinds = ("colours", "subjects", "grounds", "times")
    return ["a {} {} on the {} at {}".format(*(pick(WORDS[kind]) for kind in kinds)) for _ in range(SAMPLES)]


def read_prompts(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise CommandError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a file of prompts")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read the prompts in {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text (byte {error.start + 1}); save it in that encoding") from error
    if "\0" in text:
        raise CommandError(f"{path} is not UTF-8 text (it holds zero bytes, as UTF-16 does); save it in that encoding")
    prompts = [line.strip() for line in io.StringIO(text, newline=None) if line.strip()]
    if not prompts:
        raise CommandError(f"{path} is empty; write one prompt on each line")
    return prompts
