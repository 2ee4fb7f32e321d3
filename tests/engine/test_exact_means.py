"""In 16 bits, a scalar loss gives a sample the same gradient in a batch of any size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from tests.truth import Lambda, flat_grad, mlp

LOSSES = {
    "mean": lambda z, y: (z - y).square().mean(),
    "sum over batch size": lambda z, y: (z - y).square().sum() / len(z),
    "mse": F.mse_loss,
    "swapped mse": lambda z, y: F.mse_loss(y, z),
    "l1": F.l1_loss,
    "smooth l1": lambda z, y: F.smooth_l1_loss(z, y, beta=2.0),
    "huber": lambda z, y: F.huber_loss(z, y, delta=0.7),
    "soft margin": lambda z, y: F.soft_margin_loss(z, y.sign()),
    "bce": lambda z, y: F.binary_cross_entropy(z.sigmoid(), y.sigmoid()),
    "bce with logits": lambda z, y: F.binary_cross_entropy_with_logits(
        z, y.sigmoid(), pos_weight=y.new_tensor([1, 2, 3])
    ),
    "cross entropy": lambda z, y: F.cross_entropy(z, y.argmax(1), label_smoothing=0.1),
    "tokens": lambda z, y: F.cross_entropy(torch.stack([z, -z], 1), (y > 0).long()),
    "two terms": lambda z, y: F.mse_loss(z, y) / 3 + 0.3 * z.float().abs().mean(),
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_samples_gradient_does_not_depend_on_the_batchs_size(name, schedule):
    model, loss = mlp(4, 3).bfloat16(), LOSSES[name]
    x, y = torch.randn(300, 4).bfloat16(), torch.randn(300, 3).bfloat16()
    clipper, norms = fastdp.Clipper(model, 1.0, schedule=schedule), []
    for size in (256, 257, 259, 300):
        loss(model(x[:size]), y[:size]).backward()
        norms.append(clipper.norms[:256])
    assert all(torch.equal(other, norms[0]) for other in norms)
    clipper.backward(
        torch.stack([loss(z[None], t[None]) for z, t in zip(model(x[:9]), y, strict=False)])
    )
    torch.testing.assert_close(norms[0][:9], clipper.norms, rtol=0.03, atol=0)


def test_a_penalty_keeps_its_share():
    def forward(m, x):
        return m.layer(x).float().square().mean() + 0.5 * m.layer.weight.float().square().sum()

    x, sums = torch.randn(7, 4), []
    model = Lambda(forward, layer=nn.Linear(4, 3))
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype).zero_grad()
        fastdp.Clipper(model, 1.0)
        model(x.to(dtype)).backward()
        sums.append(flat_grad(model))
    assert (sums[0] - sums[1]).norm() < 0.02 * sums[0].norm()


def test_a_term_that_shares_the_division_by_the_batchs_size_is_refused():
    model = mlp(4, 3)
    fastdp.Clipper(model, 1.0)
    z = model(torch.randn(7, 4))
    with pytest.raises(fastdp.FastDPError, match="also divides another term"):
        ((z.square().sum() + z.abs().mean()) / len(z)).backward()
