"""`cfgcache compare`: stock beside cfgcache, on one seed."""
