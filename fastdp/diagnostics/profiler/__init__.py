"""`fastdp.profile`: time and memory by phase and by layer."""
