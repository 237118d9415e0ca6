"""One guidance branch on each rank, with the bundled demo model.

torchrun --nproc-per-node 2 examples/two_ranks.py
"""

import os

import torch
import torch.distributed as dist

import cfgcache
from cfgcache.integrations.diffusers import demo

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

pipe = demo.load().to(device)  # or any diffusers pipeline
pipe.set_progress_bar_config(disable=dist.get_rank() > 0)
handle = cfgcache.enable(pipe, group=dist.group.WORLD)

# Every rank makes the same call, with the same seed, and gets the same image.
generator = torch.Generator().manual_seed(0)
image = pipe("a red boat on the sea at dawn", **demo.SETTINGS, generator=generator).images[0]
if dist.get_rank() == 0:
    image.save("boat.png")
    print(handle.report())
dist.destroy_process_group()
