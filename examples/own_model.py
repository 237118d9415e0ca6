"""A family for a model of your own. Usage: python examples/own_model.py"""

import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler, ModelMixin
from torch import Tensor, nn

import cfgcache
from cfgcache.integrations.diffusers import register_family

WIDTH = 32


class Painter(ModelMixin):
    def __init__(self) -> None:
        super().__init__()
        layer = {"d_model": WIDTH, "nhead": 2, "dim_feedforward": 64, "batch_first": True}
        self.read_prompt = nn.TransformerEncoderLayer(**layer)
        self.look = nn.ModuleList(nn.TransformerEncoderLayer(**layer) for _ in range(2))
        self.paint = nn.TransformerDecoderLayer(**layer)

    def forward(self, canvas: Tensor, noise_level: Tensor, prompt: Tensor) -> Tensor:
        canvas = canvas + noise_level[:, None, None]
        for block in self.look:
            canvas = block(canvas)
        return self.paint(canvas, self.read_prompt(prompt))


class PainterPipeline(DiffusionPipeline):
    def __init__(self, painter: Painter, scheduler: FlowMatchEulerDiscreteScheduler) -> None:
        self.register_modules(painter=painter, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, canvas: Tensor, prompt: Tensor, negative: Tensor, steps: int = 20) -> Tensor:
        self.scheduler.set_timesteps(steps)
        for time in self.scheduler.timesteps:
            level = time.expand(len(canvas)) / 1000
            wanted, unwanted = self.painter(canvas, level, prompt), self.painter(canvas, level, negative)
            canvas = self.scheduler.step(unwanted + 4 * (wanted - unwanted), time, canvas).prev_sample
        return canvas


def main() -> None:
    register_family(
        Painter,
        latents="canvas",
        time="noise_level",
        text_stages=["read_prompt"],
        image_stages=["look"],
        batched=["prompt"],
    )
    pipe = PainterPipeline(Painter().eval(), FlowMatchEulerDiscreteScheduler())
    inputs = torch.randn(1, 64, WIDTH), torch.randn(1, 8, WIDTH), torch.randn(1, 8, WIDTH)
    stock = pipe(*inputs)
    with cfgcache.enable(pipe, strict=True) as handle:
        ours = pipe(*inputs)
    print(handle.report())
    print("agrees with stock:", torch.allclose(ours, stock, atol=1e-4))


if __name__ == "__main__":
    main()
