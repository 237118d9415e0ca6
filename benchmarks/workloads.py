"""What the benchmarks run. Unless a name says otherwise, the prompt has 30 tokens and the negative is empty."""

from functools import partial

from tests.fixtures.pipelines import cosmos3, ltx, omnigen, pixart, sana, stable_diffusion, wan

from .building import called_with

PROMPT = {"prompt": (30,), "negative": (1,)}
SDXL_BLOCKS = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
}
SD_BLOCKS = {
    "down_block_types": (*["CrossAttnDownBlock2D"] * 3, "DownBlock2D"),
    "up_block_types": ("UpBlock2D", *["CrossAttnUpBlock2D"] * 3),
}
sd = partial(stable_diffusion, attention_head_dim=8, **SD_BLOCKS)
sdxl = partial(stable_diffusion, negative=(0,), pipeline="StableDiffusionXLPipeline", **SDXL_BLOCKS)

# Narrow and shallow, with about 256 image tokens, in the real models' proportions. For a CPU, in fp32.
NARROW = {
    "OmniGen edit": partial(
        omnigen, 256, images=1, prompt=30, hidden_size=384, num_attention_heads=4, intermediate_size=1024, num_layers=4
    ),
    "Cosmos3, prompts of 375 and 15": partial(
        cosmos3,
        256,
        prompt=375,
        negative=15,
        hidden_size=256,
        head_dim=32,
        num_attention_heads=8,
        intermediate_size=768,
        num_hidden_layers=4,
        rope_axes_dim=[6, 5, 5],
    ),
    "Sana": partial(
        sana,
        128,
        **PROMPT,
        slots=300,
        num_attention_heads=14,
        attention_head_dim=32,
        num_cross_attention_heads=4,
        caption_channels=460,
        num_layers=4,
    ),
    "PixArt": partial(
        pixart,
        256,
        **PROMPT,
        slots=300,
        num_attention_heads=4,
        attention_head_dim=72,
        caption_channels=1024,
        num_layers=4,
    ),
    "LTX": partial(
        ltx,
        256,
        25,
        **PROMPT,
        slots=128,
        num_attention_heads=4,
        attention_head_dim=64,
        caption_channels=512,
        num_layers=4,
    ),
    "SD 1.5": partial(sd, 256, block_out_channels=(32, 64, 128, 128), cross_attention_dim=80),
    "SDXL": partial(
        sdxl,
        256,
        block_out_channels=(32, 64, 128),
        attention_head_dim=(1, 2, 4),
        transformer_layers_per_block=(1, 1, 3),
        cross_attention_dim=208,
    ),
    "Wan": partial(
        wan, 128, 13, **PROMPT, num_attention_heads=2, attention_head_dim=128, text_dim=512, ffn_dim=1024, num_layers=4
    ),
}

# The published models' widths and depths. For a GPU, in bf16.
omnigen_real = partial(
    omnigen, prompt=30, hidden_size=3072, num_attention_heads=32, intermediate_size=8192, num_layers=32
)
cosmos3_real = partial(
    cosmos3,
    negative=15,
    hidden_size=4096,
    head_dim=128,
    num_attention_heads=32,
    num_key_value_heads=8,
    intermediate_size=12288,
    num_hidden_layers=36,
    rope_axes_dim=[24, 20, 20],
)
sana_real = partial(
    sana,
    **PROMPT,
    slots=300,
    in_channels=32,
    num_attention_heads=70,
    attention_head_dim=32,
    num_cross_attention_heads=20,
    caption_channels=2304,
    num_layers=20,
)
# `size` counts pixels of the tiny autoencoders, which compress by 8 (LTX's by 32).
REAL = {
    "OmniGen edit, 512 px": partial(omnigen_real, 512, images=1),
    "OmniGen edit, 1024 px": partial(omnigen_real, 1024, images=1),
    "OmniGen text to image, 1024 px": partial(omnigen_real, 1024),
    "Cosmos3 image, 1024 px, prompt of 375": partial(cosmos3_real, 512, prompt=375),
    "Cosmos3 image, 1024 px, prompt of 1,500": partial(cosmos3_real, 512, prompt=1500),
    "Cosmos3 video, 960 px, 189 frames, prompt of 1,500": partial(cosmos3_real, 480, prompt=1500, frames=189),
    "Sana 1.6B, 1024 px": partial(sana_real, 256),
    "Sana 1.6B, 1024 px, 4 prompts": partial(sana_real, 256, prompt=(30, 12, 21, 45), negative=(1,) * 4),
    "PixArt-Sigma, 1024 px": partial(
        pixart,
        1024,
        **PROMPT,
        slots=300,
        num_attention_heads=16,
        attention_head_dim=72,
        caption_channels=4096,
        num_layers=28,
    ),
    "LTX 2B, 512 px, 121 frames": partial(
        ltx,
        512,
        121,
        **PROMPT,
        slots=128,
        num_attention_heads=32,
        attention_head_dim=64,
        caption_channels=4096,
        num_layers=28,
    ),
    "SD 1.5, 512 px": partial(
        sd,
        512,
        block_out_channels=(320, 640, 1280, 1280),
        layers_per_block=2,
        norm_num_groups=32,
        cross_attention_dim=768,
    ),
    "SDXL, 1024 px": partial(
        sdxl,
        1024,
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 2, 10),
        layers_per_block=2,
        norm_num_groups=32,
        cross_attention_dim=2048,
    ),
    "Wan 1.3B, 640 px, 17 frames": partial(
        wan,
        640,
        17,
        **PROMPT,
        num_attention_heads=12,
        attention_head_dim=128,
        text_dim=4096,
        ffn_dim=8960,
        num_layers=30,
    ),
}
REAL |= {  # the pipelines' default sizes
    "Wan 1.3B, 832 x 480 px, 81 frames": partial(
        called_with, REAL["Wan 1.3B, 640 px, 17 frames"], height=480, width=832, num_frames=81
    ),
    "LTX 2B, 704 x 512 px, 161 frames": partial(
        called_with, REAL["LTX 2B, 512 px, 121 frames"], width=704, num_frames=161
    ),
}
