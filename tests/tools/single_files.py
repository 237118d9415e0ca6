"""Writes small models in the layouts that people download: Stable Diffusion's original one, and GGUF."""

import re

import torch
from diffusers.loaders.single_file_utils import DIFFUSERS_TO_LDM_MAPPING as NAMES
from safetensors.torch import save_file

UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
VAE_PARTS = {
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "down_blocks": "down",
    "resnets": "block",
    "downsamplers.0": "downsample",
    "upsamplers.0": "upsample",
    "conv_shortcut": "nin_shortcut",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_": "",
}


def renamed(name, parts):
    for old, new in parts.items():
        name = name.replace(old, new)
    return name


def unet_name(name):
    """The UNet has one layer to a block, and attention in each."""
    if listed := (NAMES["unet"]["layers"] | NAMES["unet"]["addition_embed_type"]).get(name):
        return listed
    side, block, kind, layer, rest = re.fullmatch(r"(\w+)_blocks?\.(\d\.)?(\w+)\.(\d)\.(.*)", name).groups()
    place = 2 * int(float(block or 0)) + int(layer)
    if kind == "downsamplers":
        return f"input_blocks.{place + 2}.0.{rest.replace('conv', 'op')}"
    if kind == "upsamplers":
        return f"output_blocks.{place + 1}.2.{rest}"
    is_resnet = kind == "resnets"
    rest = renamed(rest, UNET_RESNET) if is_resnet else rest
    if side == "mid":
        return f"middle_block.{2 * place if is_resnet else 1}.{rest}"
    group = f"input_blocks.{place + 1}" if side == "down" else f"output_blocks.{place}"
    return f"{group}.{0 if is_resnet else 1}.{rest}"


def unet_weights(unet):
    return {f"model.diffusion_model.{unet_name(name)}": weight for name, weight in unet.state_dict().items()}


def vae_weights(vae):
    last = len(vae.config.up_block_types) - 1
    parts = VAE_PARTS | {f"up_blocks.{index}": f"up.{last - index}" for index in range(last + 1)}
    weights = vae.state_dict().items()
    return {f"first_stage_model.{NAMES['vae'].get(name) or renamed(name, parts)}": x for name, x in weights}


def clip_weights(model, prefix):
    return {f"{prefix}.text_model.{name.removeprefix('text_model.')}": x for name, x in model.state_dict().items()}


def open_clip_weights(model, prefix):
    own = model.state_dict()
    weights = {new: own[name] for name, new in NAMES["openclip"]["layers"].items()}
    weights["text_projection"] = weights["text_projection"].T
    for name, weight in own.items():
        new = "transformer." + renamed(name, NAMES["openclip"]["transformer"])
        if "q_proj" in name:
            weights[new.replace("q_proj.", "in_proj_")] = torch.cat([own[name.replace("q_", f"{x}_")] for x in "qkv"])
        elif ".layers." in name and not re.search("[kv]_proj", name):
            weights[new] = weight
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def checkpoint_weights(pipe):
    weights = unet_weights(pipe.unet) | vae_weights(pipe.vae)
    if not hasattr(pipe, "text_encoder_2"):
        return weights | clip_weights(pipe.text_encoder, "cond_stage_model.transformer")
    weights |= clip_weights(pipe.text_encoder, "conditioner.embedders.0.transformer")
    return weights | open_clip_weights(pipe.text_encoder_2, "conditioner.embedders.1.model")


def write(weights, path):
    save_file({name: weight.contiguous().clone() for name, weight in weights.items()}, path)


def write_gguf(weights, path):
    """The matrices of the blocks are quantised to 8 bits."""
    import gguf

    writer = gguf.GGUFWriter(path, "test")
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, weight in weights.items():
        if "blocks" in name and weight.ndim == 2 and not weight.shape[1] % 32:
            writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
