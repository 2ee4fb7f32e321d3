"""The commands of `python -m fastdp`."""
