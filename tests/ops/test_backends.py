import pytest
import torch

from fastdp import FastDPError, ops
from fastdp.kernels.kernel import Kernel
from fastdp.ops import backends
from fastdp.ops._tuning.tuner import Tuner


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("FASTDP_BACKEND", raising=False)
    monkeypatch.setattr(backends, "tuner", Tuner())
    backends.candidates.cache_clear()
    yield
    backends.candidates.cache_clear()


def ghost_norms(device, rows=3, dtype=torch.float32):
    """Runs the op, checks it, and names the backend that ran."""
    a, g = (torch.randn(4, rows, width, dtype=dtype, device=device) for width in (9, 7))
    expected = (g.double().mT @ a.double()).square().sum((1, 2))
    torch.testing.assert_close(ops.linear_ghost_norms(a, g).double(), expected, rtol=1e-4, atol=0)
    return backends.last_used["linear_ghost_norms"]


def available(backend, device):
    if reason := backends.package(backend).why_missing(device):
        pytest.skip(reason)


def break_triton(monkeypatch):
    def fails(a, g):
        raise RuntimeError("ptxas failed")

    monkeypatch.setitem(backends.package("triton").KERNELS, "linear_ghost_norms", Kernel(fails))


@pytest.mark.parametrize("backend", backends.BACKENDS)
def test_a_pinned_backend_runs_untuned(backend, device, monkeypatch):
    available(backend, device)
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    monkeypatch.setattr(backends, "TUNED_DEVICES", (device,))
    monkeypatch.setattr(backends, "tuner", None)
    assert ghost_norms(device) == backend


def test_a_pinned_backend_shows_its_errors(device, monkeypatch):
    available("triton", device)
    break_triton(monkeypatch)
    monkeypatch.setenv("FASTDP_BACKEND", "triton")
    monkeypatch.setattr(backends, "TUNED_DEVICES", (device,))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="ptxas failed"):
            ghost_norms(device)


@pytest.mark.filterwarnings("error:fastdp dropped")
def test_the_tuner_serves_the_ops(device, monkeypatch):
    monkeypatch.setattr(backends, "TUNED_DEVICES", (device,))
    assert ghost_norms(device) == ghost_norms(device)
    assert ghost_norms(device, dtype=torch.float64) == "torch"


def test_a_broken_kernel_does_not_stop_an_op(device, monkeypatch):
    available("triton", device)
    break_triton(monkeypatch)
    monkeypatch.setattr(backends, "TUNED_DEVICES", (device,))
    monkeypatch.setitem(backends._PREFERENCE, device, ("triton", "torch"))
    with pytest.warns(RuntimeWarning, match="triton kernel linear_ghost_norms.*ptxas failed"):
        assert ghost_norms(device) == "torch"


def test_a_tuned_op_does_not_wait_for_the_gpu(device):
    if device != "cuda":
        pytest.skip("needs a GPU")
    a, g = torch.randn(2, 8, 40, 64, device=device)
    factors = ops.clip_factors(ops.linear_ghost_norms(a, g), 1.0)[0]
    expected = ops.linear_clipped_sum(a, g, factors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        factors = ops.clip_factors(ops.linear_ghost_norms(a, g), 1.0)[0]
        total = ops.linear_clipped_sum(a, g, factors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(total, expected)


def test_a_cpu_takes_the_first_backend_that_accepts(monkeypatch):
    available("native", "cpu")
    monkeypatch.setattr(backends, "tuner", None)
    assert ghost_norms("cpu") == "native"
    assert ghost_norms("cpu", rows=300, dtype=torch.bfloat16) == "torch"
    assert ghost_norms("cpu", dtype=torch.float64) == "torch"


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "cublas")
    with pytest.raises(ValueError, match=r"FASTDP_BACKEND must be .*'cublas'"):
        ghost_norms("cpu")


def test_a_missing_backend_is_refused_only_when_pinned(monkeypatch):
    monkeypatch.setattr(backends.package("native"), "why_missing", lambda device: "no compiler")
    assert ghost_norms("cpu") == "torch"
    monkeypatch.setenv("FASTDP_BACKEND", "native")
    with pytest.raises(FastDPError, match="no compiler"):
        ghost_norms("cpu")
