"""How the CUDA kernels are queued, as seen by the shim. Collected only by test_sanitized.py."""

import ctypes

import pytest
import torch

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.native import arguments


def calls(tensors=1):
    x, factors = torch.ones(2, 3, 4), torch.ones(2)
    return {
        "linear_ghost_norms": (x, x),
        "conv_sample_grads": (x, x, ConvGeometry((1,), (1,), (0,), (1,), 3)),
        "kept_norms": ([x] * tensors,),
        "kept_clipped_sums": ([x] * tensors, factors, None),
        "clip_factors": (x[0], 1.0),
        "add_noise": ([torch.ones(5) for _ in range(tensors)], 1.0, 1.0, [0] * 8, 0, 0),
    }


@pytest.mark.parametrize("name", calls())
def test_uses_the_given_device_and_stream(emulated, shim, monkeypatch, name):
    monkeypatch.setattr(arguments, "target", lambda tensor: (1, 2**40, 0))
    getattr(emulated, name)(*calls()[name])
    assert (shim("launch_device"), shim("launch_stream", ctypes.c_uint64)) == (1, 2**40)
    assert shim("device") == 0


@pytest.mark.parametrize("name", calls())
def test_failures_are_raised(emulated, shim, monkeypatch, name):
    for target, message in (((1, 0xDEAD, 0), f"{name}: invalid"), ((2, 0, 0), "device ordinal")):
        monkeypatch.setattr(arguments, "target", lambda tensor, target=target: target)
        with pytest.raises(RuntimeError, match=message):
            getattr(emulated, name)(*calls()[name])
        assert shim("device") == 0


@pytest.mark.parametrize("name", ["kept_norms", "kept_clipped_sums", "add_noise"])
@pytest.mark.parametrize(("tensors", "launches"), [(96, 1), (97, 2)])
def test_many_tensors_share_a_launch(emulated, shim, name, tensors, launches):
    before = shim("launches")
    getattr(emulated, name)(*calls(tensors)[name])
    assert shim("launches") - before == launches
