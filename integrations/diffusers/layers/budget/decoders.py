"""How much of an error in the latents reaches the user's pixels."""

from typing import Any

from torch import nn

from ...batching import Arguments

# In dB: the squared error of pixels from 0 to 1, over that of the scheduler's latents.
PIXELS = -6.0  # latents that are the pixels, from -1 to 1
# By scaling factor, as `python -m benchmarks.decoders` measures them: Stable Diffusion's, SDXL's and the demo's.
MEASURED = {0.18215: -10.0, 0.13025: -3.0, 1.36178: -13.5}
UNKNOWN = -8.0  # midway


def decoder_gain(pipe: Any, call: Arguments) -> float | None:
    """None if the call returns its latents."""
    if call.get("output_type") == "latent":
        return None
    for part in vars(pipe).values():
        is_decoder = isinstance(part, nn.Module) and hasattr(type(part), "decode")
        if is_decoder and any(weight.ndim in (2, 4, 5) for weight in part.parameters()):  # or it only rearranges
            factor = getattr(getattr(part, "config", None), "scaling_factor", None)
            return MEASURED.get(round(factor, 5), UNKNOWN) if isinstance(factor, float) else UNKNOWN
    return PIXELS
