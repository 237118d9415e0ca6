"""Edit an image with OmniGen. Its three guidance branches each run their text and input image once, not per step.

    python examples/omnigen_edit.py photo.jpg "make it winter"

OmniGen's pipeline needs torchvision. The default model is a download of several GB.
"""

import argparse

import torch
from diffusers import OmniGenPipeline
from diffusers.utils import load_image

import cfgcache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("instruction")
    parser.add_argument("--model", default="Shitao/OmniGen-v1-diffusers")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--out", default="edited.png")
    options = parser.parse_args()

    image = load_image(options.image)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipe = OmniGenPipeline.from_pretrained(options.model, dtype=dtype).to(device)
    handle = cfgcache.enable(pipe)
    edited = pipe(
        f"<img><|image_1|></img> {options.instruction}",
        input_images=[image],
        use_input_image_size_as_output=True,
        num_inference_steps=options.steps,
        guidance_scale=2.0,
        img_guidance_scale=1.6,
        generator=torch.Generator().manual_seed(0),
    ).images[0]
    edited.save(options.out)
    print(handle.report())


if __name__ == "__main__":
    main()
