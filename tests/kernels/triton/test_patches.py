"""16-bit convolutions on aligned rows against float64 autograd, one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels import alignment
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import KERNELS
from fastdp.kernels.triton.launch import assuming, recording
from tests.kernels.triton.support import assert_near, loop, run

OVERLAPPING = {
    "3x3": ((16, 72), (9, 8), ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 1)),
    "stem": ((3, 10), (15, 12), ConvGeometry((7, 7), (2, 2), (3, 3), (1, 1), 1)),
    "many tiles": ((24, 131), (4, 5), ConvGeometry((3, 2), (2, 1), (1, 0), (1, 2), 1)),
    "1d": ((5, 8), (150,), ConvGeometry((4,), (2,), (3,), (2,), 1)),
    "3d": ((8, 3), (4, 3, 5), ConvGeometry((2, 1, 3), (1, 2, 1), (0, 1, 1), (2, 1, 1), 1)),
}
APART = {
    "1x1": ((16, 24), (7, 7), ConvGeometry((1, 1), (1, 1), (0, 0), (1, 1), 1)),
    "1x1 in fours": ((16, 70), (10, 10), ConvGeometry((1, 1), (1, 1), (0, 0), (1, 1), 1)),
    "strided 1x1": ((70, 9), (5, 6), ConvGeometry((1, 1), (2, 2), (0, 0), (1, 1), 1)),
    "patches": ((3, 8), (9, 8), ConvGeometry((4, 4), (4, 4), (0, 0), (1, 1), 1)),
}
CASES = OVERLAPPING | APART
LAYOUTS = {
    "channels first": lambda t: t,
    "channels last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    "every other channel": lambda t: t.repeat_interleave(2, 1)[:, ::2],
}
# Half of bf16's spacing.
ONE_ROUNDING = 2.0**-8


def draw(case, layout, device, dtype=torch.bfloat16):
    """Sample 0 turns non-finite, and the others may not notice."""
    channels, size, geometry = CASES[case]
    x = torch.randn(3, channels[0], *size, device=device).to(dtype)
    g = torch.randn(3, channels[1], *geometry.output_size(size), device=device).to(dtype)
    conv, shape = getattr(F, f"conv{len(size)}d"), geometry.weight_shape(*channels)
    truth = loop(lambda x, w: conv(x, w, None, *geometry[1:]), shape, x, g)
    x[0], g[0] = torch.nan, torch.inf
    return (LAYOUTS[layout](x), LAYOUTS[layout](g), geometry), truth[1:]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_rows_are_aligned_and_exact(device, case, layout):
    args, truth = draw(case, layout, device)
    a, g = run("conv_rows", *args)
    assert alignment.is_aligned(a) and alignment.is_aligned(g) and a.dtype == torch.bfloat16
    assert_near((g.double().mT @ a.double())[1:].view(truth.shape), truth, 1e-12, torch.float64)


@pytest.mark.parametrize(
    ("layout", "architecture", "dtype"),
    [
        ("channels first", 90, torch.bfloat16),
        ("channels last", 80, torch.bfloat16),
        ("every other channel", 90, torch.float16),
    ],
)
@pytest.mark.parametrize("case", OVERLAPPING)
def test_kept_gradients_are_rounded_once(device, case, layout, architecture, dtype):
    args, truth = draw(case, layout, device, dtype)
    with assuming(architecture):
        grads = run("conv_kept_grads", *args)
    assert grads.dtype == torch.bfloat16 and not grads[0].isfinite().all()
    torch.testing.assert_close(grads[1:].double(), truth, rtol=ONE_ROUNDING, atol=1e-4)


def test_channels_last_operands_are_not_copied(device):
    with recording() as launches:
        run("conv_kept_grads", *draw("3x3", "channels last", device)[0])
        run("conv_rows", *draw("1x1", "channels last", device)[0])
    assert [launch.name for launch in launches] == ["patches.kept_tiles"]


def test_what_the_kernels_cannot_take_is_declined():
    (x, g, geometry), _ = draw("3x3", "channels first", "cpu")
    huge = torch.empty(1, 16, 2**13, 2**13, dtype=torch.bfloat16, device="meta")
    assert not KERNELS["conv_kept_grads"].accepts(huge, huge, geometry)
    assert not KERNELS["conv_kept_grads"].accepts(*draw("patches", "channels first", "cpu")[0])
    for name in ("conv_kept_grads", "conv_rows"):
        assert not KERNELS[name].accepts(x.float(), g.float(), geometry)
        assert not KERNELS[name].accepts(x, g, geometry._replace(groups=2))
