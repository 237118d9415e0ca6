"""Trains the demo model: `python -m training.demo FOLDER`."""

import argparse
import multiprocessing
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import AutoencoderDC, FlowMatchEulerDiscreteScheduler, SanaPipeline, SanaTransformer2DModel
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import Gemma2Config, Gemma2Model, PreTrainedTokenizerFast

from cfgcache.integrations.tools.demo import SIZE, VOCABULARY

from .fitting import fit
from .scenes import scene

LATENT_CHANNELS = 8
CROP = 48
EMPTY_CAPTIONS = 0.1  # the share that teaches the unconditional branch


def untrained_pipeline() -> Any:
    words = ["<pad>", "<bos>", "<unk>", *VOCABULARY]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(Regex("[.,!]"), " ")
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    text_config = Gemma2Config(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        query_pre_attn_scalar=32,
        bos_token_id=1,
        eos_token_id=None,
    )
    widths, depths, scales = (16, 32, 64, 64), (1, 1, 1, 1), ((), (), (), ())
    return SanaPipeline(
        tokenizer=PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>", unk_token="<unk>"
        ),
        text_encoder=Gemma2Model(text_config),
        vae=AutoencoderDC(
            latent_channels=LATENT_CHANNELS,
            encoder_block_out_channels=widths,
            decoder_block_out_channels=widths,
            encoder_layers_per_block=depths,
            decoder_layers_per_block=depths,
            encoder_qkv_multiscales=scales,
            decoder_qkv_multiscales=scales,
            decoder_conv_act_fn="silu",
        ),
        transformer=SanaTransformer2DModel(
            in_channels=LATENT_CHANNELS,
            out_channels=LATENT_CHANNELS,
            num_attention_heads=6,
            attention_head_dim=32,
            num_layers=5,
            num_cross_attention_heads=6,
            cross_attention_head_dim=32,
            cross_attention_dim=192,
            caption_channels=64,
            sample_size=SIZE // 8,
            patch_size=2,
            interpolation_scale=1,
        ),
        scheduler=FlowMatchEulerDiscreteScheduler(),
    )


def train_autoencoder(vae: Any, images: Tensor, batch: int, seconds: float) -> Tensor:
    """Returns the images' latents, scaled to unit variance."""

    def loss() -> Tensor:
        top, left = torch.randint(SIZE - CROP + 1, (2,)).tolist()  # it is all convolutions, so crops will do
        picks = torch.randint(len(images), (batch,), device=images.device)
        pixels = images[picks, :, top : top + CROP, left : left + CROP] / 127.5 - 1
        latents = vae.encode(pixels).latent.float()
        # Noise and a penalty keep the latent space smooth and centred.
        decoded = vae.decode(latents + 0.05 * torch.randn_like(latents)).sample.float()
        return F.l1_loss(decoded, pixels) + 2 * F.mse_loss(decoded, pixels) + 0.003 * latents.square().mean()

    fit(vae, loss, 3e-3, seconds)
    with torch.no_grad():
        latents = torch.cat([vae.encode(chunk / 127.5 - 1).latent for chunk in images.split(batch)])
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    return latents * vae.config.scaling_factor


def train_denoiser(pipe: Any, latents: Tensor, captions: list[str], batch: int, seconds: float) -> None:
    device = latents.device
    text = pipe.tokenizer([*captions, ""], padding=True, return_tensors="pt").to(device)

    def loss() -> Tensor:
        picks = torch.randint(len(latents), (batch,), device=device)
        rows = picks.masked_fill(torch.rand(batch, device=device) < EMPTY_CAPTIONS, len(captions))
        clean, noise = latents[picks], torch.randn_like(latents[:batch])
        sigma = torch.sigmoid(0.6 + 1.3 * torch.randn(batch, device=device))  # the layout is settled at high noise
        # Causal, and padded on the right, so the text encoder needs no mask.
        embeddings = pipe.text_encoder(text.input_ids[rows], use_cache=False)[0]
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1))
        velocity = pipe.transformer(noisy, embeddings, 1000 * sigma, encoder_attention_mask=text.attention_mask[rows])
        return F.mse_loss(velocity.sample.float(), noise - clean)

    fit(nn.ModuleList([pipe.text_encoder, pipe.transformer]), loss, 2e-3, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seconds", type=float, default=150, help="in all; the default suits a GPU")
    parser.add_argument("--images", "--pictures", type=int, default=60_000)
    parser.add_argument("--batch", type=int, default=384)
    options = parser.parse_args()

    with multiprocessing.Pool() as pool:
        arrays, captions = zip(*pool.map(scene, range(options.images), chunksize=256), strict=True)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = torch.from_numpy(np.stack(arrays)).to(device).permute(0, 3, 1, 2)
    pipe = untrained_pipeline().to(device)
    latents = train_autoencoder(pipe.vae, images, max(options.batch // 2, 1), 0.25 * options.seconds)
    train_denoiser(pipe, latents, list(captions), options.batch, 0.75 * options.seconds)
    pipe.to("cpu", torch.float16, silence_dtype_warnings=True).save_pretrained(options.folder)


if __name__ == "__main__":
    main()
