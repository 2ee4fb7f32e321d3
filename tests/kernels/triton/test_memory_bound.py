"""The kernels without matrix products, against the reference run in float64."""

import pytest
import torch

from fastdp.kernels import reference
from fastdp.kernels.triton import KERNELS

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def doubled(arg):
    if isinstance(arg, list):
        return [doubled(x) for x in arg]
    return arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg


def compare(name, *args):
    expected = reference.KERNELS[name].run(*doubled(list(args)))
    for got, want in zip(KERNELS[name].run(*args), expected, strict=True):
        rtol = max(1e-5, torch.finfo(got.dtype).eps)
        torch.testing.assert_close(got.double(), want, rtol=rtol, atol=2e-5, equal_nan=True)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def x(request, device):
    torch.manual_seed(0)
    x = torch.randn(6, 520, 3, device=device).to(request.param).permute(2, 0, 1)
    x[0, 0, 0] = float("nan")
    return x


def test_normalization(x):
    g, weight = torch.randn(x.shape, device=x.device), torch.randn(520, device=x.device)
    compare("row_norm_backward", x, g, weight, 1e-5, True)
    compare("row_norm_backward", x, g, weight, 1e-5, False)
    compare("group_norm_backward", x, g, weight[:6], 2, 1e-5)


def test_embedding_and_kept(x):
    ids = torch.randint(4, (3, 6), device=x.device)
    ids[0, 0] = 0
    factors = torch.tensor([0, 0.3, 1], device=x.device)
    compare("embedding_norms", ids, x, 2)
    compare("embedding_clipped_sum", ids, x, 5, 2, factors, None)
    compare("kept_norms", [x, x[:, 1]])
    outs = [torch.ones(520, 6, device=x.device).T, torch.ones(520, device=x.device)]
    compare("kept_clipped_sums", [x, x[:, 1]], factors, outs)


def test_noise_is_the_reference_stream(device):
    ours = [torch.ones(n, device=device) for n in (2100, 1)]
    theirs = doubled(ours)
    args = (2.0, 4.0, [0xFFFFFFF0 - i for i in range(6)] + [1, 0], 2**63 + 5, 2**28 - 1)
    KERNELS["add_noise"].run(ours, *args)
    reference.KERNELS["add_noise"].run(theirs, *args)
    torch.testing.assert_close(doubled(ours), theirs, rtol=0, atol=1e-4)
