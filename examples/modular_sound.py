"""A modular pipeline that makes video with sound, such as LTX-2, under its own offload and a quality target.

Usage: python examples/modular_sound.py HUB_ID_OR_FOLDER "a ball bounces on a wooden floor"
"""

import argparse
from typing import Any

import torch
from diffusers import ComponentsManager, ModularPipeline

import cfgcache


def load(model: str) -> Any:
    manager = ComponentsManager()
    has_gpu = torch.cuda.is_available()
    pipe = ModularPipeline.from_pretrained(model, components_manager=manager)
    pipe.load_components(dtype=torch.bfloat16 if has_gpu else torch.float32)
    if has_gpu:
        manager.enable_auto_cpu_offload("cuda")
    return pipe


def main(pipe: Any, **call: Any) -> None:
    # Look and listen first: this writes a sheet, an animation, and a .wav of stock's sound and of ours.
    comparison = cfgcache.compare(pipe, call, psnr=25, rounds=1)
    print(comparison, *comparison.save("compare.png"), sep="\n")

    handle = cfgcache.enable(pipe, psnr=25)  # for the video's PSNR and the sound's SNR alike
    pipe(**call, generator=torch.Generator().manual_seed(1))  # it goes by the audit that `compare` has made
    for name, estimates in handle.report().estimated_psnr_by_output.items():
        print(f"{name}: about {estimates[0]:.0f} dB from stock's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt")
    options = parser.parse_args()
    main(load(options.model), prompt=options.prompt)
