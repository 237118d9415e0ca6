"""How much of an error in the latents reaches the user's pixels or sound."""

from typing import Any

from torch import nn

from ...batching import Arguments
from ...signature import LATENT_FIELDS, SOUND, VALUES, result_fields, stream_names
from .streams import Destination

# In dB: the squared error of pixels from 0 to 1, over that of the scheduler's latents.
PIXELS = -6.0  # latents that are the pixels, from -1 to 1
# By scaling factor: Stable Diffusion's and SDXL's from `python -m benchmarks.decoders`, and the demo's from its calls.
MEASURED = {0.18215: -10.0, 0.13025: -3.0, 1.36178: -13.5}
UNKNOWN = -8.0  # midway
WAVEFORM = 4.0  # over the sound's own power, on the one model of sound that was measured


def destinations(pipe: Any, call: Arguments) -> list[Destination]:
    """Of each stream."""
    is_latent = call.get("output_type") == "latent" or set(result_fields(pipe, call) or [""]) <= LATENT_FIELDS.keys()
    gains = {SOUND: WAVEFORM, VALUES: None}
    names = stream_names(pipe, call)
    return [Destination(name, None if is_latent else gains.get(name, _pixel_gain(pipe))) for name in names]


def _pixel_gain(pipe: Any) -> float:
    for part in vars(pipe).values():
        is_decoder = isinstance(part, nn.Module) and hasattr(type(part), "decode")
        if is_decoder and any(weight.ndim in (2, 4, 5) for weight in part.parameters()):  # or it only rearranges
            factor = getattr(getattr(part, "config", None), "scaling_factor", None)
            return MEASURED.get(round(factor, 5), UNKNOWN) if isinstance(factor, float) else UNKNOWN
    return PIXELS
