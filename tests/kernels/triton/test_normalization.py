"""Normalisation kernels against float64 autograd, one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels.triton import KERNELS
from fastdp.kernels.triton.launch import recording
from tests.kernels.triton.support import EXACT, assert_near, run


def check(name, forward, x, weight, *settings, tolerance=EXACT):
    """Sample 0 turns non-finite, and the others may not notice."""
    g = torch.randn(x.shape[::-1], device=x.device).permute(2, 1, 0)
    x[0, 0, 0] = float("nan")
    results = run(name, x, g, weight, *settings)
    assert all(result.is_contiguous() for result in results)
    assert not results[1][0].isfinite().all()
    for i in range(1, len(x)):
        leaves = [t.double().requires_grad_() for t in (x[i : i + 1], weight, weight)]
        dx, weight_grad, bias_grad = torch.autograd.grad(forward(*leaves), leaves, g[i : i + 1])
        assert_near(results[0][i], dx[0], max(EXACT, torch.finfo(x.dtype).eps), x.dtype)
        assert_near(results[1][i], weight_grad, tolerance)
        assert_near(results[2][i], bias_grad, tolerance)


def row_norm(centred, eps):
    if centred:
        return lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, eps)
    return lambda x, weight, bias: F.rms_norm(x, weight.shape, weight, eps) + bias


@pytest.mark.parametrize("centred", [True, False], ids=["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(("T", "d", "eps"), [(11, 37, 0.0), (3, 520, 0.1)])
def test_rows(device, dtype, centred, T, d, eps):
    x = (3 + torch.randn(T, d, 2, device=device)).to(dtype).permute(2, 0, 1)
    weight = torch.randn(2 * d, device=device)[::2]
    check("row_norm_backward", row_norm(centred, eps), x, weight, eps, centred)


@pytest.mark.parametrize(
    ("T", "d", "centred"),
    [(261, 9, True), (2, 2048, True), (1, 4096, True), (2, 4100, True), (1, 4100, False)],
    ids=["split sample", "wide", "widest", "two passes", "two passes RMSNorm"],
)
def test_long_and_wide_rows(device, T, d, centred):
    x, weight = 3 + torch.randn(2, T, d, device=device), torch.randn(d, device=device)
    check("row_norm_backward", row_norm(centred, 1e-2), x, weight, 1e-2, centred)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("channels", "pixels"), [(3, 37), (1, 300), (17, 1), (9, 260)], ids="{}".format
)
def test_groups(device, dtype, channels, pixels, channels_last):
    x = (3 + torch.randn(2, 2 * channels, pixels, device=device)).to(dtype)
    if channels_last:
        x = x.mT.contiguous().mT
    weight = torch.randn(2 * channels, device=device).to(dtype)
    check("group_norm_backward", lambda x, w, b: F.group_norm(x, 2, w, b, 0.1), x, weight, 2, 0.1)


@pytest.mark.parametrize(("pixels", "pitch", "multiple"), [(196, 196, 4), (24, 40, 8), (24, 26, 2)])
def test_groups_are_loaded_as_widely_as_their_rows_allow(device, pixels, pitch, multiple):
    x, g = (3 + torch.randn(2, 2, 6, pitch, device=device)).bfloat16()[..., :pixels]
    args = (x, g, torch.randn(6, device=device), 2, 0.1)
    with recording() as launches:
        run("group_norm_backward", *args)
    assert launches[0].options["MULTIPLE"] == multiple
    leaves = [t.double().requires_grad_() for t in (x, args[2], args[2])]
    truth = torch.autograd.grad(F.group_norm(leaves[0], 2, *leaves[1:], 0.1), leaves, g.double())
    dx, weight_grads, bias_grads = run("group_norm_backward", *args)
    assert_near(dx, truth[0], torch.finfo(x.dtype).eps, x.dtype)
    assert_near(weight_grads.sum(0), truth[1])
    assert_near(bias_grads.sum(0), truth[2])


def test_what_fits_is_read_once():
    x, weight = torch.empty(8, 512, 256, device="meta"), torch.empty(512, device="meta")
    with recording() as launches:
        KERNELS["row_norm_backward"].run(x, x, weight[:256], 1e-5, True)
        KERNELS["group_norm_backward"].run(x, x, weight, 32, 1e-5)
    names = [launch.name for launch in launches]
    assert names == ["normalization.whole_rows", "normalization.whole_groups"]


# Channels in each of 32 groups, and the side of the image.
RESNET_50 = [
    (2, 112), (2, 56), (4, 56), (8, 56), (4, 28), (8, 28), (16, 28), (8, 14), (16, 14), (32, 14),
    (16, 7), (64, 7),
]  # fmt: skip


@pytest.mark.parametrize(
    ("channels", "pixels"), [*((c, side**2) for c, side in RESNET_50), (3, 3088)], ids=str
)
def test_large_groups_are_read_once(device, channels, pixels):
    x = (3 + torch.randn(2, channels, pixels, device=device)).bfloat16()
    weight = torch.randn(channels, device=device)
    with recording() as launches:
        run("group_norm_backward", x, x, weight, 1, 0.1)
    assert [launch.name for launch in launches] == ["normalization.whole_groups"]

    def forward(x, weight, bias):
        return F.group_norm(x, 1, weight, bias, 0.1)

    # The roundings of so many terms add up like a random walk.
    check("group_norm_backward", forward, x, weight, 1, 0.1, tolerance=pixels**0.5 * 2.0**-22)
