"""`cfgcache check`: the attention back ends on this device. It needs torch alone."""
