"""`cfgcache check`: the attention backends on this device. It needs torch alone."""
