"""The rows of docs/compatibility.md. Each changes a case in place, and may add to the inputs of its calls."""

import copy
import tempfile
from functools import partial

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers import hooks
from diffusers.models.attention_processor import AttnProcessor2_0

from benchmarks import composed_pipelines as composed
from benchmarks import joint_pipelines as joint
from benchmarks import peers
from benchmarks.pipelines import Case, picture

from .harness import build
from .probes import at_step

CPU = torch.device("cpu")


def lora_weights(case, seed):
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, module in case.denoiser.named_modules():
        if name.endswith(("to_q", "to_k", "to_v")):
            for part, shape in (("A", (4, module.in_features)), ("B", (module.out_features, 4))):
                weights[f"transformer.{name}.lora_{part}.weight"] = 0.3 * torch.randn(shape, generator=generator)
    return weights


def scaled_lora(case):
    case.pipe.load_lora_weights(lora_weights(case, 0), adapter_name="style")
    case.inputs["attention_kwargs"] = {"scale": 0.6}


def fused_lora(case):
    case.pipe.load_lora_weights(lora_weights(case, 0), adapter_name="style")
    case.pipe.fuse_lora(lora_scale=0.6)


def hot_swapped_lora(case):
    scaled_lora(case)
    swap = partial(case.pipe.load_lora_weights, adapter_name="style", hotswap=True)
    case(num_inference_steps=1)
    swap(lora_weights(case, 1))
    case.inputs["callback_on_step_end"] = at_step(1, lambda *_: swap(lora_weights(case, 2)))


def reweighted_lora(case):
    scaled_lora(case)
    case.inputs["callback_on_step_end"] = at_step(1, lambda pipe, _: pipe.set_adapters("style", 0.2))


def peft_wrapper(case):
    config = peft.LoraConfig(target_modules=["to_k", "to_v"], init_lora_weights=False)
    case.pipe.unet = peft.get_peft_model(case.denoiser, config).eval()


def gguf_weights(case):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    for name, module in list(case.denoiser.blocks.named_modules()):
        if type(module) is torch.nn.Linear and not module.in_features % 32:
            kind = gguf.GGMLQuantizationType.Q8_0
            layer = GGUFLinear(module.in_features, module.out_features, compute_dtype=torch.float32)
            layer.weight = GGUFParameter(
                torch.tensor(gguf.quantize(module.weight.detach().numpy(), kind)), quant_type=kind
            )
            layer.bias = module.bias
            case.denoiser.blocks.set_submodule(name, layer)


def another_dtype(case):
    case(num_inference_steps=1)
    case.pipe.to(torch.float64)
    case.to("cpu", torch.float64)


def another_denoiser(case):
    case(num_inference_steps=1)
    case.pipe.transformer = type(case.denoiser).from_config(case.denoiser.config).eval()


def controlnet(guess_mode=False, nets=1):
    case = composed.controlnet(nets=nets)
    return Case(case.pipe, case.inputs | {"guess_mode": guess_mode})


def derived(kind, inputs, **parts):
    case = build("sd")
    parts = {name: part for name, part in case.pipe.components.items() if name != "image_encoder"} | parts
    return Case(kind(**parts, requires_safety_checker=False), case.inputs | inputs)


def t2i_adapter():
    adapter = diffusers.T2IAdapter(channels=[16, 32], num_res_blocks=1)
    return derived(diffusers.StableDiffusionAdapterPipeline, {"image": picture(64)}, adapter=adapter)


def ip_adapter(case):
    unet = case.denoiser
    layers = [unet.get_submodule(name[: -len(".processor")]) for name in unet.attn_processors if "attn2" in name]
    weights = {
        f"{2 * index + 1}.to_{kind}_ip.weight": 0.3 * torch.randn_like(attn.to_k.weight)
        for index, attn in enumerate(layers)
        for kind in "kv"
    }
    projection = {"proj.weight": torch.randn(4 * 24, 8), "proj.bias": torch.zeros(4 * 24)}
    projection |= {"norm.weight": torch.ones(24), "norm.bias": torch.zeros(24)}
    case.pipe.load_ip_adapter({"image_proj": projection, "ip_adapter": weights}, "", "", image_encoder_folder=None)
    case.inputs["ip_adapter_image_embeds"] = [torch.randn(2, 1, 8)]
    case.inputs["callback_on_step_end"] = at_step(1, lambda pipe, _: pipe.set_ip_adapter_scale(0.2))


def skip_layers():
    case = joint.sd3()
    case.inputs |= {"skip_guidance_layers": [1], "skip_layer_guidance_start": 0, "skip_layer_guidance_stop": 1}
    return case


def own_processor(case):
    class Halved(AttnProcessor2_0):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2

    case.denoiser.set_attn_processor(Halved())


def weights_on_disk(case):
    """As sequential offload, which cannot go from a CPU to a CPU: between its calls a layer has no weights."""
    case.folder = tempfile.TemporaryDirectory()
    case.pipe.enable_model_cpu_offload(device=CPU)  # tells the pipeline where its models run
    accelerate.hooks.remove_hook_from_module(case.denoiser)
    accelerate.disk_offload(case.denoiser, case.folder.name, CPU)


def cache(config):
    return lambda case: case.denoiser.enable_cache(copy.copy(config))


def broadcast(case):
    ranges = {f"{kind}_attention_timestep_skip_range": (-1, 1001) for kind in ("spatial", "cross")}
    ranges |= {f"{kind}_attention_block_skip_range": 2 for kind in ("spatial", "cross")}
    config = hooks.PyramidAttentionBroadcastConfig(
        **ranges, current_timestep_callback=lambda: case.pipe.current_timestep
    )
    case.denoiser.enable_cache(config)


def cache_dit(case):
    pytest.importorskip("cache_dit")
    peers.dbcache(case.pipe, threshold=10, warmup=1)


def on(name):
    return partial(build, name)


def nothing(case):
    pass


FIRST_BLOCK = cache(hooks.FirstBlockCacheConfig(threshold=10))
TAYLORSEER = hooks.TaylorSeerCacheConfig(
    3, 2, cache_identifiers=[r"blocks\.\d+\.attn\d"], taylor_factors_dtype=torch.float32
)
MAGCACHE = hooks.MagCacheConfig(threshold=1, retention_ratio=0.3, num_inference_steps=4, mag_ratios=[1.0] * 4)

# How to build the case, and how to set it up.
SETUPS = {
    "LoRA, loaded and scaled per call": (on("wan"), scaled_lora),
    "LoRA, fused": (on("sana"), fused_lora),
    "LoRA, hot-swapped between calls or by a callback": (on("sana"), hot_swapped_lora),
    "LoRA, re-weighted by a callback": (on("sana"), reweighted_lora),
    "A denoiser wrapped by peft": (on("sd"), peft_wrapper),
    "Fused QKV projections": (on("wan"), lambda case: case.denoiser.fuse_qkv_projections()),
    "Layerwise casting": (
        on("ltx"),
        lambda case: case.denoiser.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    ),
    "GGUF weights": (on("wan"), gguf_weights),
    "Layers that quantise their input": (
        on("sd"),
        lambda case: torch.ao.quantization.quantize_dynamic(case.denoiser.mid_block, inplace=True),
    ),
    "`pipe.to(dtype)`": (on("sana"), another_dtype),
    "A denoiser swapped for another": (on("sana"), another_denoiser),
    "ControlNet in guess mode": (partial(controlnet, guess_mode=True), nothing),
    "Several ControlNets": (partial(controlnet, nets=2), nothing),
    "T2I-Adapter": (t2i_adapter, nothing),
    "IP-Adapter, with a scale that a callback changes": (on("sd"), ip_adapter),
    "PAG": (partial(derived, diffusers.StableDiffusionPAGPipeline, {"pag_scale": 3.0}), nothing),
    "Skip-layer guidance in SD3": (skip_layers, nothing),
    "InstructPix2Pix": (composed.instruct_pix2pix, nothing),
    "A processor of your own": (on("sd"), own_processor),
    "`set_attention_backend`": (on("wan"), lambda case: case.denoiser.set_attention_backend("_native_math")),
    "Model offload": (on("wan"), lambda case: case.pipe.enable_model_cpu_offload(device=CPU)),
    "Sequential offload": (on("wan"), weights_on_disk),
    "Group offload": (on("wan"), lambda case: case.denoiser.enable_group_offload(CPU, num_blocks_per_group=1)),
    "`torch.compile`, prefix and cross families": (
        on("ltx"),
        lambda case: case.denoiser.compile_repeated_blocks(backend="eager", fullgraph=True),
    ),
    "`torch.compile`, other families": (
        on("flux"),
        lambda case: case.denoiser.single_transformer_blocks[0].compile(backend="eager", fullgraph=True),
    ),
    "FirstBlockCache, cross families": (on("wan"), FIRST_BLOCK),
    "TaylorSeer, cross families": (on("wan"), cache(TAYLORSEER)),
    "MagCache, cross families": (on("wan"), cache(MAGCACHE)),
    "PAB, cross families": (on("wan"), broadcast),
    "Those caches, other families": (on("qwen-image-padded"), FIRST_BLOCK),
    "cache-dit": (on("wan"), cache_dit),
    "Training mode": (on("sana"), lambda case: case.denoiser.train()),
}
