"""What this thread's denoiser pass runs under. Patches on the model read it, and do nothing where it is None."""

from typing import Any

from cfgcache.patching import PerThread

plan = PerThread[Any](None)  # a `Plan`
modulation = PerThread[Any](None)  # what stands in for the modulation layers
on_block = PerThread[Any](None)  # what takes each block's call, while branches go block by block
