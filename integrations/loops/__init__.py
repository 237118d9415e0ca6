"""`cfgcache.sample`: a budget for any sampler that is a function. It imports neither diffusers nor transformers."""
