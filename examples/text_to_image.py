"""Text to image with one added line. Usage: python examples/text_to_image.py [HUB_ID_OR_FOLDER]

With no argument it uses the bundled demo model, and needs no network.
"""

import sys

import torch
from diffusers import DiffusionPipeline

import cfgcache
from cfgcache.integrations.diffusers import demo


def main(model: str | None = None) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = DiffusionPipeline.from_pretrained(model or demo.FOLDER, dtype=dtype).to(device)
    settings = {} if model else demo.SETTINGS

    handle = cfgcache.enable(pipe)

    image = pipe("a lighthouse at dusk", generator=torch.Generator().manual_seed(0), **settings).images[0]
    image.save("lighthouse.png")
    print(handle.report())


if __name__ == "__main__":
    main(*sys.argv[1:])
