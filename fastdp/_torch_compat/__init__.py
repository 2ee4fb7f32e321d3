"""Every private name of torch, and every name of an autograd node, that fastdp relies on.

No other part of fastdp uses one. `self_check` tries them before the first clipper is made, and
refuses by name a torch in which one is missing or behaves otherwise. To support a new version of
torch, start here.
"""
