"""`compare`: stock beside cfgcache, on the same seeds."""
