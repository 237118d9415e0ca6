"""Tiny pipelines by name, and the comparison with stock."""

import functools
import importlib.util
from functools import partial
from unittest import mock

import pytest
import torch

import cfgcache
from benchmarks import composed_pipelines as composed
from benchmarks import joint_pipelines as joint
from benchmarks import more_pipelines as more
from benchmarks import pipelines
from benchmarks.pipelines import cosmos3, ltx, omnigen, pixart, sana, stable_diffusion, wan

sdxl = partial(stable_diffusion, negative=(0,))
wan_image = partial(wan, pipeline="WanImageToVideoPipeline")

CASES = {
    "omnigen": omnigen,
    "omnigen-edit": partial(omnigen, images=1),
    "omnigen-two-images": partial(omnigen, images=2),
    "omnigen-long-prompt": partial(omnigen, prompt=70),
    # The prefix alone stays under the switch of rotary factors; the whole sequence passes it.
    "omnigen-long-rope": partial(omnigen, size=96, prompt=70, original_max_position_embeddings=100),
    "cosmos3": cosmos3,
    "cosmos3-nemotron": partial(cosmos3, hidden_act="relu2", qk_norm_for_text=False, use_und_k_norm_for_gen=True),
    "sana": sana,
    "sana-qk-norm": partial(sana, negative=(3,), qk_norm="rms_norm_across_heads"),
    "pixart-alpha": partial(pixart, pipeline="PixArtAlphaPipeline"),
    "pixart-sigma": partial(pixart, negative=(4,)),
    "ltx": ltx,
    "ltx-image": partial(ltx, negative=(3,), pipeline="LTXImageToVideoPipeline"),
    "sd": stable_diffusion,
    "sd2": partial(stable_diffusion, use_linear_projection=True, upcast_attention=True),
    "sd-img2img": partial(stable_diffusion, pipeline="StableDiffusionImg2ImgPipeline"),
    "sd-inpaint": partial(stable_diffusion, pipeline="StableDiffusionInpaintPipeline", in_channels=9),
    "sdxl": partial(sdxl, pipeline="StableDiffusionXLPipeline", transformer_layers_per_block=(1, 2)),
    "sdxl-img2img": partial(sdxl, pipeline="StableDiffusionXLImg2ImgPipeline"),
    "sdxl-inpaint": partial(sdxl, pipeline="StableDiffusionXLInpaintPipeline"),
    "wan": wan,
    "wan-video": partial(wan, pipeline="WanVideoToVideoPipeline"),
    "wan-image": wan_image,
    "wan-image-short-text": partial(wan_image, slots=12),
    "wan-image-miscut-text": partial(wan_image, slots=400),
    "wan2.2": partial(wan, two_stage=True),
    "wan2.2-image": partial(wan_image, two_stage=True),
    "wan2.2-5b-image": partial(wan_image, expand_timesteps=True),
    "sana-video": more.sana_video,
    "krea2": more.krea2,
    "ideogram4": joint.ideogram4,
    "hunyuan-video": joint.hunyuan_video15,
    "qwen-image": joint.qwen_image,
    "qwen-image-padded": partial(joint.qwen_image, prompt=(7, 4), negative=(3, 1), slots=12),
    "qwen-image-edit": partial(more.qwen_image_edit, zero_cond_t=True),
    "flux": joint.flux,
    "flux-kontext": partial(joint.flux, pipeline="FluxKontextPipeline"),
    "flux-controlnet": composed.flux_controlnet,
    "flux2": more.flux2,
    "flux3": more.flux3,
    "chroma": more.chroma,
    "auraflow": more.auraflow,
    "sd3": more.sd3_without_t5,
    "lumina2": joint.lumina2,
    "z-image": partial(joint.z_image, size=128, prompt=(40,)),
    "ltx2": joint.ltx2,
    "modular-sdxl": composed.modular_sdxl,
    "modular-qwen-image": more.modular_qwen_image,
    "modular-wan": more.modular_wan,
}
ONE_PER_FAMILY = ["omnigen-edit", "cosmos3", "sana", "pixart-sigma", "ltx", "sdxl", "wan"]  # of those that keep K/V
JOINT = ["krea2", "ideogram4", "hunyuan-video", "qwen-image-padded", "auraflow", "sd3", "lumina2"]
STAGED = ["z-image", "flux3", "ltx2"]  # the saving is in shared stages alone
# And in packing alone.
PACKED = [
    "qwen-image",
    "qwen-image-edit",
    "modular-qwen-image",
    "flux",
    "flux-kontext",
    "flux-controlnet",
    "flux2",
    "chroma",
]


def build(name, **changes) -> pipelines.Case:
    if name.startswith("omnigen") and not importlib.util.find_spec("torchvision"):
        pytest.skip("OmniGen's pipeline needs torchvision")
    torch.manual_seed(0)
    case = CASES[name](**changes)
    with torch.no_grad():
        for weight in case.denoiser.parameters():
            if weight.ndim == 1:  # fresh norms are all ones, which would hide the use of a wrong one
                weight += 0.3 * torch.randn_like(weight)
    return case


def predictions(case, **changes):
    """Every prediction that a call hands to its scheduler, or to a copy of it."""
    scheduler = type(case.pipe.scheduler)
    seen, stock = [], scheduler.step

    @functools.wraps(stock)
    def step(self, prediction, *args, **kwargs):
        seen.append(prediction.detach().double().cpu())
        return stock(self, prediction, *args, **kwargs)

    with mock.patch.object(scheduler, "step", step):
        case(**changes)
    return seen


def worst_error(got, expected):
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def assert_exact(case, pack=False, **changes):
    """Stock's predictions, with every pass on the fast path. Returns the report. Packing has tests of its own."""
    expected = predictions(case, **changes)
    with cfgcache.enable(case.pipe, strict=True, pack=pack) as handle:
        got = predictions(case, **changes)
    assert worst_error(got, expected) < 1e-4
    report = handle.report()
    assert report.applied and not report.fallbacks
    return report


def assert_falls_back(case, reason, **changes):
    """Stock's predictions, one warning over two calls, the reason in the report, and an error under strict."""
    expected = predictions(case, **changes)
    with cfgcache.enable(case.pipe) as handle, pytest.warns(cfgcache.FallbackWarning, match=reason) as caught:
        errors = [worst_error(predictions(case, **changes), expected) for _ in range(2)]
    assert all(error < 1e-4 for error in errors)
    assert sum(warning.category is cfgcache.FallbackWarning for warning in caught) == 1
    assert reason in str(handle.report())
    with cfgcache.enable(case.pipe, strict=True), pytest.raises(cfgcache.FallbackError, match=reason):
        case(**changes)
    return handle.report()
