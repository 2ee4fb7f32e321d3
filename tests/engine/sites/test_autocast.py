import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from tests.truth import TOLERANCE, Lambda, assert_sums, loop, wavy_losses

WIDTH = 8


def repeated(times=5):
    def forward(m, x):
        for _ in range(times):
            x = m.cell(x).tanh()
        return x

    return Lambda(forward, cell=nn.Linear(WIDTH, WIDTH))


def lstm():
    return Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH // 4, batch_first=True))


def halves():
    def forward(m, x):
        first, second = m.weight.chunk(2)
        return F.linear(F.linear(F.linear(x, first).tanh(), second).tanh(), first)

    return Lambda(forward, weight=nn.Parameter(torch.randn(2 * WIDTH, WIDTH) / 3))


def saved_weights(model, x, **options):
    """The copies in 16 bits that the graph holds, of anything as wide as a weight."""
    copies = {}

    def pack(tensor):
        if tensor.dtype == torch.bfloat16 and tensor.dim() == 2 and len(tensor) == WIDTH:
            copies[tensor.data_ptr()] = tensor
        return tensor

    with (
        torch.autocast(x.device.type, torch.bfloat16, **options),
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
    ):
        return wavy_losses(model, x), list(copies.values())


@pytest.mark.parametrize(
    ("build", "cached", "copies"),
    [
        (repeated, True, 1),
        (repeated, False, 5),
        (halves, True, 2),
        (lstm, True, 2),
        (lstm, False, 2),
    ],
)
def test_a_weight_is_cast_as_often_as_torch_casts_it(device, build, cached, copies):
    model, x = build(), torch.randn(3, 4, WIDTH)
    truth = loop(model, [x])
    clipper = fastdp.Clipper(model.to(device), truth.middle_bound)
    losses, found = saved_weights(model, x.to(device), cache_enabled=cached)
    assert len(found) == copies
    clipper.backward(losses)
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.bfloat16])


def attached(device):
    model = nn.Linear(WIDTH, WIDTH, bias=False).to(device)
    return model, fastdp.Clipper(model, 1.0), torch.ones(3, WIDTH, device=device)


def test_a_copy_ends_with_its_region(device):
    model, _, x = attached(device)
    losses, (copy,) = saved_weights(model, x)
    model.weight.data.zero_()
    with torch.autocast(device, torch.bfloat16):
        assert not model(x).any()
    copy = weakref.ref(copy)
    del losses
    assert copy() is None


@pytest.mark.parametrize("change", ["in place", "new data", "after backward", "in a step"])
def test_a_weight_that_changes_within_a_region_is_cast_again(device, change):
    class Zeroing(torch.optim.SGD):
        def step(self):
            model.weight.data.zero_()

    model, clipper, x = attached(device)
    inner = Zeroing(model.parameters())
    with torch.autocast(device, torch.bfloat16):
        losses = wavy_losses(model, x)
        if change == "in place":
            model.weight.detach().zero_()
        elif change == "new data":
            # Twice, so that the first one's memory is free to be used again.
            for _ in range(2):
                model.weight.data = torch.zeros_like(model.weight)
        elif change == "after backward":
            clipper.backward(losses)
            inner.step()
        else:
            fastdp.DPOptimizer(inner, clipper, 1.0, 3).step()
        assert not model(x).any()


def test_a_checkpoint_holds_no_copy(device, monkeypatch):
    model, _, x = attached(device)
    copies, linear = [], F.linear
    noting = lambda x, w, b: (copies.append(weakref.ref(w)), linear(x, w, b))[1]  # noqa: E731
    monkeypatch.setattr(F, "linear", noting)
    with torch.autocast(device, torch.bfloat16):
        output = checkpoint(model, x, use_reentrant=False)
        assert output.requires_grad and [copy() for copy in copies] == [None]


@pytest.mark.parametrize(
    "hooks",
    [
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
        lambda: torch.autograd.graph.disable_saved_tensors_hooks("no hooks here"),
    ],
    ids=["built in", "disabled"],
)
def test_any_state_of_the_saved_tensor_hooks_will_do(device, hooks):
    model, x = repeated(), torch.randn(3, 4, WIDTH)
    truth = loop(model, [x])
    clipper = fastdp.Clipper(model.to(device), truth.middle_bound)
    with hooks(), torch.autocast(device, torch.bfloat16):
        losses = wavy_losses(model, x.to(device))
    clipper.backward(losses)
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.bfloat16])
