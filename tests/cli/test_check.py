import pytest
import torch

from fastdp._cli import check
from fastdp._cli.calls import PRECISIONS
from fastdp.kernels import reference
from fastdp.kernels.kernel import Kernel
from fastdp.ops import backends

CPU = torch.device("cpu")


@pytest.mark.parametrize("kernel", reference.KERNELS)
def test_the_cases_reach_every_kernel_and_it_passes(kernel, device):
    chosen = [
        name for name in ("native", "torch") if not backends.package(name).why_missing(device)
    ]
    found = check.outcomes(kernel, torch.device(device), chosen, PRECISIONS)
    assert len(found) >= 4 * len(PRECISIONS)
    assert [outcome for outcome in found if outcome.problem] == []


def failures(monkeypatch, kernel, run, precision="fp32"):
    monkeypatch.setitem(backends.package("native").KERNELS, kernel, Kernel(run))
    return [one.case for one in check.outcomes(kernel, CPU, ["native"], [precision]) if one.problem]


def test_multiplying_by_a_zero_factor_is_caught(monkeypatch):
    def multiplies(a, g, factors, out):
        total = torch.einsum("b,btp,btd->pd", factors, g, a)
        return total if out is None else out.add_(total)

    found = failures(monkeypatch, "linear_clipped_sum", multiplies)
    assert len(found) == 4 and all("non-finite" in case for case in found)


def test_a_ghost_norm_without_a_margin_is_caught(monkeypatch):
    def bare(a, g):
        return ((a @ a.mT) * (g @ g.mT)).sum((1, 2))

    found = failures(monkeypatch, "linear_ghost_norms", bare)
    assert found and all("cancelling" in case for case in found)


def test_factors_rounded_into_16_bits_are_caught(monkeypatch):
    def rounds(a, g, factors, out):
        scaled = (g * factors[:, None, None]).to(g.dtype)
        return reference.KERNELS["linear_clipped_sum"].run(a, scaled, factors.sign(), out)

    assert len(failures(monkeypatch, "linear_clipped_sum", rounds, "bf16")) == 8
    assert failures(monkeypatch, "linear_clipped_sum", rounds, "fp32") == []


def test_torch_settings_are_put_back():
    settings = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
    before = [setting.fp32_precision for setting in settings]
    check.outcomes("clip_factors", CPU, ["torch"], PRECISIONS)
    assert [setting.fp32_precision for setting in settings] == before
