import threading

import pytest
import torch
from torch import nn

import fastdp
from fastdp._cli import calls
from fastdp.kernels.reference.precision import in_full_precision
from tests.truth import Lambda, wavy_losses

backends = torch.backends
MATMUL, CONV = backends.cuda.matmul, backends.cudnn.conv
# From the most general to the most specific.
SWITCHES = (backends, backends.cudnn, MATMUL, CONV)


@pytest.fixture(autouse=True)
def _all_switches_inherit():
    def reset():
        torch.set_float32_matmul_precision("highest")
        for switch in (*SWITCHES, backends.cudnn.rnn, backends.mkldnn.matmul):
            switch.fp32_precision = "none"

    reset()
    yield
    reset()


def precisions():
    return MATMUL.fp32_precision, CONV.fp32_precision


def inside_a_kernel(device, look=precisions):
    return in_full_precision(lambda _: look())(torch.ones(1, device=device))


@pytest.mark.parametrize("parent", SWITCHES[:2], ids=["all", "cuda"])
def test_an_inherited_switch_goes_on_following_its_parent(device, parent):
    parent.fp32_precision = "tf32"
    assert inside_a_kernel(device) == ("ieee", "ieee")
    assert precisions() == ("tf32", "tf32")
    parent.fp32_precision = "ieee"
    assert precisions() == ("ieee", "ieee")


@pytest.mark.parametrize("parent", SWITCHES[:2], ids=["all", "cuda"])
def test_a_switch_of_its_own_stays_so_when_its_parent_agrees(device, parent):
    parent.fp32_precision = MATMUL.fp32_precision = "tf32"
    assert inside_a_kernel(device) == ("ieee", "ieee")
    parent.fp32_precision = "ieee"
    assert precisions() == ("tf32", "ieee")


@pytest.mark.parametrize("parent", SWITCHES[:2], ids=["all", "cuda"])
@pytest.mark.parametrize("before", ["ieee", "tf32"])
@pytest.mark.parametrize(("precision", "within"), [("fp32", "ieee"), ("tf32", "tf32")])
def test_the_kernel_check_pins_no_switch(device, parent, before, precision, within):
    parent.fp32_precision, CONV.fp32_precision = before, "ieee"
    with calls.using(precision):
        assert precisions() == (within, within)
    assert precisions() == (before, "ieee")
    for later in ("ieee", "tf32"):
        parent.fp32_precision = later
        assert precisions() == (later, "ieee")


def test_the_older_switch_is_put_back(device):
    torch.set_float32_matmul_precision("high")
    assert inside_a_kernel(device)[0] == "ieee"
    assert MATMUL.allow_tf32 and torch.get_float32_matmul_precision() == "high"


def test_a_kernel_that_ends_leaves_that_of_another_thread_exact(device):
    MATMUL.fp32_precision, found = "tf32", []
    begun, ended = threading.Event(), threading.Event()
    x = torch.ones(1, device=device)

    def second(_):
        begun.set()
        ended.wait(5)
        found.append(MATMUL.fp32_precision)

    thread = threading.Thread(target=in_full_precision(second), args=[x])
    inside_a_kernel(device, lambda: (thread.start(), begun.wait(0.1)))
    ended.set()
    thread.join()
    assert found == ["ieee"] and MATMUL.fp32_precision == "tf32"


LAYERS = {
    "linear": (MATMUL, lambda: nn.Linear(4, 2)),
    "conv": (CONV, lambda: nn.Conv1d(4, 2, 3)),
    "rnn": (backends.cudnn.rnn, lambda: nn.RNN(4, 2, batch_first=True)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("lowered", "tolerance"), [(True, 1e-2), (False, 1e-4)])
def test_verify_allows_for_tf32_only_where_it_is_used(device, name, lowered, tolerance):
    """The loop's own gradients are then no more exact than fp16."""

    def forward(m, x):
        y = m.layer(x.float())  # Which keeps verify from float64.
        return y[0] if name == "rnn" else y

    used, build = LAYERS[name]
    for switch, _ in LAYERS.values():
        switch.fp32_precision = "tf32" if (switch is used) == lowered else "ieee"
    model, x = Lambda(forward, layer=build()).to(device), torch.randn(2, 4, 4, device=device)
    verdict = fastdp.verify(model, wavy_losses, x)
    assert verdict and verdict.tolerance == tolerance
